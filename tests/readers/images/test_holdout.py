"""No score is made on images that were trained on, and the test split chooses nothing."""

import hashlib
import shutil
from pathlib import Path

import pytest
from PIL import Image

import trainlib as tl
from recipes.images import build_data
from tests.recipes.files import without_figures
from tests.recipes.images.photos import class_folders, content, everything, files, load, photo
from tests.support import main, summary
from trainlib.readers.images import holdout


def scored(info, path, split="val", **options):
    return files(build_data(info, "eval", path, **options)[split])


def without_checksums(info):
    """As earlier releases stored it."""
    return {key: value for key, value in info.items() if key != "_trained_images"}


def test_each_class_holds_out_its_share_by_the_hashes_of_the_names():
    class_folders("photos", 40, ["a"]), class_folders("photos", 10, ["b"])
    expected = []
    for label, size in (("a", 40), ("b", 10)):
        names = [f"{label}/test_{number}.png" for number in range(size)]
        expected += sorted(names, key=lambda n: hashlib.sha256(n.encode()).digest())[: size // 5]
    assert files(load("photos", holdout=0.2)["val"]) == sorted(expected)


def test_a_test_split_stays_unseen():
    class_folders("photos/train"), class_folders("photos/test", 2)
    data = load("photos")
    assert {name: len(images) for name, images in data.items()} == {"train": 9, "val": 3, "test": 6}
    assert all(file.startswith("train/") for file in files(data["val"]))
    assert scored(data["train"].info, "photos") == files(data["val"])
    whole = load("photos", holdout=0)
    assert {name: len(images) for name, images in whole.items()} == {"train": 12, "test": 6}


@pytest.mark.parametrize("options", [{}, {"size": 80}, {"cache": True}])
def test_identical_images_stay_on_one_side_in_any_format_and_class(options):
    for file in sorted(Path(class_folders("photos", 10, "ab")).glob("*/*")):
        Image.open(file).save(file.with_suffix(".bmp"))
        shutil.copy(file, f"photos/a/copy of {file.parent.name} {file.name}")
    pictures = {
        split: {tuple(pixels) for _, pixels in rows}
        for split, rows in content(load("photos", holdout=0.3, **options)).items()
    }
    assert not pictures["train"] & pictures["val"] and 6 <= len(pictures["val"]) <= 9


def test_a_class_of_identical_images_is_trained_on_and_only_such_classes_stop():
    for name in ("x", "y", "z"):
        photo(f"photos/a/{name}.png"), photo(f"photos/b/{name}.png", (90, 9, 9))
    with pytest.raises(tl.UserError, match="identical"):
        load("photos")
    assert load(class_folders("photos", classes="c"))["val"].labels.tolist() == [2]


def test_copies_of_training_images_are_left_out_of_a_validation_folder():
    class_folders("photos/train"), class_folders("photos/val", 1)
    clean = files(load("photos")["val"])
    shutil.copy("photos/train/bus/test_3.png", "photos/val/bus/copy.png")
    assert files(load("photos")["val"]) == clean
    shutil.rmtree("photos/val"), shutil.copytree("photos/train", "photos/val")
    with pytest.raises(tl.UserError, match="'val' holds only copies"):
        everything(load("photos")["val"])


@pytest.mark.parametrize("remembered", [2000, 20])
def test_eval_scores_trained_images_only_if_that_split_is_asked_for(remembered, monkeypatch):
    monkeypatch.setattr(holdout, "_MOST_REMEMBERED", remembered)
    data = load(class_folders("photos", 10))
    info, held_out = data["train"].info, files(data["val"])
    assert scored(info, "photos") == held_out
    Path("part/bus").mkdir(parents=True)
    for number, file in enumerate(files(data["train"])[:6]):
        shutil.copy(f"photos/{file}", f"part/bus/renamed_{number}.png")
    for path, options in (("part", {}), ("photos", {"holdout": 0.5})):
        with pytest.raises(tl.UserError, match="trained on.*--eval.split train"):
            scored(info, path, **options)
    assert len(scored(info, "part", "train")) == 6
    assert len(scored(info, class_folders("other", 10, size=(9, 9)))) == 30
    Path("photos", files(data["train"])[0]).unlink()
    assert scored(info, "photos") == held_out


def test_eval_holds_nothing_out_of_a_folder_that_was_all_trained_on():
    class_folders("photos/train"), class_folders("photos/val", 1)
    with pytest.raises(tl.UserError, match="trained on"):
        scored(load("photos")["train"].info, "photos/train")


def test_older_weights_are_scored_on_what_their_run_validated_on():
    data = load(class_folders("photos/train", 10))
    info = without_checksums(data["train"].info)
    assert scored(info, "photos/train") == files(data["val"])
    class_folders("photos/test", 2)
    assert scored(info, "photos") == scored(info, "photos", "test")
    Path("photos/train/bus/test_0.png").unlink()
    with pytest.raises(tl.UserError, match="trained on"):
        scored(info, "photos/train")


def test_the_checksums_are_no_setting_so_that_a_run_without_them_resumes():
    options = f"--data.path {class_folders('photos')} --train.max_steps 1 --output_dir run"
    main(without_figures("recipes/images"), options)
    assert "_trained_images" in tl.read_info("run")
    assert "info._trained_images" not in summary("run")["settings"]
