"""A run that is asked to stop and does not get there shows where it is, and is not cut short."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest

from tests.support import BASE, ROOT, fork, run_script, summary, wait_until, words, write_recipe
from trainlib.run import interrupts

pytestmark = pytest.mark.slow

TIME_IS_UP = "from trainlib.distributed import launcher; launcher.STARTED = -1e9; "
STUCK = """
import ctypes
def on_step_before(progress):
    if progress.step == 16:
        open("hanging", "w").close()
        {}
"""
# Python's signal handlers do not run inside this, as they do not inside a collective.
DEADLOCK = "lock, m = ctypes.CDLL(None).pthread_mutex_lock, ctypes.c_buffer(64); lock(m), lock(m)"


def impatiently(numbers, *arguments):
    """Sends the signals, a second apart, once the recipe has made the file "hanging"."""

    def send():
        wait_until(Path("hanging").exists), time.sleep(0.2)
        for number in numbers:
            os.kill(os.getpid(), number), time.sleep(1)

    interrupts._TICK, interrupts._SHOW_AFTER = 0.125, 0.25
    threading.Thread(target=send, daemon=True).start()
    run_script(ROOT / "train.py", *BASE, "--output_dir", "run", *words(*arguments))


@pytest.mark.parametrize(
    ("numbers", "code", "status"),
    [([signal.SIGTERM], "", 143), ([], TIME_IS_UP, 75)],
    ids=["signal", "time limit"],
)
def test_a_slow_step_is_shown_once_and_then_saved(numbers, code, status):
    recipe = write_recipe(STUCK.format(code + "time.sleep(1.2)"))
    statuses, output, _ = fork(impatiently, numbers, recipe, "--train.time_limit 9h")
    assert statuses == [status] and summary("run")["step"] == 17, output
    assert output.count("in on_step_before") == 1


@pytest.mark.parametrize(
    ("hang", "status"),
    [("time.sleep(600)", -2), (DEADLOCK, 130)],
    ids=["in Python", "in compiled code"],
)
def test_a_hang_is_shown_and_a_second_ctrl_c_ends_it(hang, status):
    statuses, output, _ = fork(impatiently, [signal.SIGINT] * 2, write_recipe(STUCK.format(hang)))
    assert statuses == [status] and "in on_step_before" in output


def test_a_signal_to_a_forked_child_does_not_count():
    code = "if not os.fork(): os.kill(os.getpid(), 15), os._exit(0)\n        time.sleep(0.6)"
    statuses, output, _ = fork(impatiently, [], write_recipe(STUCK.format(code)))
    assert statuses == [0] and "in on_step_before" not in output
