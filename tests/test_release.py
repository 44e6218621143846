"""Programs that were written against the release, commit 7f15a2b, and its weights.

fixtures/release-1 holds that commit's train.py, examples and public names. Never edit them.
"""

import ast
import importlib
import inspect
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    assert_same_run,
    fork,
    run_commands,
    run_script,
    summary,
    train_forked,
    weights,
    words,
    write_recipe,
)
from tests.test_public import signatures

COMMIT = "7f15a2bbd833f28fd6da36f6f3728fca255f70fc"
RELEASE = ROOT / "tests/fixtures/release-1"
# The toy recipe has dropout, BatchNorm and noisy samples, and 203 samples leave a short last batch.
EVERYTHING = (
    "--train.micro_batch_size 5 --train.clip_grad_norm 0.5 --train.ema_decay 0.9 "
    "--scheduler.type cosine --scheduler.warmup 4 --optimizer.lr 0.02"
)
DRAWING_HOOKS = """
def on_step_before(model):
    model[0].weight.data.add_(0.01 * torch.randn(()))
def on_backward_after(model):
    model[0].weight.grad.add_(0.01 * torch.randn(()))
def on_step_after(model):
    model[0].weight.data.add_(0.01 * random.random())
"""
OWN_STEP = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = compute_loss(model, batch)["loss"]
    loss.backward()
    optimizer.step()
    return loss
"""


@pytest.fixture(scope="module")
def released_tree(tmp_path_factory):
    """The release itself, to run on this machine: weights differ between machines."""
    command = ["git", "archive", COMMIT, "trainlib", "train.py"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "code", "options"),
    [
        (1, DRAWING_HOOKS, EVERYTHING),
        (2, DRAWING_HOOKS, EVERYTHING),
        (3, "", EVERYTHING),
        (2, OWN_STEP, "--train.clip_grad_norm 0.5"),
    ],
    ids=["1 process", "2 processes", "3 processes", "own step"],
)
def test_a_run_has_the_weights_and_figures_of_the_release(released_tree, processes, code, options):
    options = words(write_recipe(code), options)
    # A script's own folder comes first on the path, so this one imports the released library.
    command = [sys.executable, released_tree / "train.py", *BASE, "--output_dir", "then", *options]
    run_commands(command, processes=processes)
    train_forked("now", *options, processes=processes)
    assert_same_run("now", "then")
    last = "checkpoints/step-00000039"
    for name in ("model", "optimizer"):
        assert_equal(weights(Path("now", last), name), weights(Path("then", last), name))

    train_forked("rest", *options, "--resume then/checkpoints/step-00000013", processes=processes)
    assert_same_run("rest", "then")


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_released_script_trains_resumes_and_evaluates_as_todays_does(processes):
    options = f"{EVERYTHING} --checkpoint.every 4 --eval.patience 9"
    released = {"script": RELEASE / "train.py", "processes": processes}
    train_forked("today", options, processes=processes)
    train_forked("run", options, fault="SIGTERM train 30", **released)
    assert summary("run")["status"] == "interrupted"
    train_forked("run", options, **released)
    assert_same_run("run", "today")
    for mode in ("eval", "predict"):
        train_forked("run", "--mode", mode, **released)
    assert Path("run/eval-val.json").exists() and Path("run/predictions-val.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "last_line"), [("minimal.py", "epoch 10"), ("gan.py", "epoch 4")])
def test_a_released_example_runs(name, last_line):
    statuses, output, _ = fork(run_script, RELEASE / "examples" / name, "run")
    assert statuses == [0] and output.splitlines()[-1].startswith(last_line), output


def test_each_public_name_imports_from_the_module_that_it_was_released_in():
    imports = ast.parse((RELEASE / "names.pyi").read_text()).body[1:]
    assert len(imports) == 40
    for line in imports:
        module, name = importlib.import_module(f"trainlib.{line.module}"), line.names[0].name
        assert getattr(module, name) is getattr(tl, name)


def parse_signature(line):
    name, bracket, rest = line.partition("(")
    if not bracket:
        return name, {}
    function = eval(f"lambda {rest[:-1]}: None", {"train_step": "train_step"})
    return name, dict(inspect.signature(function).parameters)


def test_a_released_signature_has_only_gained_optional_keywords():
    today = dict(map(parse_signature, signatures()))
    for name, before in map(parse_signature, (RELEASE / "public.txt").read_text().splitlines()):
        assert [p for p in today[name].values() if p.name in before] == list(before.values())
        for added in (p for p in today[name].values() if p.name not in before):
            assert added.kind is added.KEYWORD_ONLY and added.default is not added.empty, name
