import resource
import signal
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    fork,
    run_script,
    snapshot,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)


def with_small_files_only(*arguments):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    run_script(ROOT / "train.py", *BASE, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_save_that_fails_is_an_error_and_older_checkpoints_stay_whole(processes):
    options = "--model.width 1000 --checkpoint.keep 1"  # Only the optimizer's file is too large.
    train_forked("run", options, fault="SIGKILL train 20", processes=processes)
    before = snapshot("run/checkpoints")
    statuses, output, _ = fork(
        with_small_files_only, "--output_dir", "run", *options.split(), processes=processes
    )
    assert statuses == [1] * processes and "Traceback" not in output
    assert "error: Cannot write" in output and "step-00000026: File too large" in output
    assert snapshot("run/checkpoints") == before
    assert "--output_dir ANOTHER_FOLDER --resume run" in output
    assert "Resuming at step 13" in train_forked("elsewhere", options, "--resume run")[1]
    train_forked("run", options, processes=processes)
    train_forked("whole", options, processes=processes)
    assert_same_run("run", "whole")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_under_the_log_is_an_error():
    code = (
        "def on_epoch_after():\n    os.remove('run/metrics.jsonl')\n"
        "    os.symlink('/dev/full', 'run/metrics.jsonl')"
    )
    with pytest.raises(tl.RunError, match=r"metrics\.jsonl: No space left"):
        train("run", write_recipe(code))


def test_a_folder_that_cannot_be_made_is_named():
    Path("file").touch()
    with pytest.raises(tl.UserError, match="Cannot write to file/run"):
        train("file/run")


def test_an_exception_on_one_process_ends_all_and_is_shown():
    statuses, output = train_forked("run", processes=3, fault="raise train 17 1")
    assert statuses == [1, 1, 1] and output.count("Traceback") == 1
    assert "[process 1]" in output and "ZeroDivisionError: the toy broke" in output


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "rank"), [(1, ""), (2, "1")])
def test_nan_stops_every_process_and_never_reaches_a_checkpoint(processes, rank):
    statuses, output = train_forked(
        "run", "--checkpoint.every 1", processes=processes, fault=f"nan train 17 {rank}"
    )
    assert statuses == [1] * processes and "Step 17: the loss is nan (fit = nan)" in output
    assert (
        tl.find_checkpoint("run").name == "step-00000016" and summary("run")["status"] == "failed"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "rank"), [(1, ""), (2, "0"), (2, "1")])
def test_skip_drops_the_update_and_its_batch_statistics(processes, rank):
    options = (
        "--train.on_nonfinite skip --checkpoint.every 1 --checkpoint.keep null "
        "--train.ema_decay 0.5"
    )
    statuses, output = train_forked(
        "run", options, processes=processes, fault=f"nan train 17 {rank}"
    )
    assert statuses == [0] * processes and "Step 17: update skipped" in output
    for name in ("model", "optimizer", "ema"):
        assert_equal(*(weights(f"run/checkpoints/step-000000{step}", name) for step in (16, 17)))
    assert column("run", "train/skipped")[39] == 1 and column("run", "val/loss")[39] < 2


def test_weights_that_overflow_in_the_update_are_not_saved():
    with pytest.raises(tl.RunError, match="no longer finite"):
        train("run", "--checkpoint.every 1 --optimizer.lr 1e39")
    assert not list(Path("run").rglob("*.safetensors"))


def test_out_of_memory_suggests_a_smaller_micro_batch_and_that_resumes():
    statuses, output = train_forked("run", fault="oom train 17")
    assert statuses == [1] and "--train.micro_batch_size 8" in output
    assert "Resuming at step 13" in train_forked("run", "--train.micro_batch_size 4")[1]
    assert summary("run")["status"] == "finished"


def test_a_state_that_cannot_be_stored_is_named_at_the_first_save():
    code = "def on_run_before(optimizer):\n    optimizer.param_groups[0]['when'] = os.stat"
    with pytest.raises(tl.UserError, match=r"optimizer\['param_groups'\]\[0\]\['when'\]"):
        train("run", write_recipe(code))
    assert not Path("run/checkpoints").exists()
