"""A column of class names that can wait on the device."""

from collections.abc import Sequence

from torch import Tensor


class ClassNames:
    """The names of these class ids. Only `tolist` reads the ids, and so waits for their device."""

    def __init__(self, ids: Tensor, classes: Sequence[str]) -> None:
        self.ids, self.classes = ids, classes

    def __len__(self) -> int:
        return len(self.ids)

    def tolist(self) -> list[str]:
        return [self.classes[number] for number in self.ids.tolist()]
