"""Find videos in a folder, and read each as an array of frame features."""

import logging
from pathlib import Path

import numpy as np

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers.features import read_array
from trainlib.readers.files import hash_facts, walk
from trainlib.readers.image_files import FRAME_SUFFIXES, read_image
from trainlib.readers.names import natural_sorted

log = logging.getLogger("trainlib")


def find_videos(root: Path) -> list[list[Path]]:
    """Return each video's files: one .npy, or a folder's images. 2.png comes before 10.png."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    found = [root] if root.is_file() else natural_sorted(walk(root))
    images = [file for file in found if file.suffix.lower() in FRAME_SUFFIXES]
    parents = {file.parent for file in images}
    homes = {parent for parent in parents if parent.name.lower() in ("rgb", "left", "images")}
    above = {home.parent for home in homes}
    beside = {parent for parent in parents - homes if parent.parent in above}
    if beside:
        log.info(f"Skipping the folders beside the frames: {', '.join(map(str, sorted(beside)))}")
    images = [file for file in images if file.parent not in beside]
    arrays = [file for file in found if file.suffix.lower() == ".npy"]
    if arrays and images:
        raise UserError(
            f"{root} holds both features ({arrays[0]}) and images ({images[0]}). "
            "Point data.path at a folder with one kind."
        )
    if arrays:
        return [[file] for file in arrays]
    folders: dict[Path, list[Path]] = {}
    for file in images:
        folders.setdefault(file.parent, []).append(file)
    if not folders:
        raise UserError(f"{root} holds no .npy files and no images.")
    return list(folders.values())


def read_videos(
    files: list[list[Path]], size: tuple[int, int]
) -> tuple[list[np.ndarray], tuple[int, ...] | None]:
    """Return the videos (T, D), and a frame's shape if its features are its pixels."""
    first = files[0][0]
    if first.suffix.lower() != ".npy":
        videos = [np.stack([_read_pixels(file, size) for file in frames]) for frames in files]
        return videos, (*size, 3)
    videos = []
    for (file,) in files:
        video = read_array(file, whole=True)
        videos.append(video.reshape(len(video), -1))
        if not np.isfinite(video).all():
            raise UserError(f"{file} holds NaN or infinite features.")
        if (count := videos[-1].shape[1]) != videos[0].shape[1]:
            raise UserError(f"{file} has {count} features, but {first} {videos[0].shape[1]}.")
    return videos, None


def hash_videos(files: list[list[Path]]) -> str:
    """Return a checksum of the files in their order, and of where each video ends."""
    content = hash_files(*(file for video in files for file in video))
    return hash_facts(content, list(map(len, files)))


def _read_pixels(file: Path, size: tuple[int, int]) -> np.ndarray:
    pixels = np.asarray(read_image(file).convert("RGB").resize(size[::-1]), dtype=np.float32)
    return pixels.ravel() / 127.5 - 1
