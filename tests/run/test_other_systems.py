"""What differs on other systems and with large models, as far as this machine can show it."""

import gc
import multiprocessing
import shlex
import weakref
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from accelerate import Accelerator

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_same_run,
    fork,
    main,
    run_script,
    summary,
    train,
    wait_until,
    words,
    write_recipe,
)
from trainlib.checkpoint.encoding import split_state
from trainlib.checkpoint.files import write_file
from trainlib.report.display import _warn_of_slow_save


def test_a_saved_state_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        alive = weakref.ref(split_state({"a": [torch.ones(3)]}, "state")[1]["a.0"])
        assert alive() is None
    finally:
        gc.enable()


class Garbage(list):
    pass


def test_a_worker_frees_none_of_its_parents_garbage(accelerator):
    def is_still_there(_):
        gc.collect()
        return torch.tensor(alive() is not None)

    gc.disable()
    try:
        (cycle := Garbage()).append(cycle)
        alive, cycle = weakref.ref(cycle), None
        loader = tl.build_loader(
            [0], accelerator, batch_size=1, num_workers=1, collate_fn=is_still_there
        )
        assert [batch.micro_batches[0].data for batch in loader] == [True]
    finally:
        gc.enable()


def test_a_file_that_another_program_holds_is_replaced_a_moment_later(monkeypatch):
    replace, refusals = Path.replace, [PermissionError()] * 2

    def refusing(*paths):
        if refusals:
            raise refusals.pop()
        return replace(*paths)

    monkeypatch.setattr(Path, "replace", refusing)
    write_file(Path("summary.json"), b"new")
    assert Path("summary.json").read_bytes() == b"new" and not refusals


def test_a_tpu_is_refused(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", torch.device("xla"))
    with pytest.raises(tl.UserError, match="TPU"):
        tl.build_accelerator()


def test_a_checkpoint_that_may_outlast_the_launcher_is_announced(monkeypatch):
    assert not list(_warn_of_slow_save(100))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "a")
    assert not list(_warn_of_slow_save(2))
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in dict(_warn_of_slow_save(12))["stopping"]
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")
    assert not list(_warn_of_slow_save(12))


HUNGRY = """
def on_forward_before(batch, progress):
    if progress.step >= 15 and len(batch["x"]) > 8:
        raise torch.OutOfMemoryError("CUDA out of memory.")
"""


def test_after_running_out_of_memory_the_given_command_goes_on():
    with pytest.raises(torch.OutOfMemoryError) as error:
        train("run", write_recipe(HUNGRY), "--resume never --eval.batch_size 6")
    _, script, *arguments = shlex.split(error.value.__notes__[0].splitlines()[-1])
    assert Path(script) == ROOT / "train.py"
    assert " ".join(arguments).endswith("micro_batch_size 8 --eval.batch_size 3 --resume auto")
    main(*map(Path, arguments))
    assert summary("run")["status"] == "finished"
    assert "Resuming at step 13" in Path("run/train.log").read_text()


def as_on_macos(*arguments):
    multiprocessing.set_start_method("spawn", force=True)
    run_script(ROOT / "train.py", *arguments)


@pytest.mark.slow
def test_the_quick_start_with_spawned_workers_gives_the_same_run():
    options = "--train.max_samples 16 --eval.max_samples 8 --train.batch_size 8 --train.epochs 2"
    options += " --model.width 4 --train.threads 1"
    statuses, output, _ = fork(as_on_macos, *words(options, "--train.num_workers 1 --output_dir a"))
    assert statuses == [0], output
    main(options, "--output_dir b")
    assert_same_run("a", "b")


def sum_of_many_tensors():
    multiprocessing.set_start_method("spawn", force=True)
    samples = [torch.ones(1) for _ in range(300)]
    (batch,) = tl.build_loader(samples, tl.build_accelerator(), batch_size=300, num_workers=1)
    return batch.micro_batches[0].data.sum().item()


@pytest.mark.system
def test_a_dataset_with_more_tensors_than_a_fork_server_takes_is_spawned():
    statuses, output, results = fork(sum_of_many_tensors)
    assert statuses == [0] and results == [300], output


NOTING = """
import os, signal, psutil
def build_collate(split): return note_the_worker
def note_the_worker(rows):
    open("workers", "a").write(f"{os.getpid()} {os.getppid()}\\n")
    return torch.utils.data.default_collate(rows)
def on_step_after(progress):
    if progress.step == 15:
        for process in [*psutil.Process().children(recursive=True)] * (HOW == "TERM"):
            process.terminate()
        os.kill(os.getpid(), getattr(signal, "SIG" + HOW))
"""


@pytest.mark.system
@pytest.mark.parametrize(("how", "status"), [("TERM", 143), ("KILL", -9)])
def test_workers_of_one_server_outlast_a_stop_signal_and_end_with_the_run(how, status):
    options = words(write_recipe(f"HOW = {how!r}" + NOTING), "--train.num_workers 1")
    statuses, output, _ = fork(as_on_macos, *BASE, *options, "--output_dir", "run")
    assert statuses == [status], output
    pairs = {tuple(map(int, line.split())) for line in Path("workers").read_text().splitlines()}
    servers = [parent for _, parent in pairs]
    assert servers.count(max(servers, key=servers.count)) >= 3
    wait_until(lambda: not any(map(is_running, [pid for pid, _ in pairs])), 10)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != "zombie"
    return False
