import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainlib as tl
from recipes.images import build_data
from tests.recipes.images.photos import class_folders, content, everything, load, photo


def test_classes_named_like_splits_are_classes():
    data = load(class_folders("photos"))
    assert data["train"].info["classes"] == ["bus", "test_tube", "train"]
    assert (data["train"].labels.tolist(), data["val"].labels.tolist()) == (
        [0] * 3 + [1] * 3 + [2] * 3,
        [0, 1, 2],
    )


@pytest.mark.parametrize(
    ("train", "val"), [("Train", "Val"), ("training", "valid"), ("TRAIN_set", "Validation")]
)
def test_split_folders_in_any_usual_spelling(train, val):
    class_folders("clean/train"), class_folders("clean/val", 2)
    class_folders(f"odd/archive/{train}"), class_folders(f"odd/archive/{val}", 2)
    assert content(load("odd")) == content(load("clean"))
    assert [len(rows) for rows in content(load("odd")).values()] == [12, 6]


def test_clutter_nesting_and_odd_names_change_nothing():
    for root in ("clean", "odd"):
        class_folders(f"{root}/train"), class_folders(f"{root}/val", 1)
    for junk in (
        ".DS_Store",
        "train/bus/._test_0.png",
        "train/bus/Thumbs.db",
        "val/desktop.ini",
        "val/bus/notes.txt",
    ):
        Path("odd", junk).write_text("junk")
    photo("odd/train/.ipynb_checkpoints/1.png"), photo("odd/__MACOSX/train/bus/1.png")
    os.renames("odd/train/train/test_1.png", "odd/train/train/steam/été à la gare.JPG")
    os.renames("odd/train/bus/test_1.png", b"odd/train/bus/caf\xe9.png")
    shutil.move("odd/train/test_tube", "elsewhere")
    Path("odd/train/test_tube").symlink_to(Path("elsewhere").resolve())
    assert content(load("odd")) == content(load("clean"))


def test_a_class_named_train_may_have_subfolders():
    for path in ("train/steam/1.png", "train/tram/2.png", "car/van/3.png", "car/4.png"):
        photo(f"photos/{path}")
    assert load("photos")["train"].info["classes"] == ["car", "train"]


def test_a_class_keeps_its_id_in_validation_however_its_accent_is_stored():
    class_folders("photos/train", classes=["a", "b", "ç"])
    class_folders("photos/val", 1, classes=["a", unicodedata.normalize("NFD", "ç")])
    assert load("photos")["val"].labels.tolist() == [0, 2]


def test_numbered_classes_are_in_numeric_order():
    assert load(class_folders("photos", classes=["10", "2", "1"]))["val"].info["classes"] == [
        "1",
        "2",
        "10",
    ]


def test_the_held_out_split_is_stratified_and_stable():
    class_folders("photos", 40, ["a"]), class_folders("photos", 10, ["b"])
    first = everything(load("photos", holdout=0.2)["val"])
    assert first["label"].bincount().tolist() == [8, 2]
    shutil.move("photos", "moved")
    photo("moved/a/new.png")
    data = load("moved", holdout=0.2)
    assert len(set(first["file"]) - set(everything(data["val"])["file"])) <= 1
    assert not set(everything(data["val"])["file"]) & set(everything(data["train"])["file"])


def test_all_faults_are_named_at_once_and_skip_bad_counts_them(caplog):
    class_folders("photos/train"), class_folders("photos/val", 1)
    clean = content(load("photos"))
    Path("photos/train/bus/phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    photo("photos/train/bus/cut.png", size=(64, 64)), os.truncate("photos/train/bus/cut.png", 200)
    photo("photos/train/stray.png"), photo("photos/val/boat/1.png"), photo("photos/loose.png")
    with pytest.raises(tl.UserError) as caught:
        load("photos")
    for fault in (
        "5 of 20 files",
        "phone.heic is not an image in a supported",
        "cut.png cannot be read",
        "stray.png has no label",
        "class 'boat'",
        "loose.png is in no split",
        "skip_bad",
    ):
        assert fault in str(caught.value)
    assert content(load("photos", skip_bad=True)) == clean and "Skipping 5 of 20" in caplog.text


def test_other_mistakes_are_named():
    photo("flat/1.png"), class_folders("two/val"), class_folders("two/valid"), Path("empty").mkdir()
    mistakes = {
        "flat": "2 classes or more",
        "two": "both val and valid",
        "empty": "no images",
        "flatt": "Did you mean 'flat'",
    }
    for path, message in mistakes.items():
        with pytest.raises(tl.UserError, match=message):
            load(path)
    Path(class_folders("photos"), "nothing").mkdir()
    assert len(load("photos")["val"].info["classes"]) == 3


@pytest.mark.parametrize(
    ("train", "others"),
    [
        ("train", ["test1"]),
        ("train", ["test", "samples"]),
        ("train2017", []),
        ("seg_train/seg_train", ["seg_test"]),
    ],
)
def test_split_folders_are_never_taken_for_classes(train, others):
    class_folders(f"photos/{train}", classes="ab")
    for name in others:
        photo(f"photos/{name}/1.png")
    assert load("photos")["train"].info["classes"] == ["a", "b"]


def test_where_train_could_be_a_split_or_a_class_the_user_is_asked():
    for name in ("bus", "train"):
        class_folders(f"photos/{name}", classes=["day", "night"])
    with pytest.raises(tl.UserError, match="a split or a class"):
        load("photos")
    assert load("photos", split_folders=False)["train"].info["classes"] == ["bus", "train"]
    assert load("photos", split_folders=True)["train"].info["classes"] == ["day", "night"]
    (
        class_folders("project/data/train"),
        class_folders("project/data/val"),
        photo("project/docs/1.png"),
    )
    with pytest.raises(tl.UserError, match="project/data holds split folders"):
        load("project")


def test_folders_that_spell_one_class_in_two_ways_stop_unless_they_are_letters():
    with pytest.raises(tl.UserError, match="'cat', which looks like another spelling of 'Cat'"):
        load(class_folders("pets", classes=["Cat", "cat", "dog"]))
    classes = ["A", "a", "None"]
    assert load(class_folders("letters", classes=classes))["val"].info["classes"] == classes


def test_images_that_lose_their_content_in_8_bits_stop_and_dark_ones_do_not():
    for number in range(4):
        values = np.random.default_rng(number).integers(0, 4096, (8, 8), np.uint16)
        white = np.dstack([np.full((8, 8), 255), values // 16]).astype(np.uint8)
        for kind, pixels in (("deep", values), ("white", white)):
            Path(f"{kind}/{number % 2}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{kind}/{number % 2}/{number}.png")
        photo(f"dark/{number % 2}/{number}.png", (0, 0, 0))
    for kind, cause in (("deep", "12-bit"), ("white", "transparent")):
        with pytest.raises(tl.UserError, match=cause):
            load(kind)
    assert len(load("dark")["train"]) == 2


def test_predict_takes_every_photo_whatever_the_folders_and_tables_say():
    info = load(class_folders("photos"))["train"].info
    class_folders("new/train", 7, ["2024"])
    Path("new/prices.csv").write_text("item,price,shop\nbus,3,x\n")
    assert len(build_data(info, "predict", "new", class_names=["a"], label_column="x")["val"]) == 7
