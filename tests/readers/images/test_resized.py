"""`data.cache`: resized copies of the images on the disk."""

import errno
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainlib as tl
from recipes.images import build_data
from tests.readers.images.test_scan import assert_same, write_source
from tests.recipes.files import hashes, watch_opens, without_figures
from tests.recipes.images.photos import class_folders, everything, load, photo
from tests.support import assert_same_run, fork, main, summary
from trainlib.readers.images import resized, scan

OPTIONS = {"size": 28, "cache": True}  # The copies have 32 pixels on their shorter side.


@pytest.fixture(autouse=True)
def decoded(monkeypatch):
    """The names of the files that are decoded."""
    watch_opens(monkeypatch)
    names, real_open = [], resized.read_image

    def spy(source, **options):
        if "at_least" in options:  # Not the look at a dark image's mode.
            names.append(Path(source).name if isinstance(source, str) else "")
        return real_open(source, **options)

    monkeypatch.setattr(resized, "read_image", spy)
    monkeypatch.setattr(scan, "read_image", spy)
    return names


def photos():
    """Twelve, all different."""
    for number in range(12):
        split, name = "val" if number > 7 else "train", ("bus", "test_tube")[number % 2]
        photo(f"photos/{split}/{name}/{number}.png", (20 * number, 90, 9), (80, 64))
    return "photos"


def copies():
    return sorted(Path("cache/trainlib/resized").glob("*/*"))


def by_file(data):
    batches = map(everything, data.values())
    return {Path(f).name: i for b in batches for f, i in zip(b["file"], b["image"], strict=True)}


@pytest.mark.parametrize("kind", ["folders", "parquet"])
def test_each_photo_is_decoded_once_and_never_again(kind, decoded, caplog):
    photos(), write_source(kind)
    first = load("data", **OPTIONS)
    assert_same(load("data", **OPTIONS), first)
    assert len(decoded) == len(copies()) == 12
    assert {file.stat().st_size for file in copies()} == {16 + 32 * 40 * 3}
    assert f"12 resized images, 46.3kB, in {copies()[0].parent.absolute()}" in caplog.text
    assert hashes(first) == hashes(load("data", size=28))


def test_only_new_and_changed_photos_are_decoded_and_old_copies_go(decoded):
    load(photos(), **OPTIONS), decoded.clear()
    photo("photos/train/bus/0.png", (200, 200, 200), (80, 64))
    photo("photos/train/bus/20.png")
    Path("photos/train/test_tube/1.png").unlink(), Path("photos/train/test_tube/3.png").unlink()
    Path("photos/train/bus/2.png").rename("photos/train/test_tube/moved.png")
    images = by_file(load("photos", **OPTIONS))
    assert sorted(decoded) == ["0.png", "20.png"] and len(copies()) == len(images) == 11
    assert images["0.png"].min() > 190 / 255


def test_the_pixels_are_those_of_the_upright_photos_middle_whatever_its_shape():
    def ramp(width, height):
        x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
        return Image.fromarray(np.stack([x, y, 255 - x], 2).astype(np.uint8))

    photos()
    turned = Image.Exif()
    turned[274] = 6
    ramp(300, 200).save("photos/val/bus/turned.jpg", exif=turned)
    ramp(300, 200).convert("L").save("photos/val/bus/grey.png")
    shapes = {"wide": (3000, 40), "tall": (40, 3000), "thread": (1, 900), "tiny": (1, 1)}
    for name, shape in shapes.items():
        ramp(*shape).save(f"photos/val/bus/{name}.png")
    cached, plain = (by_file(load("photos", size=(20, 28), cache=c)) for c in (True, False))
    for name, image in plain.items():
        assert (cached[name] - image).abs().mean() < 0.01, name
    assert cached["turned.jpg"][0, 0].max() < cached["turned.jpg"][0, -1].min()  # Red runs down.


def test_grey_photos_give_one_channel():
    for file in Path(photos()).rglob("*.png"):
        tl.read_image(file).convert("L").save(file)
    assert everything(load("photos", crop=0.5, **OPTIONS)["train"])["image"].shape == (8, 1, 28, 28)


def test_faulty_files_are_named_as_they_are_without_it():
    Path(photos(), "train/bus/cut.png").write_text("no image")
    Path("photos/train/bus/link.png").symlink_to("gone.png")
    with pytest.raises(tl.UserError, match="cut.png is not an image.*\n.*link.png is missing"):
        load("photos", **OPTIONS)
    assert len(load("photos", skip_bad=True, **OPTIONS)["train"]) == 8


def build_until_killed():
    real_replace = Path.replace

    def replace(scratch, target):
        if len(copies()) > 5:  # Five are whole, and this one is not yet named.
            os.kill(os.getpid(), signal.SIGKILL)
        return real_replace(scratch, target)

    Path.replace = replace
    load("photos", **OPTIONS)


