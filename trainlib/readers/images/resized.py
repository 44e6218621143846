"""`data.cache`: a resized copy of each image on the disk, far cheaper to read than to decode.

A copy is a file of its own, named after the checksum of the image's bytes, and it appears whole or
not at all. So no launch needs a lock, and none can get another image's pixels.
"""

import logging
import os
import shutil
import struct
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import PIL
from platformdirs import user_cache_path
from tqdm import tqdm

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers import image_files
from trainlib.readers.files import hash_facts
from trainlib.readers.image_files import read_image
from trainlib.readers.images.index import Source, checksum_of

log = logging.getLogger("trainlib")

MARGIN = 8 / 7  # A copy is this much larger than the model's input: 256 pixels for 224.
UNUSED_DAYS = 30  # After so long, another dataset's or size's copies are removed.
_HEADER = struct.Struct("<4I")  # Height, width, channels, and the CRC-32 of all else.


class ResizedCopies:
    """The copies of one dataset at one size. It holds no pixels and no open files."""

    def __init__(self, source: str, size: tuple[int, int], *, writes: bool) -> None:
        """Unless it `writes`, the copies that are not on the disk are made in memory."""
        self.size, self.writes = size, writes
        path = Path(source).expanduser()
        name = hash_facts(str(path.resolve()) if path.exists() else source)[:16]  # Or on the Hub.
        self.folder = user_cache_path("trainlib") / "resized" / f"{name}-{size[0]}x{size[1]}"
        # Other code may make other pixels of the same bytes.
        self._edition = hash_facts(hash_files(__file__, image_files.__file__), PIL.__version__)[:8]

    def read(self, checksum: bytes) -> np.ndarray | None:
        """uint8 (H, W, C), or None if the copy is absent or damaged."""
        with suppress(OSError, ValueError, struct.error):
            with (self.folder / self._name(checksum)).open("rb", buffering=0) as stream:
                content = np.empty(os.fstat(stream.fileno()).st_size, np.uint8)
                stream.readinto(content.data)
            *shape, crc = _HEADER.unpack_from(content.data)
            pixels = content[_HEADER.size :].reshape(shape)
            if crc == _crc(pixels):
                return pixels
        return None

    def read_or_make(
        self, source: Source, checksum: bytes, *, must_write: bool = True
    ) -> np.ndarray:
        """The whole image, uncut and never enlarged. It fails as `read_image` does."""
        if (pixels := self.read(checksum)) is not None:
            return pixels
        image = read_image(source, at_least=round(MARGIN * max(self.size)))
        if checksum_of(source) != checksum:
            raise UserError("An image has changed.") from UserError("has changed")
        scale = MARGIN * max(self.size[0] / image.height, self.size[1] / image.width)
        if scale < 1:
            image = image.resize((round(scale * image.width), round(scale * image.height)))
        pixels = np.atleast_3d(np.array(image))
        if self.writes:
            with suppress(*[] if must_write else [UserError]):
                self._write(checksum, pixels)
        return pixels

    def _write(self, checksum: bytes, pixels: np.ndarray) -> None:
        scratch = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            scratch.write_bytes(_HEADER.pack(*pixels.shape, _crc(pixels)) + pixels.tobytes())
            with suppress(FileNotFoundError):  # Another launch has tidied up. It is made again.
                scratch.replace(self.folder / self._name(checksum))
        except OSError as error:
            with suppress(OSError):
                scratch.unlink()
            raise UserError(
                f"data.cache: cannot write to {self.folder}: {error.strerror}. An image takes "
                f"about {pixels.nbytes / 1e3:.0f} kB there. Make room, set XDG_CACHE_HOME to "
                "another folder, or go on with --data.cache false."
            ) from None

    def has_each(self, checksums: Iterable[bytes]) -> np.ndarray:
        """Return for each of these images whether there is a copy of it."""
        names = {entry.name for entry in self._entries()}
        return np.array([self._name(checksum) in names for checksum in checksums], bool)

    def claim(self) -> None:
        """Note that these copies are in use, and remove the folders that no longer are."""
        oldest = time.time() - UNUSED_DAYS * 24 * 3600
        with suppress(OSError):  # A full cache that cannot be written to still serves.
            for folder in self.folder.parent.iterdir():
                if folder != self.folder and folder.stat().st_mtime < oldest:
                    shutil.rmtree(folder, ignore_errors=True)
            os.utime(self.folder)

    def keep_only(self, checksums: Iterable[bytes]) -> None:
        """Remove the copies of changed and deleted images, and say what is left."""
        wanted = set(map(self._name, checksums))
        sizes = []
        for entry in self._entries():
            with suppress(OSError):
                if entry.name in wanted:
                    sizes.append(entry.stat().st_size)
                else:
                    Path(entry).unlink()
        amount = tqdm.format_sizeof(sum(sizes), "B")
        log.info(f"{'cache':<11}{len(sizes):,} resized images, {amount}, in {self.folder}")

    def _name(self, checksum: bytes) -> str:
        return f"{checksum.hex()}-{self._edition}"

    def _entries(self) -> list[os.DirEntry[str]]:
        with suppress(OSError):
            return list(os.scandir(self.folder))
        return []


def _crc(pixels: np.ndarray) -> int:
    return zlib.crc32(pixels.data, zlib.crc32(str(pixels.shape).encode()))
