"""Each shipped config runs offline, and each recipe gives the same on 2 processes and on resume."""

from pathlib import Path

import pytest
import torch
import yaml

from tests.recipes.images.photos import class_folders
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
    "language": "--model.name null --data.length 40 --eval.batch_size 64",
}
STAND_INS = {
    "depth_kitti": "--model.encoder test_resnet --model.pose_encoder test_resnet --model.features 2"
    " --model.pretrained false --data.size [64,64] --train.num_workers 0 --eval.at_start false",
    "imagenet": "--model.name test_resnet --train.num_workers 0",
}


def command(config):
    recipe = Path(yaml.safe_load(config.read_text())["recipe"]).name
    options = SMALLER[recipe], STAND_INS.get(config.stem, "")
    return words("--config", config, *options, "--train.max_steps 3 --train.threads 1")


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda f: f.stem)
def test_each_config_runs(config):
    class_folders("photos")
    main(*map(Path, command(config)))
    assert summary(f"runs/{config.stem}")["status"] == "finished"
    assert config.stem == "blank" or any(
        Path(f"runs/{config.stem}/analysis/step-00000003").iterdir()
    )


@pytest.mark.parametrize(
    "name", ["depth_mono", "navigation", "grid_cells", "frame_order", "language", "chat"]
)
def test_a_recipe_resumes_exactly_and_agrees_with_two_processes(name):
    options = command(ROOT / "configs" / f"{name}.yaml") + words(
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
