"""A split as the loader sees it: it makes a whole batch at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainlib import RunError, UserError

from .augment import Augment
from .reading.checking import Checked
from .reading.pixels import open_cell
from .reading.splits import hash_content


class Images:
    """Small images come from a uint8 cache. Large ones are decoded when they are asked for.

    A batch has "image" (B, C, H, W) from 0 to 1, "file", "label" (-1 for none), and "target": the
    label, or probabilities if images were mixed.
    """

    def __init__(self, split: Checked, info: dict[str, Any], augment: Augment) -> None:
        self.info, self.augment = info, augment
        self._listing, self._rows = split.listing, np.array(split.rows)
        self._size: tuple[int, int] = (info["size"][0], info["size"][1])
        ids = {name: index for index, name in enumerate(info["classes"])}
        self.labels = torch.tensor([ids.get(label, -1) for label in split.labels], dtype=torch.long)
        self.sample_weights: Tensor | None = None  # train.py draws samples by these.
        self.content_hash = hash_content(split, info["classes"])
        self._cache = None
        if split.findings.pixels.size and split.rows:
            self._cache = self._stack([split.findings.pixels[row] for row in split.rows])

    def balance(self) -> None:
        """Draw each class equally often."""
        self.sample_weights = 1 / self.labels.bincount()[self.labels].double()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Any]:
        if self._cache is not None and not self.augment.is_by_image:
            pixels = self._cache[indices]
        else:
            pixels = self._stack(
                [np.asarray(self.augment.one_image(self.picture(i), self._size)) for i in indices]
            )
        images = self.augment.batch(pixels).permute(0, 3, 1, 2) / 255  # Channels-last in memory.
        labels = self.labels[indices]
        images, targets = self.augment.mix(images, labels, len(self.info["classes"]))
        files = [self._listing.files[row] for row in self._rows[indices]]
        return {"image": images, "label": labels, "target": targets, "file": files}

    def picture(self, index: int) -> Image.Image:
        if self._cache is not None:
            return Image.fromarray(self._cache[index].squeeze(2).numpy())
        row = int(self._rows[index])
        try:
            return open_cell(self._listing.cells([row])[0], 2 * max(self._size))
        except UserError as error:
            raise RunError(
                f"{self._listing.files[row]} {error.__cause__}, though it was sound at the start."
            ) from None

    def _stack(self, arrays: list[np.ndarray]) -> Tensor:
        """(B, H, W, C), with the model's number of channels."""
        stacked = np.empty((len(arrays), *self._size, self.info["channels"]), np.uint8)
        for index, array in enumerate(map(np.atleast_3d, arrays)):
            is_too_colourful = array.shape[2] > self.info["channels"]
            stacked[index] = (
                np.asarray(Image.fromarray(array).convert("L"))[..., None]
                if is_too_colourful
                else array
            )
        return torch.from_numpy(stacked)
