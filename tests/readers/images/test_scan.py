"""A split's `content_hash`, and what a launch keeps for the next one."""

import gzip
import hashlib
import os
import shutil
import struct
from pathlib import Path

import datasets
import pytest
import torch

import trainlib as tl
from tests.readers.images.test_packed import as_dataset
from tests.recipes.files import hashes, moved_copy, run_folder, watch_opens
from tests.recipes.images.photos import class_folders, everything, load, photo
from trainlib.readers.images import scan


@pytest.fixture(autouse=True)
def opened(monkeypatch):
    return watch_opens(monkeypatch)


def entries():
    return sorted(Path("cache/trainlib/images").iterdir())


def assert_same(data, expected):
    assert hashes(data) == hashes(expected)
    for split, images in data.items():
        assert images.info == expected[split].info
        batch, wanted = everything(images), everything(expected[split])
        assert batch["file"] == wanted["file"] and torch.equal(batch["label"], wanted["label"])
        assert torch.equal(batch["image"], wanted["image"])


def photos():
    class_folders("photos/train"), class_folders("photos/val", 2)
    return "photos"


def write_source(kind):
    """Store the photos as they are now in `data`, in that form."""
    shutil.rmtree("data", ignore_errors=True)
    splits = datasets.DatasetDict({name: as_dataset(f"photos/{name}") for name in ("train", "val")})
    if kind == "saved":
        return splits.save_to_disk("data")
    if kind in ("folders", "csv", "parquet of paths"):
        shutil.copytree("photos", "data")
    for name, rows in splits.items():
        files = sorted(Path("photos", name).glob("*/*.png"))
        table = {
            "file": [str(file.relative_to("photos")) for file in files],
            "label": [file.parent.name for file in files],
        }
        if kind == "csv":
            datasets.Dataset.from_dict(table).to_csv(f"data/{name}.csv")
        elif kind == "parquet of paths":
            datasets.Dataset.from_dict(table).to_parquet(f"data/{name}.parquet")
        elif kind == "parquet":
            rows.to_parquet(f"data/{name}.parquet")
        elif kind == "idx":
            pixels = b"".join(tl.read_image(file).convert("L").tobytes() for file in files)
            Path("data").mkdir(exist_ok=True)
            Path(f"data/{name}-images-idx3-ubyte.gz").write_bytes(
                gzip.compress(struct.pack(">4I", 2051, len(files), 8, 8) + pixels)
            )
            Path(f"data/{name}-labels-idx1-ubyte").write_bytes(
                struct.pack(">2I", 2049, len(files)) + bytes(list(rows["class"]))
            )


@pytest.mark.parametrize("kind", ["folders", "csv", "parquet", "parquet of paths", "saved", "idx"])
def test_the_hash_follows_the_content_and_not_its_place(kind, monkeypatch):
    photos(), write_source(kind)
    first = load("data")
    Path("data/README.md").write_text("notes"), Path("data/Thumbs.db").write_text("junk")
    run_folder("data/runs/first")
    with monkeypatch.context() as patch:
        patch.setattr(scan, "_decode", lambda *_, **__: pytest.fail("It is decoded again."))
        assert_same(load(moved_copy("data")), first)

    photo("photos/train/bus/test_1.png", (1, 2, 3)), write_source(kind)
    second = hashes(load("data"))
    assert second["train"] != first["train"].content_hash
    assert second["val"] == first["val"].content_hash
    photo("photos/val/bus/new.png"), write_source(kind)
    third = hashes(load("data"))
    assert third["train"] == second["train"] and third["val"] != second["val"]


def test_labels_and_the_classes_order_count_and_skipped_files_do_not():
    before = hashes(load(photos()))
    Path("photos/train/bus/agenda.docx").write_text("no image")
    assert hashes(load("photos", skip_bad=True)) == before
    Path("photos/val/bus/test_1.png").rename("photos/val/test_tube/a.png")  # The order stays.
    assert load("photos", skip_bad=True)["val"].content_hash != before["val"]
    class_folders("numbered", classes="01")
    one, other = (load("numbered", class_names=list(names)) for names in ("ab", "ba"))
    assert hashes(one) != hashes(other)


def test_a_held_out_part_has_a_hash_of_its_own():
    before = load(class_folders("photos", 10))
    photo(Path("photos", everything(before["val"])["file"][0]), (1, 2, 3))
    after = hashes(load("photos"))
    assert after["train"] == before["train"].content_hash
    assert after["val"] != before["val"].content_hash


