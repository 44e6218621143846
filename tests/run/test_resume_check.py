"""A resume of train.py repeats the update that followed its checkpoint, and compares."""

import re
import shlex
import signal
from pathlib import Path

import pytest

from tests.support import (
    FSDP,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    fork,
    main,
    run_script,
    snapshot,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

pytestmark = pytest.mark.slow

COUNTING = f"--recipe {ROOT}/tests/run/variants/counting_loss.py --checkpoint.every 4"
EXACT = "The resume is checked: it has repeated the update after step {} exactly."


@pytest.mark.parametrize(("fault", "step"), [("SIGTERM train 5", 5), ("SIGKILL train 7", 4)])
def test_lost_state_stops_each_launch_until_the_printed_command_continues(fault, step):
    train_forked("run", COUNTING, fault=fault, UNDECLARED=1)
    saved = snapshot("run/checkpoints")
    for _ in range(2):
        statuses, output = train_forked("run", COUNTING, succeeds=False, UNDECLARED=1)
        assert statuses == [2] and f"update after step {step} differs" in output
        assert "Some state is not saved" in output and "build_state" in output
        assert snapshot("run/checkpoints") == saved
    _, *command = shlex.split(re.search(r"anyway, run:\n(.*)", output)[1])
    statuses, output, _ = fork(run_script, *command, UNDECLARED=1)
    assert statuses == [0] and "The resume is not exact" in output


@pytest.mark.parametrize("processes", [1, 2])
def test_with_build_state_each_process_gets_its_own_state_back(processes):
    train_forked("whole", COUNTING, processes=processes)
    train_forked("run", COUNTING, fault="SIGKILL train 7", processes=processes)
    assert EXACT.format(4) in train_forked("run", COUNTING, processes=processes)[1]
    assert_same_run("run", "whole")


STATEFUL = """
loss_per_micro_batch = False
plain_loss = compute_loss
def build_state(model):
    return {"calls": 0, "steps": [], "first": model[0].weight.clone()}
def compute_loss(model, batch, state):
    state["calls"] += 1
    return plain_loss(model, batch)
def on_step_after(state, progress, log):
    state["steps"].append(progress.step)
    log(calls=state["calls"])
def compute_metrics(means, outputs, state):
    return {"steps": len(state["steps"]), "first": state["first"].sum()}
"""


def test_functions_and_hooks_get_the_state_and_our_own_checks_leave_it_alone():
    options = write_recipe(STATEFUL), "--train.micro_batch_size 8 --train.epochs 1"
    train("base", "--train.epochs 1")
    train("run", *options, "--init_from base")
    assert column("run", "calls")[1] == 2
    first = weights("base", "model")["0.weight"].sum().item()
    assert summary("run")["metrics"]["val/first"] == pytest.approx(first)
    assert main("--mode eval --output_dir run")["metrics"]["val/steps"] == 13


@pytest.mark.parametrize(
    ("options", "environment", "processes", "line"),
    [
        ("--train.precision bf16", {}, 1, EXACT.format(4)),
        ("--optimizer.type Muon --optimizer.rest.type AdamW", {}, 2, EXACT.format(4)),
        ("", FSDP, 2, EXACT.format(4)),
        ("--train.skip_steps [5]", {}, 1, "not checked: its first update moved no weight"),
    ],
    ids=["bf16", "DDP", "FSDP", "skipped"],
)
def test_an_honest_run_is_not_stopped(options, environment, processes, line):
    options += " --checkpoint.every 4 --train.epochs 1"
    train_forked("run", options, fault="SIGKILL train 7", processes=processes, **environment)
    assert line in train_forked("run", options, processes=processes, **environment)[1]


@pytest.mark.parametrize(
    ("fault", "options", "processes", "reason"),
    [
        ("train 5", "", 1, "there is no record"),
        ("train 7", "", 2, "the number of processes has changed"),
        ("train 7", "--train.micro_batch_size 4", 1, "train.micro_batch_size has changed"),
        ("train 7", "--optimizer.lr 0.1 --resume latest", 1, "the settings, the code or the data"),
    ],
)
def test_one_line_says_why_a_resume_is_not_checked(fault, options, processes, reason):
    usual = "--checkpoint.every 4 --train.epochs 1"
    train_forked("run", usual, fault=f"SIGKILL {fault}")
    output = train_forked("run", usual, options, processes=processes)[1]
    assert output.count("The resume is") == 1 and f"is not checked: {reason}" in output


@pytest.mark.parametrize(("precision", "status"), [("fp32", 2), ("bf16", 0)])
def test_with_other_threads_lost_state_stops_a_run_only_in_fp32(precision, status):
    options = f"{COUNTING} --train.epochs 1 --train.precision {precision}"
    train_forked("run", options, fault="SIGKILL train 7", UNDECLARED=1)
    statuses, output = train_forked(
        "run", options, "--train.threads 2", succeeds=False, UNDECLARED=1
    )
    assert statuses == [status] and "update after step 4 differs" in output


AFTER_THE_SIGNAL = """
def on_step_before(progress):
    if progress.step == 5:
        print("saved:", os.listdir("run/checkpoints"), flush=True)
        {action}
def on_step_after(progress, log):
    print("finished", progress.step)
    log(step_hook=1)
"""


@pytest.mark.parametrize(
    ("action", "is_recorded"),
    [("pass", True), ("1 / 0", False), ("os.kill(os.getpid(), 15); time.sleep(600)", False)],
)
def test_the_step_after_a_signal_follows_the_checkpoint_and_leaves_only_a_record(
    action, is_recorded
):
    recipe = write_recipe(AFTER_THE_SIGNAL.format(action=action))
    statuses, output = train_forked("run", recipe, fault="SIGTERM train 5")
    assert statuses == [143] and "saved: ['step-00000005']" in output and "Traceback" not in output
    assert ("finished 6" in output) == Path("run/.next-update.json").exists() == is_recorded
    assert (summary("run")["status"], summary("run")["step"]) == ("interrupted", 5)
    assert max(column("run", "step_hook")) == 5


def test_a_damaged_record_is_no_record():
    train_forked("run", "--train.epochs 1", fault="SIGTERM train 5")
    record = Path("run/.next-update.json")
    record.write_bytes(record.read_bytes()[:-9])
    assert "there is no record" in train_forked("run", "--train.epochs 1")[1]


def run_ppo(folder, signal_at=None):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    updates = iter(range(10**6))
    register_optimizer_step_pre_hook(
        lambda *_: signal.raise_signal(signal.SIGTERM) if next(updates) == signal_at else None
    )
    options = f"--train.batch_size 1 --train.epochs 1 --data.rollouts 20 --output_dir {folder}"
    run_script(
        ROOT / "train.py",
        "--recipe",
        f"{ROOT}/examples/ppo.py",
        *options.split(),
        "--log.every",
        "2",
    )


def test_the_ppo_example_learns_and_resumes_exactly():
    assert fork(run_ppo, "whole")[0] == [0]
    first, *_, last = column("whole", "train/episode_length").values()
    assert first < 40 and last > 100
    assert fork(run_ppo, "run", 300)[0] == [143]
    assert EXACT.format(10) in fork(run_ppo, "run")[1]
    assert_equal(weights("run"), weights("whole"))
