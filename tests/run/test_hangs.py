"""A run that hangs still ends when it is asked to, and one that is only slow is not cut short."""

import os
import signal
import threading

import pytest

import trainlib as tl
from tests.support import BASE, ROOT, fork, run_script, summary, words, write_recipe
from trainlib.run import watchdog

pytestmark = pytest.mark.slow

HANGING_SAMPLE = """
_get = Points.__getitem__
def read_from_a_dead_disk(self, index):
    if os.path.exists("run/checkpoints/step-00000013"):
        open("hanging", "w").close()
        {hang}
    return _get(self, index)
Points.__getitem__ = read_from_a_dead_disk
"""
# Python's signal handlers do not run inside this one, as they do not inside a collective.
IN_COMPILED_CODE = "from tests.run.test_hangs import deadlock; deadlock()"


def deadlock():
    import ctypes

    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)


def impatiently(number, *arguments):
    """Sends the signal once the recipe has made the file "hanging"."""

    def send():
        while not os.path.exists("hanging"):  # noqa: PTH110
            threading.Event().wait(0.02)
        os.kill(os.getpid(), number)

    watchdog.SHOW_AFTER, watchdog.END_AFTER = 0.3, 1.5
    if number:
        threading.Thread(target=send, daemon=True).start()
    run_script(ROOT / "train.py", *BASE, "--output_dir", "run", *words(*arguments))


@pytest.mark.parametrize(
    ("hang", "number", "options"),
    [
        ("time.sleep(600)", signal.SIGTERM, ""),
        ("time.sleep(600)", signal.SIGTERM, "--train.num_workers 1"),
        (IN_COMPILED_CODE, signal.SIGTERM, ""),
    ],
    ids=["sleeping", "in a worker", "in compiled code"],
)
def test_a_sample_that_hangs_is_shown_and_the_run_ends(hang, number, options):
    recipe = write_recipe(HANGING_SAMPLE.format(hang=hang))
    statuses, output, _ = fork(impatiently, number, recipe, options)
    assert statuses == [1] and "SIGTERM ends it unsaved" in output
    assert "read_from_a_dead_disk" in output
    assert tl.find_checkpoint("run").name == "step-00000013"


@pytest.mark.parametrize("processes", [1, 2])
def test_the_time_limit_ends_a_hang(processes):
    hang = "__import__('trainlib').launcher.STARTED = -1e9; time.sleep(600)"
    recipe = write_recipe(HANGING_SAMPLE.format(hang=hang))
    statuses, output, _ = fork(impatiently, 0, recipe, "--train.time_limit 9h", processes=processes)
    assert statuses == [1] * processes and "the time limit ends it unsaved" in output
    assert "read_from_a_dead_disk" in output


def test_a_first_validation_batch_is_not_judged_by_the_training_steps():
    code = "def on_eval_step_before(progress):\n"
    code += "    if not os.path.exists('hanging'): open('hanging', 'w').close(), time.sleep(3)"
    statuses, output, _ = fork(impatiently, signal.SIGUSR1, write_recipe(code))
    assert statuses == [138] and summary("run")["step"] == 13, output


@pytest.mark.parametrize(("every", "stopped_at"), [("10", 11), ("1ep", 13)])
def test_a_long_analysis_is_waited_for_and_so_is_the_step_after_it(every, stopped_at):
    """After an epoch's last step, the next safe moment comes before another step."""
    code = "def analyze(model, data, folder):\n    open('hanging', 'w').close(), time.sleep(3)\n"
    code += "def on_step_before(progress): time.sleep(0.5 * (progress.step == 10))"
    arguments = write_recipe(code), f"--analyze.every {every}"
    statuses, output, _ = fork(impatiently, signal.SIGTERM, *arguments)
    assert statuses == [143] and summary("run")["step"] == stopped_at, output


def test_a_hang_between_the_signals_step_and_its_save_ends_too():
    code = "def on_step_after(progress):\n    if progress.step == 17: time.sleep(600)\n"
    code += "def on_backward_after(progress): time.sleep(0.5 * (progress.step == 16))"
    statuses, output, _ = fork(impatiently, 0, write_recipe(code), TOY_FAULT="SIGTERM train 17")
    assert statuses == [1] and "in on_step_after" in output
