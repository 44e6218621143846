"""KITTI's splits: views that are read when they are asked for, with a depth or path to score."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError, hash_files
from trainlib.readers.files import hash_facts
from trainlib.readers.kitti import Target
from trainlib.readers.recordings import Recording, true_depth

from .metrics import eigen_pixels
from .views import Views

log = logging.getLogger("trainlib")

SNIPPET = 5  # A path is scored in pieces of this many frames.


@dataclass
class KittiViews(Views):
    """The drives' images differ in size, so each true depth is padded to `canvas`."""

    canvas: tuple[int, int] | None = None  # With None, true depth is never read.
    scores_poses: bool = False

    def __getitem__(self, index: int) -> dict[str, Any]:
        view, (recording, at) = super().__getitem__(index), self.targets[index]
        if self.canvas:
            truth = _truth(recording, at)
            below, beside = (a - b for a, b in zip(self.canvas, truth.shape, strict=True))
            if min(below, beside) < 0:
                raise UserError(f"{recording.frames[at].depth} is larger than its drive's others.")
            view["depth"] = F.pad(truth, (0, beside, 0, below))
            view["depth_size"] = torch.tensor(truth.shape)
        if self.scores_poses:
            frames = recording.frames[at : at + SNIPPET]
            view["snippet"] = torch.stack([self._pixels(frame.image) for frame in frames])
            poses = torch.from_numpy(frames.camera.poses[frames.numbers])
            # The camera's places (SNIPPET, 3), as seen from the first.
            view["path"] = ((poses[:, :, 3] - poses[0, :, 3]) @ poses[0, :, :3]).float()
        return view


def _truth(recording: Recording, at: int) -> Tensor:
    frame, camera = recording.frames[at], recording.frames.camera
    if camera.depth_maps:
        truth = true_depth(frame, recording, 1.0)
    else:
        truth = camera.read_scan(frame.depth)
    assert truth is not None
    if not (truth := eigen_pixels(truth)).any():
        raise UserError(f"{frame.depth} gives no depth within 80 m in the part that is scored.")
    return truth


def for_training(views: KittiViews) -> KittiViews:
    """Without the frames that have no neighbour, if they need one."""
    targets = [(r, at) for r, at in views.targets if len(r.frames) > 1 or not views.video]
    if not targets:
        raise UserError(
            "No training frame has the frame before or after it. For stereo pairs alone, set "
            "data.video to false and data.stereo to true."
        )
    if lone := len(views) - len(targets):
        log.info(f"{lone:,} training frames have no neighbour in time, and are left out.")
    return _with_hash(replace(views, targets=targets))


def for_scoring(views: KittiViews) -> KittiViews:
    """If some frames have a true depth, or else begin a snippet with true poses, only those."""
    kept = [(r, at) for r, at in views.targets if r.frames[at].depth]
    if kept:
        one_of_each = {id(recording): (recording, at) for recording, at in kept}.values()
        heights, widths = zip(*(_truth(*target).shape for target in one_of_each), strict=True)
        views = replace(views, canvas=(max(heights), max(widths)))
        if without := len(views) - len(kept):
            log.info(f"{without:,} validation frames have no true depth, and are left out.")
    elif views.targets[0][0].frames.camera.depth_maps:
        raise UserError("data.depth_path holds no depth map for any of the validation frames.")
    else:
        kept = [target for target in views.targets if views.video and _begins_a_snippet(target)]
        views = replace(views, scores_poses=bool(kept))
    return _with_hash(replace(views, targets=kept or views.targets))


def _begins_a_snippet(target: Target) -> bool:
    recording, at = target
    return recording.frames.camera.poses is not None and at + SNIPPET <= len(recording.frames)


def _with_hash(views: KittiViews) -> KittiViews:
    """Of each file that the split reads. `hash_files` reads one again only if it has changed."""
    of_targets = []
    files: dict[str, None] = {}  # In their order, and each only once.
    for recording, at in views.targets:
        frames, frame = recording.frames, recording.frames[at]
        camera = frames.camera
        if views.stereo and frame.right is None:
            raise UserError(f"data.stereo is on, but the other camera has no {frame.image}.")
        places = [at, *views.neighbours(recording, at)] if views.video else [at]
        facts = [recording.name, camera.number, frames.numbers[at], len(frames)]
        facts += [recording.camera, recording.baseline]
        if views.scores_poses:
            places += range(at, at + SNIPPET)
            facts.append(camera.poses[frames.numbers[at : at + SNIPPET]].tolist())
        of_targets.append(facts)
        read = [frames[place].image for place in places]
        read += [frame.right] if views.stereo else []
        read += [frame.depth] if views.canvas else []
        if views.canvas and not camera.depth_maps:  # These say where a scan's points fall.
            read += [camera.drive.parent / f"calib_{each}_to_cam.txt" for each in ("velo", "cam")]
        files |= dict.fromkeys(map(str, read))
    return replace(views, content_hash=hash_facts(of_targets, hash_files(*files)))
