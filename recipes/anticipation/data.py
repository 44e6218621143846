"""`build_data`: for each segment, the frames that lead up to it and its own first ones."""

import logging
import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainlib import UserError, natural_sorted
from trainlib.readers.features import Arrays, Lmdb, open_features
from trainlib.readers.files import hash_facts
from trainlib.readers.labels import odd_labels
from trainlib.readers.segments import Segment, read_segments

from .augment import Augment
from .simulation import simulate

log = logging.getLogger("trainlib")


class Segments:
    """A dataset. A class that training lacks gets an id after the known ones, and is never hit."""

    def __init__(
        self,
        segments: list[Segment],
        features: Arrays | Lmdb,
        extents: dict[str, range],
        stride: float,
        info: dict[str, Any],
    ) -> None:
        self.segments, self.features, self.extents, self.info = segments, features, extents, info
        self.stride, self.augment = stride, Augment()
        self.content_hash: str | None = None  # None for simulated videos.
        self.ids = {}
        for name, classes in info["classes"].items():
            every = dict.fromkeys([*classes, *(each.labels.get(name) for each in segments)])
            self.ids[name] = {label: number for number, label in enumerate(every)}

    def __len__(self) -> int:
        return len(self.segments)

    def __getitem__(self, index: int) -> dict[str, Any]:
        segment = self.segments[index]
        extent = self.extents[segment.video]
        last = min(segment.end, extent.stop) - 1  # Beyond the ends, the outermost frame repeats.
        steps = self.augment.steps(self.info["observed"], self.info["gap"], self.info["action"])
        numbers = (segment.start + np.floor(steps * self.stride)).clip(extent.start, last)
        frames = self.features.read(segment.video, numbers.astype(int).tolist())
        if frames.shape[1] != self.info["features"]:
            raise UserError(
                f"The video {segment.video} has {frames.shape[1]} features, and the model "
                f"{self.info['features']}."
            )
        if not np.isfinite(frames).all():
            raise UserError(f"{segment.origin}: its frames hold NaN or infinite features.")
        frames = self.augment.frames(frames, self.info["action"])
        labels = {name: ids[segment.labels.get(name)] for name, ids in self.ids.items()}
        place = {"index": index, "video": segment.video, "start": segment.start}
        return {"frames": torch.from_numpy(frames), **labels, **place}


def build_data(
    info: dict[str, Any],
    run_mode: str,
    path: str | None = None,  # The features: .npy files or an LMDB. Default: simulated videos.
    segments: str | None = None,  # The table. Default: segments.csv in or beside `path`.
    val_segments: str | None = None,  # A second table, if the first has no column "split".
    observed: int = 40,  # The frames that the model always sees,
    gap: int = 4,  # those between them and the action,
    action: int = 4,  # and those of the action.
    stride: float = 1.0,  # Between them, in the table's frames: 7.5 takes 4 a second of 30.
    videos: int = 40,  # How many to simulate.
    noise: float = 0.0,  # In training, the deviation of the noise on each frame's features,
    bias: float = 0.0,  # that of an offset that all frames of a sample share,
    stretch: float = 1.0,  # and the factor by which the observed frames may run faster or slower.
) -> dict[str, Segments]:
    if min(observed, gap + 1, action, stride, videos - 1) <= 0:
        raise UserError("data needs observed, action and stride above 0, gap >= 0 and videos >= 2.")
    augment = Augment(noise, bias, stretch)
    features: Arrays | Lmdb
    if path is None:
        if segments or val_segments:
            raise UserError("A table of segments needs the features too. Name them in data.path.")
        arrays, table = simulate(videos)
        features = Arrays(arrays)
    else:
        features = open_features(root := Path(path).expanduser())
        table = read_segments(root, segments, val_segments)
    extents = {video: features.frames_of(video) for video in {each.video for each in table}}
    splits = _split(table, run_mode)
    lead = -math.floor(-(gap + 1) * stride)  # From the last observed frame to the action.
    splits = {name: _usable(name, part, extents, lead, run_mode) for name, part in splits.items()}

    if run_mode == "train":
        if "train" not in splits:
            raise UserError(f"No segment is in the split 'train', only in: {', '.join(splits)}.")
        first = splits["train"][0]
        info = {"features": features.read(first.video, [first.start]).shape[1]}
        info |= {"observed": observed, "gap": gap, "action": action}
        info |= {"samples": len(splits["train"]), **_classes(splits["train"])}
    data = {name: Segments(part, features, extents, stride, info) for name, part in splits.items()}
    for split in data.values():
        for index in {each.video: at for at, each in enumerate(split.segments)}.values():
            split[index]  # So that a video with other features is named before training.
        if path is not None:
            split.content_hash = _hash_content(split)
    if run_mode == "train":
        data["train"].augment = augment
    counts = ", ".join(f"{len(split):,} {name}" for name, split in data.items())
    log.info(f"{'segments':<11}{counts}; {len(info['classes']['action']):,} actions")
    return data


def _split(table: list[Segment], run_mode: str) -> dict[str, list[Segment]]:
    """Unless the table says otherwise, every fifth video is held out, or in predict, all are."""
    videos = natural_sorted({segment.video for segment in table})
    held_out = set(videos if run_mode == "predict" else videos[1::5])
    splits = defaultdict(list)
    for segment in table:
        splits[segment.split or ("val" if segment.video in held_out else "train")].append(segment)
    if run_mode != "predict" and not any(each.labels for each in splits.get("test", [])):
        splits.pop("test", None)  # A benchmark keeps those labels to itself.
    return dict(splits)


def _usable(
    name: str, segments: list[Segment], extents: dict[str, range], lead: int, run_mode: str
) -> list[Segment]:
    """Those before whose gap there is a frame to observe."""
    needed = set() if run_mode == "predict" else {"action"}.union(*(s.labels for s in segments))
    for segment in segments:
        extent = extents[segment.video]
        if not extent:
            raise UserError(f"{segment.origin}: data.path has no video '{segment.video}'.")
        if segment.start >= extent.stop:
            raise UserError(
                f"{segment.origin}: it starts at frame {segment.start}, but the features of "
                f"{segment.video} end at {extent[-1]}. The table must count in their frames."
            )
        if missing := needed - segment.labels.keys():
            raise UserError(
                f"{segment.origin}: it gives no {min(missing)}, or only a mark for none."
            )
    usable = [each for each in segments if each.start - lead >= extents[each.video].start]
    if not usable:
        raise UserError(f"All segments of {name} start too early to have a frame before the gap.")
    if early := len(segments) - len(usable):
        log.info(f"{early:,} segments of {name} have no frame before their gap, and are left out.")
    return usable


def _classes(train: list[Segment]) -> dict[str, Any]:
    classes, counts = {}, {}
    for name in train[0].labels:
        found = Counter(segment.labels[name] for segment in train)
        for label, fault in odd_labels(found.elements(), are_cells=False).items():
            origin = next(each.origin for each in train if each.labels[name] == label)
            raise UserError(f"{origin}: '{label}' {fault}. Choose one.")
        classes[name] = natural_sorted(found)
        counts[name] = [found[label] for label in classes[name]]
    return {"classes": classes, "counts": counts}


def _hash_content(split: Segments) -> str:
    rows = [[each.video, each.start, each.end, each.labels] for each in split.segments]
    features = split.features.checksum(dict.fromkeys(each.video for each in split.segments))
    return hash_facts(rows, features)
