"""A split as the loader sees it: it makes a whole batch at a time."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.errors import RunError, UserError
from trainlib.readers.image_files import as_image, read_image
from trainlib.readers.images.batch import Batch, Pixels
from trainlib.readers.images.crops import Crop, crop_and_resize, fit
from trainlib.readers.images.index import Source
from trainlib.readers.images.resized import ResizedCopies
from trainlib.readers.images.scan import Split


class Images:
    """Small images are held in memory, and large ones are decoded when they are asked for.

    With `copies`, all are read from those instead. A `centre_crop` is always cut from the original.
    With a `refusal`, which says why the split must not be scored, asking for a batch raises.

    A batch has "image" (B, C, H, W) from 0 to 1, "file", "label" (-1 for none), and "target": the
    label, or probabilities if images were mixed.
    """

    def __init__(
        self,
        split: Split,
        info: dict[str, Any],
        copies: ResizedCopies | None,
        centre_crop: Crop | None,
        refusal: str | None,
    ) -> None:
        self.info = info
        self.augment: Any = None  # The recipe can set one, such as its `Augment`.
        self.sample_weights: Tensor | None = None  # train.py draws samples by these.
        ids = {name: number for number, name in enumerate(info["classes"])}
        self.labels = torch.tensor([ids.get(label, -1) for label in split.labels], dtype=torch.long)
        self._has_labels = bool((self.labels >= 0).all())
        self._index, self._rows = split.index, np.array(split.rows, int)
        self._checksums = split.findings["checksum"][self._rows]
        labels = json.dumps([split.labels, info["classes"]]).encode()
        self.content_hash = hashlib.sha256(labels + self._checksums.tobytes()).hexdigest()[:32]

        self._size: tuple[int, int] = tuple(info["size"])
        self._copies = None if centre_crop else copies
        self._centre_crop = centre_crop
        self._refusal = refusal
        self._in_memory = None
        if split.pixels.size and not centre_crop:
            pixels = split.pixels[self._rows]
            has_the_channels = pixels.shape[3] == info["channels"]
            self._in_memory = torch.from_numpy(pixels) if has_the_channels else self._stack(pixels)

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned worker. Beside their copies, the images in a table are not sent along."""
        return vars(self) | ({"_index": replace(self._index, packed=None)} if self._copies else {})

    def __getitems__(self, indices: Sequence[int]) -> dict[str, Any]:
        if self._refusal:
            raise UserError(self._refusal)
        augment, labels = self.augment, self.labels[indices]
        if augment and augment.is_by_image:
            pixels = self._stack([augment.one_image(self._whole(i), self._size) for i in indices])
        else:
            pixels = self.pixels(indices)
        shares, targets = None, labels
        if augment:
            pixels = augment.batch(pixels)
            shares, targets = augment.draw_mix(self._size, labels, len(self.info["classes"]))
        images = Pixels(pixels) if shares is None else Pixels(pixels, pixels.roll(1, 0), shares)
        files = [self._index.files[row] for row in self._rows[indices]]
        batch = Batch(image=images, label=labels, target=targets, file=files)
        batch.has_labels = self._has_labels
        return batch

    def pixels(self, indices: Sequence[int]) -> Tensor:
        """uint8 (B, H, W, C), without augmentation."""
        if self._in_memory is not None:
            return self._in_memory[indices]
        return self._stack([self._middle(index) for index in indices])

    def _middle(self, index: int) -> np.ndarray:
        if self._copies:
            return crop_and_resize(self._whole(index), self._size)
        with self._source(index) as source:
            if self._centre_crop:
                return self._centre_crop(read_image(source))
            return np.asarray(fit(read_image(source, at_least=2 * max(self._size)), self._size))

    def _whole(self, index: int) -> np.ndarray:
        """uint8 (H, W, C), as large as the image is kept."""
        if self._in_memory is not None:
            return self._in_memory[index].numpy()
        checksum = self._checksums[index].tobytes()
        if self._copies and (pixels := self._copies.read(checksum)) is not None:
            return pixels
        with self._source(index) as source:
            if self._copies:  # A disk that has filled up since the start costs only time.
                return self._copies.read_or_make(source, checksum, must_write=False)
            return np.atleast_3d(np.array(read_image(source, at_least=2 * max(self._size))))

    @contextmanager
    def _source(self, index: int) -> Iterator[Source]:
        """The image as it is stored. A fault that is found in it now ends the run."""
        row = int(self._rows[index])
        file = self._index.files[row]
        if not self._index.paths[row] and self._index.packed is None:
            raise RunError(f"The copy of {file} is gone or damaged. Resume to make it again.")
        try:
            yield self._index.source(row)
        except UserError as error:
            raise RunError(f"{file} {error.__cause__}, though it was valid at the start.") from None

    def _stack(self, arrays: Sequence[np.ndarray] | np.ndarray) -> Tensor:
        """(B, H, W, C), with the model's number of channels."""
        stacked = np.empty((len(arrays), *self._size, self.info["channels"]), np.uint8)
        for index, array in enumerate(map(np.atleast_3d, arrays)):
            if array.shape[2] > self.info["channels"]:
                array = np.asarray(as_image(array).convert("L"))[..., None]
            stacked[index] = array
        return torch.from_numpy(stacked)
