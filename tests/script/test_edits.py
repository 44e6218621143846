"""The edits of docs/step.md, made to a copy of train.py, against plain torch loops."""

import re
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import trainlib as tl
from tests import toy
from tests.support import (
    EVERYTHING,
    RELEASED_SCRIPT,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    edit_script,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)
from trainlib.seeding import derive_seed

OPTIONS = (
    "--data.noise 0 --model.dropout 0 --model.norm false --train.shuffle false --train.epochs 2 "
    "--optimizer.type SGD --optimizer.lr 0.1 --optimizer.momentum 0.9 --train.clip_grad_norm 0.7 "
    "--train.micro_batch_size 5 --checkpoint.at_start --checkpoint.every 4 --checkpoint.keep null"
)
PAGE = (ROOT / "docs/step.md").read_text()


def edited_as_documented(heading, page=PAGE):
    diff = re.search(rf"## {heading}\n.*?```diff\n(.*?)```", page, re.S)[1]
    changes = {}
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        changes[before] = "".join(line[1:] for line in lines if line[0] != "-")
    return edit_script(changes)


def load_model(folder):
    model = toy.build_model({"classes": 3}, dropout=0, norm=False)
    model.load_state_dict(weights(folder))
    return model


def plain_loop(model, backward):
    """`backward(model, x, y, step)` makes the gradients of each whole batch."""
    data = toy.build_data()["train"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, rows in enumerate(torch.arange(203).split(16) * 2):
        optimizer.zero_grad()
        backward(model, data.x[rows], data.y[rows], step)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.7)
        optimizer.step()
    return dict(model.state_dict())


def usual(model, x, y, step):
    cross_entropy(model(x), y).backward()


def distillation(model, x, y, step):
    logits, targets = model(x), load_model("runs/teacher")(x).softmax(1).detach()
    (cross_entropy(logits, y) + 0.5 * cross_entropy(logits, targets)).backward()


def penalty(model, x, y, step):
    losses = cross_entropy(model(x.requires_grad_()), y, reduction="none")
    (slopes,) = torch.autograd.grad(losses.sum(), x, create_graph=True)
    (losses + 0.5 * slopes.square().sum(1)).mean().backward()


def noise(model, x, y, step):
    usual(model, x, y, step)
    loader_seed = derive_seed(derive_seed(0, "train"), "train")
    torch.manual_seed(derive_seed(loader_seed, "update/0", 4 * step))  # 4 micro-batches a step.
    for parameter in model.parameters():
        parameter.grad += 0.1 * torch.randn_like(parameter)


def check_against_a_plain_loop(script, backward, code=""):
    options = write_recipe(f"del on_epoch_before, on_epoch_after\n{code}"), OPTIONS
    train_forked("one", *options, script=script)
    train_forked("two", *options, script=script, processes=2)
    killed, _ = train_forked("run", *options, script=script, processes=2, fault="SIGKILL train 21")
    _, output = train_forked("run", *options, script=script, processes=2)
    assert 0 not in killed and "Resuming at step 8" in output
    assert_same_run("run", "two")

    start = "one/checkpoints/step-00000000"
    expected = plain_loop(load_model(start), backward)
    torch.testing.assert_close(weights("one"), expected)
    torch.testing.assert_close(weights("run"), expected)
    return expected, plain_loop(load_model(start), usual)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "backward", "logged"),
    [
        ("Distillation from a teacher", distillation, "train/distil"),
        ("A gradient penalty", penalty, "train/penalty"),
        ("Noise on the gradients", noise, "train/grad_norm"),
    ],
)
def test_an_edit_equals_a_plain_loop_on_2_processes_and_across_a_kill(heading, backward, logged):
    train("runs/teacher", "--model.norm false --seed 7 --train.epochs 1")
    edited, unedited = check_against_a_plain_loop(edited_as_documented(heading), backward)
    assert (edited["0.weight"] - unedited["0.weight"]).abs().max() > 0.01
    assert column("run", logged) == pytest.approx(column("one", logged), rel=1e-4)
    assert column("run", logged)


@pytest.mark.slow
def test_a_step_that_goes_past_ddp_is_synced_all_the_same():
    own_loss = 'torch.nn.functional.cross_entropy(step.model(data["x"]), data["y"])'
    visit = 'sys.modules["mine"].visit("train")'
    script = edit_script({"result = model(data)": f"import sys; {visit}; result = {own_loss}"})
    check_against_a_plain_loop(script, usual)


