"""A batch whose images travel as uint8, and become floats on the device where they are read."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batch(dict[str, Any]):
    """A dict that holds its "image" as `Pixels` until that is first read, and as floats after."""

    has_labels = False  # True tells the loss that it need not wait for the device to find out.
    # dict's own would pass `__getitem__` by.
    get: Any = MutableMapping.get
    setdefault: Any = MutableMapping.setdefault
    items: Any = MutableMapping.items
    values: Any = MutableMapping.values

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, Pixels):
            value = self[key] = value.as_floats()
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, and a loader worker's message, hold the uint8 pixels too."""
        return Batch, (list(super().items()),), vars(self)

    def __iter__(self) -> Iterator[str]:  # So that `dict(batch)` and `**batch` get floats too.
        return iter(self.keys())

    def pop(self, key: str, *default: Any) -> Any:
        value = super().pop(key, *default)
        return value.as_floats() if isinstance(value, Pixels) else value


class Pixels(NamedTuple):
    """Images at a quarter of the size of their floats, with what is still to be mixed into them."""

    own: Tensor  # uint8 (B, H, W, C).
    partners: Tensor | None = None  # The same: the image that each is mixed with,
    shares: Tensor | None = None  # and how much of it. (B, 1, 1), or (B, H, W) for each pixel.

    def as_floats(self) -> Tensor:
        """(B, C, H, W) from 0 to 1, and channels-last in memory but on MPS."""
        images = self.own.permute(0, 3, 1, 2) / 255
        if self.partners is not None and self.shares is not None:
            partners = self.partners.permute(0, 3, 1, 2) / 255
            images = images.lerp(partners, self.shares[:, None].float())
        return images.clone(memory_format=torch.contiguous_format) if images.is_mps else images


@dataclass
class ClassNames:
    """A column for `predict`. Only `tolist` reads the ids, and so waits for their device."""

    ids: Tensor
    classes: Sequence[str]

    def __len__(self) -> int:
        return len(self.ids)

    def tolist(self) -> list[str]:
        return [self.classes[number] for number in self.ids.tolist()]
