"""Frame features, in .npy files or in an LMDB. Only the frames that a sample needs are read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers.extras import import_extra


def open_features(path: Path) -> "Arrays | Lmdb":
    """An LMDB or its folder, or a folder that has one of them or .npy files at any depth."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    files = [path] if path.is_file() else sorted(path.rglob("[!.]*"))
    databases = [file for file in files if file.name == "data.mdb"]
    arrays = [file for file in files if file.suffix.lower() == ".npy"]
    if len(databases) + bool(arrays) > 1:
        first, second = [*databases, *arrays][:2]
        raise UserError(f"{path} holds both {first} and {second}. Point data.path at one of them.")
    if not arrays:
        if not (databases or path.is_file()):
            raise UserError(f"{path} holds no .npy files and no LMDB (data.mdb).")
        return Lmdb(databases[0] if databases else path)
    videos: dict[str, Path] = {}
    for file in arrays:
        if videos.setdefault(file.stem, file) != file:
            raise UserError(f"{videos[file.stem]} and {file} are both the video '{file.stem}'.")
    return Arrays(videos)


def read_array(file: Path, *, whole: bool = False) -> np.ndarray:
    """A row for each frame. Unless it is wanted `whole`, only the rows that are used are read."""
    try:
        array: np.ndarray = np.load(file, mmap_mode=None if whole else "r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    if array.ndim < 2 or not array.size or array.dtype.kind not in "biuf":
        raise UserError(f"{file} must hold numbers, a row for each frame, not {array.shape}.")
    return array


class Arrays:
    """An array (frames, D) for each video, in a .npy file or in memory."""

    def __init__(self, videos: dict[str, Any]) -> None:
        self._videos = videos

    def _array(self, video: str) -> np.ndarray:
        source = self._videos[video]
        return read_array(source) if isinstance(source, Path) else np.asarray(source)

    def frames_of(self, video: str) -> range:
        """From the video's first frame to its last, or empty if there is no such video."""
        return range(len(self._array(video)) if video in self._videos else 0)

    def read(self, video: str, frames: list[int]) -> np.ndarray:
        return np.array(self._array(video)[frames], np.float32).reshape(len(frames), -1)

    def checksum(self, videos: Iterable[str]) -> str:
        return hash_files(*(self._videos[video] for video in videos))


class Lmdb:
    """Raw float32, under keys such as P01_01_frame_0000000012.jpg."""

    def __init__(self, file: Path) -> None:
        self._file = file.resolve()

    def frames_of(self, video: str) -> range:
        prefix = f"{video}_frame_".encode()
        with _cursor(self._file) as cursor:
            if not (cursor.set_range(prefix) and cursor.key().startswith(prefix)):
                return range(0)
            keys = cursor.key(), _at_or_before(cursor, _key(video, 10**10 - 1))[0]
        first, last = (key.removeprefix(prefix).removesuffix(b".jpg") for key in keys)
        if not (first.isdigit() and len(first) == len(last) == 10):
            raise UserError(f"In {self._file}, {keys[0]!r} should be like {_key(video, 1)!r}.")
        return range(int(first), int(last) + 1)

    def read(self, video: str, frames: list[int]) -> np.ndarray:
        """A frame that is missing repeats the one before."""
        with _cursor(self._file) as cursor:
            values = [_at_or_before(cursor, _key(video, frame))[1] for frame in frames]
        try:
            return np.stack([np.frombuffer(value, np.float32) for value in values])
        except ValueError:
            raise UserError(
                f"In {self._file}, the frames of {video} must be raw float32, all of one length."
            ) from None

    def checksum(self, videos: Iterable[str]) -> str:
        return hash_files(self._file)


def _key(video: str, frame: int) -> bytes:
    return f"{video}_frame_{frame:010d}.jpg".encode()


def _at_or_before(cursor: Any, key: bytes) -> tuple[bytes, bytes]:
    if not cursor.set_range(key):
        cursor.last()
    elif cursor.key() != key:
        cursor.prev()
    return cursor.key(), cursor.value()


@contextmanager
def _cursor(file: Path) -> Iterator[Any]:
    """The database is closed after each use, since a process may have it open only once."""
    lmdb = import_extra("lmdb")
    try:
        database = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False)
    except lmdb.Error as error:
        raise UserError(f"{file} is not an LMDB: {error}") from None
    with database, database.begin() as transaction:
        yield transaction.cursor()
