"""launch/train.sbatch, with stand-ins for srun and scontrol, under the signals that Slurm sends."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import BASE, ROOT, assert_same_run, summary, train_forked, wait_until

pytestmark = pytest.mark.system

OPTIONS = ["--train.threads", "1", "--output_dir", "run"]
# It starts the tasks and passes USR1 on. When the first has ended, it kills the others.
SRUN = """echo "$2" > cpus
shift 2
for ((i = 0; i < SLURM_NTASKS; i++)); do SLURM_PROCID=$i SLURM_LOCALID=$i "$@" & tasks+=($!); done
trap 'kill -USR1 "${tasks[@]}"' USR1
trap true TERM
until wait "${tasks[0]}"; status=$?; ! kill -0 "${tasks[0]}"; do :; done
kill -KILL "${tasks[@]}"
exit $status"""


def slurm_environment(gpus, **environment):
    """The variables of a job on one node, with the stand-ins on its PATH."""
    Path("bin").mkdir(exist_ok=True)
    scontrol = 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> requeued; fi'
    for name, body in {"srun": SRUN, "scontrol": scontrol}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{body}\n"), Path("bin", name).chmod(0o755)
    environment |= {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NUM_NODES": "1"}
    environment |= {"SLURM_NTASKS": str(gpus), "SLURM_JOB_NODELIST": "here"}
    environment["PATH"] = (
        f"{Path('bin').resolve()}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    )
    return os.environ | environment


def submit(gpus, **environment):
    Path("train.py").write_bytes((ROOT / "train.py").read_bytes())
    command = ["bash", ROOT / "launch/train.sbatch", *BASE, *OPTIONS]
    return subprocess.Popen(command, env=slurm_environment(gpus, **environment))


# The last task of an array has the array's id as its own.
LAST_TASK = {"SLURM_ARRAY_JOB_ID": str(os.getpid()), "SLURM_ARRAY_TASK_ID": "2"}


@pytest.mark.parametrize(("gpus", "array", "suffix"), [(1, LAST_TASK, "_2"), (2, {}, "")])
def test_the_warning_before_the_time_limit_saves_and_requeues(gpus, array, suffix):
    job = submit(gpus, TOY_DELAY="0.1", SLURM_CPUS_PER_TASK="8", **array)
    wait_until(Path("run/checkpoints/step-00000013").exists)
    job.send_signal(signal.SIGUSR1)
    assert job.wait(60) != 0 and summary("run")["status"] == "interrupted"
    assert Path("requeued").read_text() == f"requeue {os.getpid()}{suffix}\n"
    assert Path("cpus").read_text() == "--cpus-per-task=8\n"
    train_forked("run", processes=gpus), train_forked("whole", processes=gpus)
    assert_same_run("run", "whole")


def test_a_cancelled_job_saves_and_is_not_requeued_and_can_be_finished():
    job = submit(1, TOY_DELAY="0.1")
    wait_until(Path("run/checkpoints/step-00000013").exists)
    family = [job, *psutil.Process(job.pid).children(recursive=True)]
    for number in (signal.SIGCONT, signal.SIGTERM):
        for process in family:
            process.send_signal(number)
    assert job.wait(60) != 0 and summary("run")["status"] == "interrupted"
    assert submit(1).wait(60) == 0 and summary("run")["status"] == "finished"
    assert not Path("requeued").exists()
