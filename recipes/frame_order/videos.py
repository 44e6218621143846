"""Find videos in a folder, and read each as an array of frame features."""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np

from trainlib import UserError, hash_files, natural_sorted, read_image

log = logging.getLogger("trainlib")

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_RUN_FILES = ("config.yaml", "summary.json", "train.log")  # They mark a run's own folder.


def find_videos(root: Path) -> list[list[Path]]:
    """Each video's files: one .npy, or the images of a folder. 2.png comes before 10.png."""
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    found = [root] if root.is_file() else _files_in(root)
    images = [file for file in found if file.suffix.lower() in _IMAGES]
    parents = {file.parent for file in images}
    homes = {parent for parent in parents if parent.name.lower() in ("rgb", "left", "images")}
    above = {home.parent for home in homes}
    if beside := {parent for parent in parents - homes if parent.parent in above}:
        log.info(
            f"Left out, as it lies beside a folder of frames: {', '.join(map(str, sorted(beside)))}"
        )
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


def _files_in(root: Path) -> list[Path]:
    """All but hidden files, macOS's leftovers, and what a run has written."""
    files = [
        file
        for file in root.rglob("*")
        if not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(root).parts)
    ]
    marked = {file.parent for file in files if file.name == _RUN_FILES[0]} - {root}
    runs = {home for home in marked if all((home / name).exists() for name in _RUN_FILES)}
    return natural_sorted(file for file in files if runs.isdisjoint(file.parents))


def read_videos(
    files: list[list[Path]], size: tuple[int, int]
) -> tuple[list[np.ndarray], tuple[int, ...] | None]:
    """The videos (T, D), and a frame's shape if its features are its pixels."""
    first = files[0][0]
    if first.suffix.lower() != ".npy":
        videos = [np.stack([_read_pixels(file, size) for file in frames]) for frames in files]
        return videos, (*size, 3)
    videos = [_read_features(file) for (file,) in files]
    for (file,), video in zip(files, videos, strict=True):
        if video.shape[1] != videos[0].shape[1]:
            raise UserError(
                f"{file} has {video.shape[1]} features, but {first} {videos[0].shape[1]}."
            )
    return videos, None


def hash_videos(files: list[list[Path]]) -> str:
    """A checksum of the files in their order, and of where each video ends."""
    facts = [hash_files(*(file for video in files for file in video)), list(map(len, files))]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _read_features(file: Path) -> np.ndarray:
    try:
        video: np.ndarray = np.load(file)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    if video.ndim < 2 or not video.size or video.dtype.kind not in "biuf":
        raise UserError(f"{file} must hold numbers, with a row for each frame, not {video.shape}.")
    if not np.isfinite(video).all():
        raise UserError(f"{file} holds NaN or infinite features.")
    return video.reshape(len(video), -1)


def _read_pixels(file: Path, size: tuple[int, int]) -> np.ndarray:
    pixels = np.asarray(read_image(file).convert("RGB").resize(size[::-1]), dtype=np.float32)
    return pixels.ravel() / 127.5 - 1
