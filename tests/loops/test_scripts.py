"""Three scripts in the usual shapes, before and after the few lines that make them resume."""

import os
import random
import runpy
import signal
import sys
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support import ROOT, assert_equal, fork
from trainlib.distributed.unwrapping import plain_state_dict

NAMES = ["plain_loop", "no_trainer", "engine"]


def side(diff, without):
    return "".join(line[1:] or "\n" for line in diff.splitlines(True) if line[0] != without)


def versions(name):
    """The script before and after, and the number of lines that are new or changed."""
    if name == "plain_loop":
        return None, (ROOT / "examples/plain_loop.py").read_text(), None
    diff = Path(__file__).with_name(f"{name}.diff").read_text()
    return side(diff, "+"), side(diff, "-"), diff.count("\n+")


def run(folder, updates_until_death=None, how=signal.SIGKILL):
    updates = []

    def count(*_):
        updates.append(None)
        if len(updates) == updates_until_death and (how == signal.SIGKILL or is_last):
            os.kill(os.getpid(), how)

    is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
    register_optimizer_step_pre_hook(count)
    sys.argv = ["script.py", folder]
    return plain_state_dict(runpy.run_path("script.py")["model"]), len(updates)


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_script_that_runs_without_trainlib_changes_at_most_10_lines(name):
    before, _, changed = versions(name)
    Path("script.py").write_text(before)
    assert "tl." not in before and changed <= 10
    assert fork(run, "none")[0] == [0]


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_it_outlasts_kills_at_random_steps(name, processes):
    Path("script.py").write_text(versions(name)[1])
    statuses, output, results = fork(run, "whole", processes=processes)
    assert statuses == [0] * processes, output
    (weights, updates), draws = results[0], random.Random(name)
    for _ in range(3):
        moment = draws.randint(updates // 4 + 1, updates // 3)
        assert fork(run, "killed", moment, processes=processes)[0] == [-9] * processes
    resumed, left = fork(run, "killed", processes=processes)[2][0]
    assert_equal(resumed, weights)
    assert left < updates and len(list(Path("killed").glob("*step-*"))) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_to_one_process_saves_at_once(processes):
    Path("script.py").write_text(versions("plain_loop")[1])
    assert fork(run, "run", 7, signal.SIGTERM, processes=processes)[0] == [143] * processes
    (saved,) = [each.name for each in Path("run").glob("*step-*")]
    assert 7 <= int(saved.removeprefix("step-")) < 80
    resumed, whole = (fork(run, name, processes=processes)[2][0][0] for name in ("run", "whole"))
    assert_equal(resumed, whole)