def test_hub_data_is_known_by_its_images(monkeypatch):
    def hub_hashes():
        splits = datasets.DatasetDict({n: as_dataset(f"photos/{n}") for n in ("train", "val")})
        monkeypatch.setattr(datasets, "load_dataset", lambda name: splits)
        return hashes(load("org/name"))

    photos()
    before = hub_hashes()
    assert hub_hashes() == before
    photo("photos/val/bus/test_1.png", (1, 2, 3))
    assert hub_hashes()["val"] != before["val"]


@pytest.mark.parametrize("size", [8, 6, 80])
def test_a_second_launch_opens_no_image_and_gives_the_same(size, opened):
    photos()
    tl.read_image("photos/train/bus/test_0.png").convert("L").save("photos/train/bus/grey.png")
    opened.clear()
    first = load("photos", size=size)
    assert opened.of(".png").total() >= 19
    opened.clear()
    second = load("photos", size=size)
    assert not opened.of(".png")
    assert_same(second, first)
    assert load("photos", size=5)["train"].info["size"] == [5, 5]


def test_a_first_launch_opens_each_image_to_hash_it_and_to_decode_it(opened):
    photos(), opened.clear()
    load("photos/train", size=8)
    assert opened.of(".png")["test_1.png"] == 2 * len(list(Path("photos/train").rglob("*_1.png")))


def test_an_images_checksum_is_that_of_its_bytes():
    train = load(photos())["train"]
    files = Path("photos/train").rglob("*.png")
    expected = {hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files}
    assert set(train.info["_trained_images"].split()) == expected


def test_faults_come_again_and_only_faulty_files_are_opened(opened):
    for number in range(4):
        photo(f"photos/{'ab'[number % 2]}/{number}.png")
    Path("photos/a/cut.png").write_text("no image")
    Path("photos/a/link.png").symlink_to("gone.png")
    for _ in range(2):
        opened.clear()
        with pytest.raises(tl.UserError, match="cut.png is not an image.*\n.*link.png is missing"):
            load("photos", size=8)
    assert opened.of(".png") in ({"cut.png": 1, name: 1} for name in ("link.png", "gone.png"))


def test_a_fault_of_the_machine_is_not_remembered(monkeypatch):
    def fail(source, at_least):
        raise tl.UserError from tl.UserError("cannot be read (Input/output error)")

    with monkeypatch.context() as patch, pytest.raises(tl.UserError, match="Input/output"):
        patch.setattr(scan, "read_image", fail)
        load(photos(), size=8)
    assert len(load("photos", size=8)["train"]) == 12


def test_a_colour_image_that_failed_once_joins_the_grey_ones_that_were_kept(monkeypatch):
    for file in Path(photos()).rglob("test_[1-9].png"):
        tl.read_image(file).convert("L").save(file)

    def fail_on_colour(source, **options):
        if source.endswith("test_0.png"):
            raise tl.UserError from tl.UserError("cannot be read (Input/output error)")
        return tl.read_image(source, **options)

    with monkeypatch.context() as patch:
        patch.setattr(scan, "read_image", fail_on_colour)
        assert load("photos", size=8, skip_bad=True)["train"].info["channels"] == 1
    retried = load("photos", size=8)
    shutil.rmtree("cache")
    assert_same(retried, load("photos", size=8))


def test_without_a_size_a_second_launch_opens_one_large_photo(opened):
    load(class_folders("photos", size=(70, 70))), opened.clear()
    assert load("photos")["train"].info["size"] == [64, 64] and opened.of(".png").total() == 1


def test_a_damaged_or_unwritable_cache_costs_only_time(monkeypatch):
    first = load(photos())
    for place in (0, 0.1, 0.5, 0.99):
        for file in entries():
            content = bytearray(file.read_bytes())
            content[int(place * len(content))] ^= 255
            file.write_bytes(content)
        assert_same(load("photos"), first)
    for file in entries():
        os.truncate(file, 100)
    assert_same(load("photos"), first)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("photos/val/bus/test_0.png").absolute()))
    assert_same(load("photos"), first)


def test_the_entries_that_were_used_longest_ago_make_room(monkeypatch):
    values = torch.zeros(500).numpy()
    files = [Path("cache", f"{name}.npz") for name in "abc"]
    for age, file in enumerate(files[:2]):
        scan._save(file, values, values)
        os.utime(file, (age, age))
    monkeypatch.setattr(scan, "CACHE_BYTES", 10_000)
    scan._load(files[0]), scan._save(files[2], values, values)
    assert [file.stem for file in files if scan._load(file)] == ["a", "c"]
