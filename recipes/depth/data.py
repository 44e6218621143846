"""`build_data`: from `data.path` to the views of each split."""

import logging
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from trainlib import UserError, hash_files
from trainlib.readers.files import hash_facts
from trainlib.readers.kitti import Kitti, Target, find_drives
from trainlib.readers.recordings import (
    Recording,
    find_photos,
    find_recordings,
    read_frame,
    true_depth,
)

from .kitti_views import KittiViews, for_scoring, for_training
from .scene import rendered_recording
from .views import Photos, Views

log = logging.getLogger("trainlib")


def hold_out(recordings: list[Recording], block: int) -> tuple[list[Recording], list[Recording]]:
    """Every fifth block of a video's frames, and every fifth scene of lone pairs.

    Scenes that differ only by a number, like Cloth1 and Cloth2, stay on one side.
    """
    scenes = {r.name: r.name.rstrip("0123456789") for r in recordings if len(r.frames) == 1}
    scenes = scenes if len(set(scenes.values())) >= 3 else {name: name for name in scenes}
    numbers = {scene: n for n, scene in enumerate(dict.fromkeys(scenes.values()))}
    train: list[Recording] = []
    val: list[Recording] = []
    for recording in recordings:
        frames = recording.frames
        if len(frames) == 1:
            (val if numbers[scenes[recording.name]] % 5 == 2 else train).append(recording)
            continue
        for is_held, run in groupby(range(len(frames)), lambda at: at // block % 5 == 2):
            places = list(run)
            part = replace(recording, frames=frames[places[0] : places[-1] + 1])
            (val if is_held else train).append(part)
    if not val:
        raise UserError(
            "data.path is too small to hold a part out. Lower data.block, or set data.val_path or, "
            "for KITTI, data.val_list."
        )
    return train, val


def build_data(
    run_mode: str,
    path: str | None = None,  # Default: a rendered scene.
    val_path: str | None = None,  # Default: a part of `path` is held out.
    size: tuple[int, int] = (48, 64),  # Height and width.
    video: bool = True,  # Redraw a frame from its neighbours in time.
    stereo: bool = False,  # Redraw it from the right camera.
    gap: int = 5,  # How many frames away the neighbours are.
    block: int = 25,  # Of a video, every fifth block of this many frames is held out.
    flip: bool = False,
    tint: float = 0.0,  # The depth net sees each colour scaled by up to this share.
    zoom: float = 1.0,  # Train on random parts, enlarged by up to this factor.
    disparity_scale: float = 1.0,  # A disparity file's value for one pixel.
    train_list: str | None = None,  # KITTI's split files, with lines like: DATE/DRIVE_sync 5 l
    val_list: str | None = None,
    depth_path: str | None = None,  # KITTI's official depth maps. Default: score on its scans.
) -> dict[str, Any]:
    if not (video or stereo):
        raise UserError("Turn on data.video, data.stereo or both.")
    if min(size) < 32 or zoom < 1 or min(gap, block - 1, disparity_scale) <= 0:
        raise UserError(
            "data needs size >= 32, gap and zoom >= 1, block >= 2, disparity_scale > 0."
        )
    read_frame.cache_clear()
    if run_mode == "predict":
        return {"val": _frames_to_predict(path, val_list, size)}
    blank = Views([], size, video, stereo, gap, disparity_scale=disparity_scale)
    root = Path(path or "").expanduser()
    needs_kitti = bool(train_list or val_list or depth_path)
    if path and (needs_kitti or not find_recordings(root)) and (drives := find_drives(root)):
        if val_path:
            raise UserError("For KITTI, name the validation frames in data.val_list, not val_path.")
        kitti = Kitti(root, drives, Path(depth_path).expanduser() if depth_path else None)
        data = _kitti_splits(kitti, blank, train_list, val_list, block, run_mode == "train")
    elif needs_kitti:
        raise UserError(
            "data.train_list, data.val_list and data.depth_path are for KITTI, but data.path "
            f"({path}) holds no drive with image_02/ and no sequence with image_0/ or image_2/."
        )
    else:
        data = _folder_splits(path, val_path, blank, block)
    if "train" in data:
        data["train"] = replace(data["train"], flip=flip, zoom=zoom, tint=tint)
    log.info(f"{'frames':<11}" + ", ".join(f"{len(data[name]):,} {name}" for name in data))
    return data


def _every_frame(recordings: list[Recording]) -> list[Target]:
    return [(recording, at) for recording in recordings for at in range(len(recording.frames))]


def _folder_splits(
    path: str | None, val_path: str | None, blank: Views, block: int
) -> dict[str, Views]:
    recordings = _read(path) if path else [rendered_recording(blank.size)]
    train, val = (recordings, _read(val_path)) if val_path else hold_out(recordings, block)
    for recording in (*recordings, *(val if val_path else ())):
        _check(recording, blank.size, blank.video, blank.stereo)
    data = {
        "train": replace(blank, targets=_every_frame(train)),
        "val": replace(blank, targets=_every_frame(val)),
    }
    _keep_scored(data["val"])
    for split in data.values():
        split.content_hash = _hash_content(split)
    return data


def _kitti_splits(
    kitti: Kitti,
    blank: Views,
    train_list: str | None,
    val_list: str | None,
    block: int,
    is_training: bool,
) -> dict[str, Views]:
    """With no lists, the left cameras' frames are split as those of any video are."""
    train: list[Target] = []
    val: list[Target] = []
    if not (train_list or val_list):
        train, val = map(_every_frame, hold_out(kitti.recordings(), block))
    elif is_training and not train_list:
        raise UserError("data.val_list is set, so name the training frames in data.train_list.")
    if train_list and is_training:
        train = kitti.read_list(Path(train_list).expanduser())
    if val_list:
        val = kitti.read_list(Path(val_list).expanduser())
    if not (is_training or val):
        raise UserError("Name the frames to score in data.val_list.")
    views, data = KittiViews(**vars(blank)), dict[str, Views]()
    if is_training:
        data["train"] = for_training(replace(views, targets=train))
    if val:
        data["val"] = for_scoring(replace(views, targets=val))
    return data


def _frames_to_predict(path: str | None, val_list: str | None, size: tuple[int, int]) -> Any:
    """KITTI's listed frames, or every frame of the videos and pairs, or else every photo."""
    if not path:
        frames = _every_frame([rendered_recording(size)])
        return Views(frames, size, video=False, stereo=False, gap=1, root=Path())
    root = Path(path).expanduser()
    if not root.exists():
        raise UserError(f"{root} does not exist.")
    if val_list and (drives := find_drives(root)):
        targets = Kitti(root, drives).read_list(Path(val_list).expanduser())
        return Photos([recording.frames[at].image for recording, at in targets], root, size)
    photos = find_photos(root)
    if targets := _every_frame(_recordings_among(photos, root)):
        views = Views(targets, size, video=False, stereo=False, gap=1, root=root)
        return replace(views, content_hash=_hash_content(views))
    if not photos:
        raise UserError(f"There are no photos in {root}.")
    return Photos(photos, root.parent if root.is_file() else root, size)


def _recordings_among(photos: list[Path], root: Path) -> list[Recording]:
    """The folder's videos and pairs, unless it also holds photos that belong to none of them."""
    try:
        recordings = find_recordings(root)
    except UserError:  # Such as a folder `images` with no calibration, which photos do not need.
        return []
    frames = [frame for recording in recordings for frame in recording.frames]
    used = {file for frame in frames for file in vars(frame).values()}
    others = [photo for photo in photos if photo not in used]
    is_calibrated = any(len(recording.frames) > 1 for recording in recordings)
    has_truth = any(frame.depth or frame.disparity for frame in frames)
    if others and not (is_calibrated or has_truth):
        return []
    if others and recordings:
        log.info(f"{len(others):,} images such as {others[0]} are no frames, and are left out.")
    return recordings


def _read(path: str) -> list[Recording]:
    if not (recordings := find_recordings(Path(path).expanduser())):
        raise UserError(
            f"{path} holds no video (rgb/ and calib.json), no stereo pair (left.png, right.png) "
            "and no KITTI drive."
        )
    return recordings


def _check(recording: Recording, size: tuple[int, int], video: bool, stereo: bool) -> None:
    if video and len(recording.frames) < 2:
        raise UserError(
            f"{recording.name} has a single frame. For pairs, set data.video to false and "
            "data.stereo to true."
        )
    for frame in recording.frames:
        if stereo and frame.right is None:
            raise UserError(f"data.stereo is on, but {frame.image} has no right view.")
        for image in (frame.image, frame.right if stereo else None):
            if isinstance(image, Path):
                read_frame(image, size)  # So that a broken file is named before training.


def _keep_scored(val: Views) -> None:
    """If some frames have a true depth, validate on those."""
    scored = []
    for recording, at in val.targets:
        truth = true_depth(recording.frames[at], recording, val.disparity_scale)
        if truth is not None and (truth > 0).any():
            scored.append((recording, at))
            val.truth_size = val.truth_size or tuple(truth.shape)
    val.targets = scored or val.targets


def _hash_content(views: Views) -> str | None:
    """A checksum of the files that the split reads, the part that each plays, and the cameras."""
    files: list[Path | Tensor | None] = []
    facts: list[Any] = []
    previous = None
    for recording, at in views.targets:
        if recording is not previous:  # A frame that is no target can still be a neighbour.
            files += [frame.image for frame in recording.frames]
            facts.append([len(recording.frames), recording.camera, recording.baseline])
            previous = recording
        frame = recording.frames[at]
        facts.append(at)
        if views.stereo:
            files.append(frame.right)
        if views.truth_size and frame.depth is not None:
            files.append(frame.depth)
            facts.append({"depth_unit": recording.depth_unit})
        elif views.truth_size:
            files.append(frame.disparity)
    paths = [file for file in files if isinstance(file, Path)]
    return hash_facts(hash_files(*paths), facts) if paths else None
