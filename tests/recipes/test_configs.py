"""Each shipped config runs offline, and each recipe gives the same on 2 processes and on resume."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from tests.recipes.files import without_figures
from tests.recipes.images.photos import class_folders, photo
from tests.support import (
    ROOT,
    assert_equal,
    column,
    fork,
    main,
    run_script,
    summary,
    weights,
    words,
)

pytestmark = pytest.mark.slow

SMALLER = {
    "images": "--model.pretrained false --data.class_names null --data.size 32 --data.path photos",
    "depth": "--data.size [32,32] --model.width 4",
    "navigation": "--data.duration 1 --model.units 16",
    "grid_cells.py": "--model.units 16 --data.val_walks 64",
    "anticipation": "--data.videos 5 --model.width 16 --model.layers 1",
    "blank.py": "",
    "frame_order": "--data.clips 100",
    "language": "--model.name null --model.width 16 --data.length 40",
}
STAND_INS = {
    "depth_kitti": "--model.encoder test_resnet --model.pose_encoder test_resnet --model.features 2"
    " --model.pretrained false --data.size [64,64] --train.num_workers 0 --eval.at_start false"
    " --train.batch_size 2",
    "finetune": "--model.name test_resnet --train.num_workers 0",
    "chat": "--model.gradient_checkpointing true",
    "imagenet": "--model.name test_resnet --train.num_workers 0",
}


CALIBRATION = {"fx": 30, "fy": 30, "cx": 16, "cy": 16, "width": 32, "height": 32}
COMPARED = ["depth_mono", "navigation", "grid_cells", "frame_order", "chat"]
OTHERS = sorted({file.stem for file in (ROOT / "configs").glob("*.yaml")} - set(COMPARED))


def command(config):
    """A short run of this config. That of the image recipe needs photos/."""
    options = SMALLER[_recipe(config).name], STAND_INS.get(config.stem, "")
    short = "--train.max_steps 3 --train.threads 1 --eval.max_samples 6 --eval.batch_size 2"
    return words("--config", config, *options, short)


def _recipe(config):
    return Path(yaml.safe_load(config.read_text())["recipe"])


def prepare(name, *, figures=False):
    """Write the config's data, and return its command. The depth recipe's own is slow to render."""
    config, options = ROOT / "configs" / f"{name}.yaml", []
    if _recipe(config).name == "images":
        class_folders("photos")
    if _recipe(config).name == "depth":
        for number in range(30):
            photo(f"video/left/{number}.png", size=(32, 32))
            photo(f"video/right/{number}.png", (20, 20, 80), size=(32, 32))
            Path("video/depth").mkdir(exist_ok=True)
            Image.new("L", (32, 32), 100 + number).save(f"video/depth/{number}.png")
        Path("video/calib.json").write_text(json.dumps(CALIBRATION))
        options.append("--data.path video --data.block 6 --data.gap 1")
    if not figures and name != "blank":
        options.append(without_figures(_recipe(config)))
    return command(config) + words(*options)


@pytest.mark.parametrize("name", OTHERS)
def test_each_config_runs(name):
    main(*map(Path, prepare(name)))
    assert summary(f"runs/{name}")["status"] == "finished"


@pytest.mark.parametrize("name", COMPARED)
def test_a_recipe_resumes_exactly_and_agrees_with_two_processes(name):
    options = prepare(name) + words(
        "--train.batch_size 4 --train.micro_batch_size 2 --log.every 1 --checkpoint.every 1",
        "--checkpoint.keep 3 --eval.every null --eval.at_start false",
        "--analyze.every null --analyze.at_start false",
    )
    main(*map(Path, options), "--output_dir one")
    main(*map(Path, options), "--output_dir rest --resume one/checkpoints/step-00000001")
    assert_equal(weights("rest"), weights("one"))
    statuses, output, _ = fork(
        run_script, ROOT / "train.py", *options, "--output_dir", "two", processes=2
    )
    assert statuses == [0, 0], output
    for figure in ("train/loss", "train/grad_norm"):
        torch.testing.assert_close(column("two", figure), column("one", figure), rtol=0.02, atol=0)
