"""Kill a run anywhere, run the same command again, and get the unbroken run."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import assert_equal, assert_same_run, column, summary, train_forked, weights

pytestmark = pytest.mark.slow

# It stops early, at step 32: the goal is wrong on purpose, so the first validation is the best.
OPTIONS = (
    "--train.ema_decay 0.9 --checkpoint.every 3 --checkpoint.keep 1 --eval.every 8 "
    "--eval.goal max --eval.patience 3 --scheduler.type cosine"
)


def assert_each_step_once_on_the_board(folder):
    board = EventAccumulator(f"{folder}/tensorboard").Reload()
    for name in ("train/loss", "val/loss", "train_epoch/loss"):
        assert [event.step for event in board.Scalars(name)] == list(column(folder, name))


@pytest.mark.parametrize(("processes", "workers"), [(1, 0), (1, 2), (2, 0), (3, 1)])
def test_kills_in_steps_validations_and_saves_change_nothing(processes, workers):
    train_forked("whole", OPTIONS, processes=processes)
    last = f" {processes - 1}" if processes > 1 else ""
    first = " 0" if processes > 1 else ""
    faults = [
        f"train 2{first}",
        f"train 11{last}",
        f"val 3{last}",
        f"disk 40{first}",
        f"train 6{first}",
    ]
    for fault in faults:
        statuses, output = train_forked(
            "killed",
            OPTIONS,
            f"--train.num_workers {workers}",
            processes=processes,
            fault=f"SIGKILL {fault}",
        )
        assert -9 in statuses and 0 not in statuses, output
    train_forked("killed", OPTIONS, processes=processes)
    assert summary("whole")["step"] == 32
    assert_same_run("killed", "whole")
    for name in ("model", "ema", "optimizer"):
        assert_equal(
            *(weights(f"{run}/checkpoints/step-00000032", name) for run in ("killed", "whole"))
        )
    assert_each_step_once_on_the_board("killed")


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.system
def test_a_kill_at_every_operation_on_the_disk_changes_nothing(part):
    """From the first file, through saves and clean-ups, to the final summary."""
    options = "--data.size 32 --train.epochs 2 --checkpoint.keep 1 --train.ema_decay 0.5"
    train_forked("whole", options)
    for moment in range(1 + part, 300, 2):
        folder = f"killed-{moment}"
        if train_forked(folder, options, fault=f"SIGKILL disk {moment}")[0] == [0]:
            break
        train_forked(folder, options)
        assert_same_run(folder, "whole")
        assert_each_step_once_on_the_board(folder)
        assert [entry.name for entry in Path(folder, "checkpoints").iterdir()] == [
            "step-00000004"
        ], moment
    assert 40 < moment < 290
