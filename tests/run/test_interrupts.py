import signal

import pytest

import trainlib as tl
from tests.run.test_kills import assert_each_step_once_on_the_board
from tests.support import BASE, ROOT, assert_same_run, fork, run_script, summary, train_forked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status", "where", "step"),
    [
        ("SIGTERM", 143, "train 17", 17),
        ("SIGUSR1", 138, "val 3", 13),
        ("SIGINT", 130, "val 9", 39),
        ("SIGHUP", 129, "train 17", 17),
    ],
)
def test_a_signal_saves_and_stops_and_the_run_comes_out_the_same(name, status, where, step):
    train_forked("whole")
    statuses, output = train_forked("run", "--train.num_workers 1", fault=f"{name} {where}")
    assert (
        statuses == [status]
        and "run the same command again" in output
        and "Traceback" not in output
    )
    assert (summary("run")["status"], summary("run")["step"]) == ("interrupted", step)
    assert f"Resuming at step {step}" in train_forked("run")[1]
    assert_same_run("run", "whole")
    assert_each_step_once_on_the_board("run")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["train 5", "val 2"])
def test_a_signal_to_one_process_stops_all_at_one_step(where):
    options = "--train.epochs 6"
    train_forked("whole", options, processes=2)
    statuses, output = train_forked("run", options, processes=2, fault=f"SIGTERM {where} 1")
    assert statuses == [143, 143] and summary("run")["status"] == "interrupted", output
    train_forked("run", options, processes=2)
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_however_short_the_time_limit_each_launch_gets_further():
    options = "--data.size 32 --train.epochs 2"
    train_forked("whole", options)
    statuses = [
        train_forked("run", options, "--train.time_limit 0.001s", succeeds=False)[0][0]
        for _ in range(5)
    ]
    assert statuses == [75, 75, 75, 75, 0]
    assert_same_run("run", "whole")


def under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    run_script(ROOT / "train.py", *BASE, "--output_dir", "run")


def test_an_ignored_hangup_stays_ignored():
    assert fork(under_nohup, TOY_FAULT="SIGHUP train 17")[0] == [0]
    assert summary("run")["status"] == "finished"


@pytest.mark.parametrize("folder", [["--output_dir", "runs/toy"], []])
def test_a_requeued_job_does_not_start_anew_a_second_time(folder):
    def launch(job, restarts, fault="- - 0"):
        command = [ROOT / "train.py", *BASE, "--resume", "never", *folder]
        slurm = {"SLURM_JOB_ID": job} | ({"SLURM_RESTART_COUNT": restarts} if restarts else {})
        return fork(run_script, *command, TOY_FAULT=fault, **slurm)[1]

    launch(7, 0, "SIGUSR1 train 17")
    assert "Resuming at step 17" in launch(7, 1, "SIGUSR1 train 3")
    assert "Resuming" not in launch(8, 1)  # It was requeued before it had begun.


def test_a_time_limit_that_is_no_time_is_refused():
    with pytest.raises(tl.UserError, match="time limit must be a time"):
        tl.Interrupts(tl.Hooks(), time_limit="2ep")
