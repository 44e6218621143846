"""Checkpoints that are large enough to be written while training goes on."""

import errno
import threading

import pytest

import trainlib as tl
from tests.support import assert_equal, assert_same_run, column, summary, train, weights
from trainlib.checkpoint import store, writer


def test_training_goes_on_during_a_write_and_the_checkpoint_is_that_of_its_step(monkeypatch):
    train("waiting", "--train.ema_decay 0.5")
    write, log, moved_on, steps = store.write_checkpoint, tl.Run.log, threading.Event(), []

    def write_late(folder, *rest):
        assert moved_on.wait(30)
        steps.append(folder.name)
        write(folder, *rest)

    def log_and_release(run, *arguments, **options):
        log(run, *arguments, **options)
        if 20 in column("run", "lr"):
            moved_on.set()

    monkeypatch.setattr(writer, "SMALL", 0)
    monkeypatch.setattr(store, "write_checkpoint", write_late)
    monkeypatch.setattr(tl.Run, "log", log_and_release)
    assert_same_run(train("run", "--train.ema_decay 0.5"), "waiting")
    assert steps == ["step-00000013", "step-00000026", "step-00000039"]
    for step in steps:
        for name in ("model", "optimizer", "ema", "best"):
            assert_equal(
                *(weights(f"{run}/checkpoints/{step}", name) for run in ("run", "waiting"))
            )


@pytest.mark.parametrize("step", [26, 39])
def test_a_write_that_fails_ends_the_run_and_leaves_the_older_checkpoint(monkeypatch, step):
    write = store.write_tensors

    def fill_the_disk(file, *rest):
        if f"{step}.partial" in file.parent.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, *rest)

    monkeypatch.setattr(writer, "SMALL", 0)
    monkeypatch.setattr(store, "write_tensors", fill_the_disk)
    with pytest.raises(tl.RunError, match="No space left"):
        train("run", "--checkpoint.keep 1")
    assert summary("run")["status"] == "failed"
    assert tl.find_checkpoint("run").name == f"step-{step - 13:08d}"