@pytest.mark.slow
def test_a_parameter_outside_the_model_is_synced_and_a_bare_loss_comes_as_a_dict():
    script = edit_script(
        {
            "    scheduler = tl.build_scheduler(": (
                "    optimizer.add_param_group({'params': [OUTSIDE.weight]})\n"
                "        scheduler = tl.build_scheduler("
            ),
            "def train_step(": (
                "OUTSIDE = torch.nn.Linear(6, 1, bias=False)\n"
                "torch.nn.init.ones_(OUTSIDE.weight)\n"
                "def train_step("
            ),
            "            step.backward(result)": (
                "            result['loss'] = result['loss'] + OUTSIDE(data['x']).square().mean()\n"
                "            step.backward(result)"
            ),
            '"loader": loader': '"loader": loader, "outside": OUTSIDE',
        }
    )
    bare = "def compute_loss(model, b): return nn.functional.cross_entropy(model(b['x']), b['y'])"
    for processes in (1, 2):
        folder = f"on-{processes}"
        train_forked(folder, write_recipe(bare), OPTIONS, script=script, processes=processes)
    last = "checkpoints/step-00000026"
    one, two = (weights(Path(folder, last), "outside") for folder in ("on-1", "on-2"))
    torch.testing.assert_close(two, one)
    assert one["weight"].abs().max() < 0.9


def test_the_documented_step_is_that_of_the_script_which_stays_short():
    script = (ROOT / "train.py").read_text()
    assert re.search(r"```python\n(.*?)```", PAGE, re.S)[1] in script
    assert len(script.splitlines()) <= 155
    assert set(re.findall(r"\btl\.(\w+)", script)) <= set(tl.__all__)


FILES_ENTERED = """
entered = set()
def note(frame, event, argument):
    entered.add(frame.f_code.co_filename)
def on_step_after(progress):
    sys.setprofile(note if progress.step == 2 else None)
on_step_after.__module__ = "trainlib.tracing"  # A user's hooks are watched, which takes more files.
del on_step_before
"""


def test_one_step_enters_at_most_20_files():
    train(
        "run",
        write_recipe(FILES_ENTERED, "traced.py"),
        "--train.clip_grad_norm 1 --scheduler.type cosine",
    )
    entered = {Path(name) for name in sys.modules["traced"].entered}
    ours = {f for f in entered if f.is_relative_to(ROOT / "trainlib") or f == ROOT / "train.py"}
    assert {ROOT / "train.py", ROOT / "trainlib/data/loader.py"} < ours
    ours = {f for f in ours if f.stem not in ("combined", "updates")}  # Earlier tests' hooks.
    assert len(ours) <= 20, " ".join(sorted(f.name for f in ours))


@pytest.mark.slow
def test_a_copy_of_the_released_script_trains_resumes_and_evaluates_as_todays_does():
    options, released = f"{EVERYTHING} --checkpoint.every 4", {"script": RELEASED_SCRIPT}
    train_forked("run", options, fault="SIGTERM train 30", **released)
    assert summary("run")["status"] == "interrupted"
    train_forked("run", options, **released)
    assert_same_run("run", train("today", options))
    for mode in ("eval", "predict"):
        train_forked("run", "--mode", mode, **released)
    assert Path("run/eval-val.json").exists() and Path("run/predictions-val.jsonl").exists()


NO_REPORTS = {
    "reporter = tl.Reporter(run, hooks, loader, cfg.log)": "",
    "reporter.log_validation(metrics, is_best=is_best, others=others)": "",
}
HOOKS_WITH_STATE = """
NOISE = 0.01
def on_step_after(model):
    global NOISE
    NOISE *= 1.1
    model[0].weight.data.add_(NOISE)
def on_eval_before(model): model[0].weight.data.mul_(2)
def on_eval_after(model): model[0].weight.data.div_(2)
"""


@pytest.mark.parametrize("original", [ROOT / "train.py", RELEASED_SCRIPT], ids=["own", "released"])
def test_a_script_without_its_reports_resumes_to_the_same_weights(original):
    recipe, script = write_recipe(HOOKS_WITH_STATE), edit_script(NO_REPORTS, original=original)
    train_forked("run", recipe, script=script, fault="SIGTERM train 20")
    assert "Resuming at step 20" in train_forked("run", recipe, script=script)[1]
    train("whole", recipe)
    for name in ("model", "best"):
        assert_equal(weights("run", name), weights("whole", name))


def test_a_renamed_job_logs_nothing_twice_when_a_stop_cuts_it_short():
    script = edit_script({"def validate(": "def score_the_model("})
    recipe = write_recipe("def on_eval_step_after(log): log(batches=1)")
    train_forked("run", recipe, script=script, fault="SIGTERM val 3")
    assert summary("run")["step"] == 13
    train_forked("run", recipe, script=script)
    assert_same_run("run", train("whole", recipe))


def test_a_hook_of_the_scripts_own_can_give_the_metric():
    hook = 'hooks.on("eval" + ":after")(lambda metrics: metrics.update(own_loss=3.0))'
    script = edit_script({"# 4. Train.": hook})
    train_forked("run", "--eval.metric own_loss --train.epochs 1", script=script)
    assert summary("run")["best"]["value"] == 3
