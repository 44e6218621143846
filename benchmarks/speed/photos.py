"""The images recipe's data: a photo's crop, a second launch, and memory as the photos multiply."""

import gc
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image
from torch import nn

import trainlib as tl
from recipes import images

from .trials import in_turns, median, peer, ratio, report, train_py, trial

Rows = Iterator[tuple[str, str, str]]

PHOTOS, SMALL_FILES, BATCH_SIZE = 256, 4000, 32
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_USUAL = "torchvision's usual pipeline"


def _scene(number: int, width: int, height: int) -> Image.Image:
    """Noise with detail at every scale, as a photo has, and more of it in light than in colour."""
    generator, values = np.random.default_rng(number), np.full((height, width, 3), 128.0)
    for step in (64, 16, 4, 2):
        shape = height // step + 2, width // step + 2
        light, colour = generator.normal(size=(*shape, 1)), generator.normal(size=(*shape, 3))
        layer = 128 + 14 * step**0.2 * (light + colour / 3)
        coarse = Image.fromarray(layer.clip(0, 255).astype(np.uint8))
        values += np.asarray(coarse.resize((width, height))) - 128.0
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def write_images(folder: Path, count: int, size: tuple[int, int], suffix: str) -> Path:
    """In ten class folders. A JPEG of 500 by 375 takes about 100 kB, as one of ImageNet's does."""
    scenes = []
    for number in range(20):
        stream = io.BytesIO()
        _scene(number, *size).save(stream, suffix, quality=95)
        scenes.append(stream.getvalue())
    for number in range(count):
        (home := folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        # Decoders ignore the ending, which makes each file another one to the cache.
        (home / f"{number}.{suffix}").write_bytes(scenes[number % 20] + str(number).encode())
    return folder


def _build_data(folder: Path, **options: Any) -> dict[str, Any]:
    os.environ["XDG_CACHE_HOME"] = str(folder.parent / "cache")
    return images.build_data({}, "train", str(folder), **options)


def _photo_data(folder: Path, cache: bool) -> dict[str, Any]:
    return _build_data(folder, size=224, crop=0.08, flip=True, cache=cache)


def _time_an_epoch(epoch: Callable[[], Iterable[torch.Tensor]]) -> None:
    """The CPU time for an image in the second epoch, when the heap has grown to its size."""
    gc.freeze()  # A collection would make this fork copy all that it has inherited.
    sum(map(len, epoch()))
    began = time.process_time()
    count = sum(map(len, epoch()))
    report(cpu=(time.process_time() - began) / count)


def trainlib_epoch(folder: Path, cache: bool, normalises: bool = False) -> None:
    """Up to floats from 0 to 1. The recipe's model normalises them, on its device."""
    loader = tl.build_loader(
        _photo_data(folder, cache)["train"],
        tl.build_accelerator(threads=1),
        batch_size=BATCH_SIZE,
        collate_fn=images.build_collate("train"),
    )
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (_MEAN, _STD))

    def epoch() -> Iterator[torch.Tensor]:
        for batch in loader:
            floats = batch.micro_batches[0].data["image"]
            yield (floats - mean) / std if normalises else floats

    _time_an_epoch(epoch)


def torchvision_epoch(folder: Path, is_small: bool = False) -> None:
    vision = peer("torchvision")
    steps = vision.transforms
    crop = steps.RandomCrop(32, padding=4) if is_small else steps.RandomResizedCrop(224)
    rest = steps.RandomHorizontalFlip(), steps.ToTensor(), steps.Normalize(_MEAN, _STD)
    dataset = vision.datasets.ImageFolder(folder, steps.Compose([crop, *rest]))
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True)
    _time_an_epoch(lambda: (pixels for pixels, _ in loader))


def timm_epoch(folder: Path) -> None:
    timm = peer("timm.data")
    loader = timm.create_loader(
        timm.ImageDataset(str(folder)),
        (3, 224, 224),
        BATCH_SIZE,
        is_training=True,
        color_jitter=None,
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )
    _time_an_epoch(lambda: (pixels for pixels, _ in loader))


def launch(build: Callable[[], dict[str, Any]]) -> None:
    """The CPU time that `build_data` takes for an image."""
    gc.freeze()
    began = time.process_time()
    count = sum(map(len, build().values()))
    report(cpu=(time.process_time() - began) / count)


def peak_memory(folder: Path) -> None:
    """The largest sum of the resident sizes of train.py and its 2 workers, over an epoch."""
    process, sums = psutil.Process(), []

    def on_step_after() -> None:
        sums.append(sum(each.memory_info().rss for each in (process, *process.children())))

    train_py(
        f"--train.batch_size {BATCH_SIZE // 4} --train.num_workers 2",
        build_data=lambda: {"train": _photo_data(folder, True)["train"]},
        build_collate=images.build_collate,
        build_model=lambda: nn.Linear(3, 1),
        compute_loss=lambda model, batch: model(batch["image"].mean((2, 3))).mean(),
        on_step_after=on_step_after,
        on_epoch_after=lambda: report(memory=max(sums)),
    )


def photos(rounds: int, scratch: Path) -> Rows:
    few = write_images(scratch / "few", PHOTOS, (500, 375), "jpeg")
    small = write_images(scratch / "small", SMALL_FILES, (32, 32), "png")
    many = write_images(scratch / "many", 10 * PHOTOS, (500, 375), "jpeg")
    time.sleep(2)  # The checksums of newer files are not kept.
    builds: dict[str, Callable[[], dict[str, Any]]] = {
        "photos": partial(_photo_data, few, False),
        "photos with `data.cache`": partial(_photo_data, few, True),
        "small files": partial(_build_data, small),
    }
    for build in builds.values():
        trial(partial(launch, build))  # The first launch.
    trial(partial(launch, partial(_photo_data, many, True)))

    works: dict[str, Callable[[], None]] = {
        "trainlib": partial(trainlib_epoch, few, False),
        "trainlib with `data.cache`": partial(trainlib_epoch, few, True),
        "trainlib with `data.cache`, normalised on the CPU": partial(
            trainlib_epoch, few, True, True
        ),
        _USUAL: partial(torchvision_epoch, few),
        "timm's loader": partial(timm_epoch, few),
        "small epoch": partial(torchvision_epoch, small, True),
        **{name: partial(launch, build) for name, build in builds.items()},
        "few": partial(peak_memory, few),
        "many": partial(peak_memory, many),
    }
    results = in_turns({name: partial(trial, work) for name, work in works.items()}, rounds)

    def compared(above: str, below: str) -> tuple[str, str]:
        first, second = (1e3 * median(results[name], "cpu") for name in (above, below))
        return ratio(results[above], results[below], "cpu"), f"{first:.3g} / {second:.3g} ms"

    for name in (_USUAL, "timm's loader"):
        for own in (own for own in works if own.startswith("trainlib")):
            yield f"CPU time for a photo's crop to 224: {name} / {own}", *compared(name, own)
    for name in builds:
        epoch = "small epoch" if name == "small files" else _USUAL
        yield f"A second launch on {name} / an epoch of {_USUAL}", *compared(name, epoch)
    more, fewer = results["many"], results["few"]
    figure = f"{median(more, 'memory') / 1e6:.0f} / {median(fewer, 'memory') / 1e6:.0f} MB"
    yield "10 times the photos with `data.cache`: memory", ratio(more, fewer, "memory"), figure