@pytest.mark.slow
def test_a_killed_build_goes_on_from_where_it_was(decoded):
    photos()
    assert fork(build_until_killed, XDG_CACHE_HOME=Path("cache").absolute())[0] == [-signal.SIGKILL]
    resumed = load("photos", **OPTIONS)
    assert len(decoded) == 7 and len(copies()) == 12
    images = by_file(resumed)
    shutil.rmtree("cache")
    torch.testing.assert_close(by_file(load("photos", **OPTIONS)), images, rtol=0, atol=0)


def build_and_save():
    torch.save(by_file(load("photos", **OPTIONS)), f"{os.environ['RANK']}.pt")


@pytest.mark.slow
def test_several_processes_can_build_at_once():
    photos()
    statuses, output, _ = fork(build_and_save, processes=3, XDG_CACHE_HOME=Path("cache").absolute())
    assert statuses == [0, 0, 0], output
    shutil.rmtree("cache")
    alone = by_file(load("photos", **OPTIONS))
    for rank in range(3):
        torch.testing.assert_close(torch.load(f"{rank}.pt"), alone, rtol=0, atol=0)


def test_copies_that_are_damaged_or_removed_under_a_run_are_made_again():
    data = load(photos(), **OPTIONS)
    images, contents = by_file(data), [file.read_bytes() for file in copies()]
    first, second, third, fourth, fifth, *_ = copies()
    first.unlink(), second.write_bytes(b""), os.truncate(third, 100)
    fourth.write_bytes(contents[3][:-1] + bytes([contents[3][-1] ^ 1]))
    fifth.write_bytes(contents[4][4:8] + contents[4][:4] + contents[4][8:])
    torch.testing.assert_close(by_file(data), images, rtol=0, atol=0)
    assert [file.read_bytes() for file in copies()] == contents

    shutil.rmtree("cache"), photo("photos/train/bus/0.png")
    with pytest.raises(tl.RunError, match="0.png has changed, though it was valid at the start"):
        by_file(data)


def test_a_full_or_unwritable_disk_is_named(monkeypatch):
    def fill_up(file, content):
        file.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        with pytest.raises(tl.UserError, match="write to .*resized.*No space left.*XDG_CACHE_HOME"):
            load(photos(), skip_bad=True, **OPTIONS)
    assert copies() == []
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("photos/train/bus/0.png").absolute()))
    with pytest.raises(tl.UserError, match="data.cache: cannot write to .*Not a directory"):
        load("photos", **OPTIONS)


def test_the_copies_that_are_long_unused_are_removed():
    def folders():
        return sorted({file.parent.name.partition("-")[2] for file in copies()})

    for size in (8, 9):
        load(photos(), size=size, cache=True)
    for folder in Path("cache/trainlib/resized").iterdir():
        os.utime(folder, (0, 0))
    assert folders() == ["8x8", "9x9"]
    load("photos", size=9, cache=True)  # That is a use, though it writes no copy.
    load("photos", **OPTIONS)
    assert folders() == ["28x28", "9x9"]


@pytest.mark.parametrize("mode", ["eval", "predict"])
def test_the_other_modes_see_validations_pixels_and_write_no_copies(mode):
    trained = load(photos(), **OPTIONS)["val"]
    expected, before = everything(trained)["image"], copies()
    new = build_data(trained.info, mode, shutil.copytree("photos/val", "new"), cache=True)
    assert torch.equal(everything(new["val"])["image"], expected) and copies() == before


@pytest.mark.parametrize("kind", ["folders", "parquet"])
def test_a_spawned_worker_is_sent_no_pixels(kind):
    photos(), write_source(kind)
    images = load("data", **OPTIONS)["train"]
    message = pickle.dumps(images)
    assert len(message) < Path("photos/train/bus/0.png").stat().st_size
    assert torch.equal(everything(pickle.loads(message))["image"], everything(images)["image"])


@pytest.mark.slow
def test_a_run_is_the_same_from_a_cold_or_a_warm_cache_and_with_workers():
    options = f"--data.path {class_folders('photos', 6, size=(50, 40))} --data.size 16 "
    options += "--data.cache true --data.crop 0.5 --data.policy randaugment --data.mixup 1 "
    options += "--model.width 2 --train.batch_size 8 --train.epochs 2 "
    options += without_figures("recipes/images")
    main(options, "--output_dir cold")
    main(options, "--output_dir warm --train.num_workers 2")
    assert_same_run("warm", "cold")
    shutil.rmtree("cache")
    main("--mode eval --output_dir cold --eval.weights last")
    assert str(summary("cold")["metrics"]["val/loss"]) in Path("cold/eval-val.json").read_text()
