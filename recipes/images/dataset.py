"""A split as the loader sees it: it makes a whole batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainlib import RunError, UserError

from .augment import Augment
from .batch import Batch, Pixels
from .centre_crop import Crop
from .reading.checking import Checked
from .reading.pixels import as_image, open_cell
from .reading.resized import ResizedCopies
from .reading.splits import hash_content


class Images:
    """Small images are held in memory, and large ones are decoded when they are asked for.

    With `copies`, all are read from those instead. A `centre_crop` is always cut from the original.

    A batch has "image" (B, C, H, W) from 0 to 1, "file", "label" (-1 for none), and "target": the
    label, or probabilities if images were mixed.
    """

    def __init__(
        self,
        split: Checked,
        info: dict[str, Any],
        augment: Augment,
        copies: ResizedCopies | None = None,
        *,
        centre_crop: Crop | None = None,
    ) -> None:
        self.info, self.augment, self._centre_crop = info, augment, centre_crop
        self._listing, self._rows = split.listing, np.array(split.rows)
        self._copies = None if centre_crop else copies
        self._checksums = split.findings.checksums
        self._size: tuple[int, int] = (info["size"][0], info["size"][1])
        ids = {name: index for index, name in enumerate(info["classes"])}
        self.labels = torch.tensor([ids.get(label, -1) for label in split.labels], dtype=torch.long)
        self.sample_weights: Tensor | None = None  # train.py draws samples by these.
        self.refusal: str | None = None  # Why it must not be scored, if that is tried.
        self.content_hash = hash_content(split, info["classes"])
        self._has_labels = bool((self.labels >= 0).all())
        self._in_memory = None
        if split.findings.pixels.size and split.rows and not centre_crop:
            pixels = split.findings.pixels[self._rows]
            has_the_channels = pixels.shape[3] == info["channels"]
            self._in_memory = torch.from_numpy(pixels) if has_the_channels else self._stack(pixels)

    def balance(self) -> None:
        """Draw each class equally often."""
        self.sample_weights = 1 / self.labels.bincount()[self.labels].double()

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned worker. Beside their copies, the images in a table are not sent along."""
        listing = replace(self._listing, paths=())
        if self._copies and (listing.packs or listing.part) and not self._listing.paths:
            listing.images = None
        return vars(self) | {"_listing": listing}

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Any]:
        if self.refusal:
            raise UserError(self.refusal)
        if self._in_memory is not None and not self.augment.is_by_image:
            pixels = self._in_memory[indices]
        else:
            pixels = self._stack([self._cropped(index) for index in indices])
        labels, classes = self.labels[indices], len(self.info["classes"])
        pixels = self.augment.batch(pixels)
        shares, targets = self.augment.draw_mix(self._size, labels, classes)
        images = Pixels(pixels) if shares is None else Pixels(pixels, pixels.roll(1, 0), shares)
        files = [self._listing.files[row] for row in self._rows[indices]]
        batch = Batch(image=images, label=labels, target=targets, file=files)
        batch.has_labels = self._has_labels
        return batch

    def picture(self, index: int) -> Image.Image:
        if self._in_memory is not None:
            return as_image(self._in_memory[index].numpy())
        if self._copies:
            return as_image(self._copy(self._copies, index))
        with self._cell(index) as cell:
            return open_cell(cell, 2 * max(self._size))

    def _cropped(self, index: int) -> np.ndarray:
        if self._centre_crop:
            with self._cell(index) as cell:
                return self._centre_crop(open_cell(cell))
        if self._copies:
            return self.augment.one_copy(self._copy(self._copies, index), self._size)
        return np.asarray(self.augment.one_image(self.picture(index), self._size))

    def _copy(self, copies: ResizedCopies, index: int) -> np.ndarray:
        """One that is gone or damaged is made again, with the same pixels."""
        checksum = self._checksums[self._rows[index]].tobytes()
        if (pixels := copies.read(checksum)) is not None:
            return pixels
        with self._cell(index) as cell:
            pixels = copies.make(cell, checksum)
        with suppress(UserError):  # A disk that has filled up since the start costs only time.
            copies.write(checksum, pixels)
        return pixels

    @contextmanager
    def _cell(self, index: int) -> Iterator[dict[str, Any]]:
        """The image as it is stored. A fault that is found in it now ends the run."""
        row = int(self._rows[index])
        file = self._listing.files[row]
        if self._listing.images is None:
            raise RunError(
                f"The resized copy of {file} is gone or damaged. Resume to make it anew."
            )
        try:
            yield self._listing.cells([row])[0]
        except UserError as error:
            raise RunError(f"{file} {error.__cause__}, though it was sound at the start.") from None

    def _stack(self, arrays: Sequence[np.ndarray] | np.ndarray) -> Tensor:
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
