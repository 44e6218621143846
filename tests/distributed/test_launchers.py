"""Through the real `accelerate launch` and `torchrun`."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_same_run,
    free_port,
    launch,
    run_commands,
    summary,
    train,
    train_forked,
    wait_until,
    weights,
    write_recipe,
)
from trainlib.distributed.launcher import usable_cores

pytestmark = pytest.mark.system

ONE, TWO = "accelerate launch", "accelerate launch --multi_gpu --num_processes 2"
RUN = [*BASE, "--output_dir", "run"]


@contextmanager
def started(launcher, *arguments, **environment):
    """The launcher, and all that it has started, once the first checkpoint is there."""
    process, family = launch(launcher, *RUN, *arguments, **environment), []
    try:
        wait_until(
            lambda: list(Path("run/checkpoints").glob("step-*")) or process.poll() is not None
        )
        family = psutil.Process(process.pid).children(recursive=True)
        yield process, family
    finally:
        for member in [process, *family]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def all_gone(family):
    def is_alive(member):
        with suppress(psutil.NoSuchProcess):
            return member.status() != psutil.STATUS_ZOMBIE

    return not any(map(is_alive, family))


@pytest.mark.parametrize("launcher", [TWO, "torchrun --nproc_per_node 2"])
def test_two_launched_processes_train_one_model(launcher):
    options = ["--train.micro_batch_size", "8", "--model.norm", "false"]
    output = (process := launch(launcher, *RUN, *options)).communicate(timeout=120)[0]
    assert process.returncode == 0 and output.count("2 processes, fp32") == 1, output
    torch.testing.assert_close(weights("run"), weights(train("one", *options)))


def test_the_launchers_one_thread_gives_way_to_the_cores_but_the_users_does_not():
    usual = launch(f"{ONE} --cpu --num_processes 2", *RUN, OMP_NUM_THREADS="1")
    output = usual.communicate(timeout=120)[0]
    assert "cpu (1 thread), 1 process" in output and "Only one process was started" in output
    output = launch(f"{ONE} --mixed_precision bf16", *BASE).communicate(timeout=120)[0]
    assert f"cpu ({usable_cores()} thread" in output and "bf16" in output


@pytest.mark.parametrize(
    ("launcher", "name"),
    [
        (ONE, "SIGTERM"),
        (ONE, "SIGINT"),
        (ONE, "SIGUSR1"),
        (TWO, "SIGTERM"),
        (TWO, "SIGINT"),
        (TWO, "SIGKILL"),
    ],
)
def test_a_signal_to_the_launcher_saves_and_leaves_no_orphan(launcher, name):
    options = ["--train.num_workers", "1", "--train.threads", "1", "--train.epochs", "8"]
    with started(launcher, *options, TOY_DELAY="0.05") as (process, family):
        send = os.killpg if name == "SIGINT" else os.kill  # Ctrl-C goes to the whole group.
        send(process.pid, getattr(signal, name))
        output = process.communicate(timeout=60)[0]
        wait_until(lambda: all_gone(family), 10)
    assert process.returncode != 0 and "run the same command again" in output, output
    assert summary("run")["status"] == "interrupted"
    assert tl.find_checkpoint("run").name == f"step-{summary('run')['step']:08d}"
    for folder in ("run", "whole"):
        train_forked(folder, *options, processes=2 if launcher == TWO else 1)
    assert_same_run("run", "whole")


@pytest.mark.parametrize("launcher", [ONE, TWO])
def test_a_second_run_is_refused_and_a_second_ctrl_c_stops_at_once(launcher):
    with started(launcher, TOY_FAULT="hang train 15") as (process, family):
        assert any("hanging" in line for line in process.stdout)
        statuses, output = train_forked("run", succeeds=False)
        assert statuses == [2] and "Another run is writing to run" in output
        os.killpg(process.pid, signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: all_gone(family), 20)  # The launcher would wait for 30.
    assert tl.find_checkpoint("run").name == "step-00000013"


@pytest.mark.parametrize("launcher", [ONE, TWO])
def test_closing_the_terminal_saves_even_if_the_recipe_prints(launcher):
    recipe = write_recipe("def on_step_after():\n    print('a step', flush=True)").split()
    program, *options = launcher.split()
    options += ["--main_process_port", str(free_port())] * (launcher == TWO)
    command = [Path(sys.executable).with_name(program), *options, ROOT / "train.py", *RUN, *recipe]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*command, "--train.epochs", "20"],
        env=os.environ | {"TOY_DELAY": "0.05"},
        preexec_fn=lambda: os.login_tty(theirs),
    )
    os.close(theirs)
    while not Path("run/checkpoints").exists():
        os.read(ours, 4096)
    family = psutil.Process(process.pid).children(recursive=True)
    os.close(ours)
    process.wait(60), wait_until(lambda: all_gone(family), 30)
    assert summary("run")["status"] == "interrupted"
    assert tl.find_checkpoint("run").name == f"step-{summary('run')['step']:08d}"


# With the interpreter held, gloo's thread has to wait for it, as it may on a busy machine.
LAST_COLLECTIVE = """
import atexit, sys, time, accelerate, torch, trainlib as tl
atexit._clear()  # Others' handlers would let the thread in by chance.
tl.build_accelerator()
sys.setswitchinterval(100)
torch.distributed.all_reduce(torch.ones(10**6), async_op=True)
end = time.monotonic() + 2
while time.monotonic() < end:
    pass
"""


def test_a_process_whose_collective_has_just_ended_exits_with_0():
    run_commands([sys.executable, "-c", LAST_COLLECTIVE], processes=2)


def test_a_terminal_gets_a_progress_bar_and_the_log_does_not():
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    command = [sys.executable, ROOT / "train.py", *RUN]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TOY_DELAY": "0.02"}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    bars = [line for line in shown.decode().split("\r") if "%|" in line]
    assert all(word in bars[-1] for word in ("loss", "lr", "samples/s", "left"))
    assert "%|" not in Path("run/train.log").read_text()
