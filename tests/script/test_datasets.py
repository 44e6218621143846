"""Datasets that hooks change, that draw for themselves, or that give batches of other types."""

import multiprocessing
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import trainlib as tl
from tests.plain import SGD, assert_trains_like, load, plain_loop, sgd, write
from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    assert_same_run,
    fork,
    run_script,
    train,
    train_forked,
    weights,
    words,
    write_recipe,
)

pytestmark = pytest.mark.slow

VARIANTS = Path(__file__).with_name("variants")
SHIFTED = (VARIANTS / "shifted.py").read_text()
SWITCH = """
def on_epoch_before(progress):
    if progress.epoch == 1:
        {}
"""


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_hook_sets_between_epochs_reaches_the_workers_and_a_resumed_run(workers):
    code = SHIFTED + SWITCH.format('TRAIN.shift, TRAIN.scale["x"] = 1.0, 0.5')
    expected = plain_loop(code)
    assert (expected[0].weight - plain_loop(SHIFTED)[0].weight).abs().max() > 0.01
    output = assert_trains_like(expected, code, f"{SGD} --train.num_workers {workers}")
    assert "warning" not in output


def test_a_new_length_is_refused():
    with pytest.raises(tl.UserError, match="had 56 samples and now has 16"):
        train("other", write(SHIFTED + SWITCH.format('TRAIN.rows = ROWS["val"]')))


PRIVATE = """
import numpy as np
TRAIN.rng = np.random.default_rng(0)
Shifted.noise = lambda self: self.rng.normal()
"""


def test_a_private_generator_trains_alike_with_workers_on_two_processes_and_across_a_resume():
    options = write(SHIFTED + PRIVATE), SGD, "--train.micro_batch_size 8"
    train("one", *options)
    train("resumed", *options, "--resume one/checkpoints/step-00000006 --train.num_workers 2")
    assert_equal(weights("resumed"), weights("one"))
    train_forked("two", *options, processes=2)
    torch.testing.assert_close(weights("two"), weights("one"))


# The third micro-batch of 4 loses all of its samples, and the first batch loses none.
DROPPING = """
ROWS = build_data()
def build_data():
    lost = {17, 18, 24, 25, 26, 27, 50}
    return {"train": [None if i in lost else row for i, row in enumerate(ROWS["train"])]}

def build_collate(split):
    return lambda rows: torch.utils.data.default_collate([r for r in rows if r is not None])
"""


def test_samples_that_the_collate_function_leaves_out_do_not_count():
    recipe = load(DROPPING)
    rows, model = recipe.build_data()["train"], recipe.build_model()
    optimizer = sgd(model)
    for batch in DataLoader(rows, 16, collate_fn=recipe.build_collate("train")):
        optimizer.zero_grad()
        recipe.compute_loss(model, batch).backward()
        optimizer.step()
    options = f"{SGD} --train.epochs 1 --train.micro_batch_size 4"
    train("one", write(DROPPING), options)
    torch.testing.assert_close(weights("one"), dict(model.state_dict()))
    statuses, output = train_forked("stop", write(DROPPING), options, processes=2, succeeds=False)
    assert 2 in statuses and "count_items" in output
    counted = write(DROPPING + "def count_items(batch): return len(batch[0])")
    train_forked("two", counted, options, processes=2)
    torch.testing.assert_close(weights("two"), dict(model.state_dict()))


def test_a_dataclass_batch_trains():
    code = """
import dataclasses
@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    y: torch.Tensor

def build_collate(split):
    return lambda rows: Batch(*map(torch.stack, zip(*rows)))

def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch.x), batch.y)
"""
    assert_trains_like(plain_loop(""), code)


def test_the_runs_own_progress_in_a_collate_function_is_not_taken_for_a_change(capsys):
    code = """
def build_collate(split, progress):
    return lambda rows: torch.utils.data.default_collate(rows[: 16 + progress.epoch])
"""
    train("run", write(code))
    assert "warning" not in capsys.readouterr().out


def with_spawned_workers(*arguments):
    multiprocessing.set_start_method("spawn", force=True)
    run_script(ROOT / "train.py", *BASE, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test.py", "net.v2.py"])
def test_spawned_workers_import_a_recipe_whose_name_is_taken_or_no_modules(name):
    code = """
RNG = np.random.default_rng()
def build_collate(split): return jitter
def jitter(rows):
    return torch.utils.data.default_collate([r | {"x": r["x"] + RNG.normal()} for r in rows])
"""
    options = words(write_recipe(code, name), "--train.max_steps 3 --data.val_size 4")
    spawned = [*options, "--train.num_workers", "1", "--output_dir", "run"]
    statuses, output, _ = fork(with_spawned_workers, *spawned)
    assert statuses == [0], output
    assert_same_run("run", train("plain", *options))
