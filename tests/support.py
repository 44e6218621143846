"""Run train.py in this process, in forked ones, or through the real launcher."""

import json
import multiprocessing
import os
import random
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file

import trainlib as tl
from trainlib.cli.trial import PRELOADED

ROOT = Path(__file__).parent.parent
TOY = str(ROOT / "tests" / "toy.py")
BASE = ["--recipe", TOY, "--train.batch_size", "16", "--train.epochs", "3", "--log.every", "5"]
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}  # As launch/fsdp2.yaml sets them.
RELEASED_SCRIPT = ROOT / "tests/fixtures/released_train.py"  # What users have copied.
# The toy recipe has dropout, BatchNorm and noisy samples, and 203 samples leave a short last batch.
EVERYTHING = (
    "--train.micro_batch_size 5 --train.clip_grad_norm 0.5 --train.ema_decay 0.9 "
    "--scheduler.type cosine --scheduler.warmup 4 --optimizer.lr 0.02"
)
DRAWING_HOOKS = """
def on_step_before(model):
    model[0].weight.data.add_(0.01 * torch.randn(()))
def on_backward_after(model):
    model[0].weight.grad.add_(0.01 * torch.randn(()))
def on_step_after(model):
    model[0].weight.data.add_(0.01 * random.random())
"""
OWN_STEP = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = compute_loss(model, batch)["loss"]
    loss.backward()
    optimizer.step()
    return loss
"""

# Children of a server that has imported torch start in milliseconds, not seconds.
_forks = multiprocessing.get_context("forkserver")
PRELOADED.extend(
    [
        *(f"trainlib.run.{name}" for name in ("reporter", "results", "exits")),
        "trainlib.config.parse",
        "trainlib.loop.epoch",
        "trainlib.loop.prepare",
        "torchmetrics",
        "peft",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
        "datasets",
        "matplotlib.figure",
        "pytest",
    ]
)
_forks.set_forkserver_preload(PRELOADED)


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def words(*arguments):
    """Text is split at spaces, and a path is left whole."""
    return [w for a in arguments for w in (a.split() if isinstance(a, str) else [str(a)])]


def main(*arguments):
    reset_accelerate()
    return runpy.run_path(str(ROOT / "train.py"))["main"](words(*arguments))


def train(folder, *arguments):
    """The toy recipe, in this process: 3 epochs of 13 steps."""
    main(*map(Path, BASE[:2]), *BASE[2:], "--output_dir", Path(folder), *arguments)
    return Path(folder)


def free_port():
    """A port of this test worker's own, below those that the system hands to any socket."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 10000 + 200 * (worker % 90)
    for port in random.SystemRandom().sample(range(first, first + 200), 200):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"No port is free from {first} on.")


def _child(function, arguments, environment, scratch, rank):
    os.environ.update(environment)
    output = os.open(f"{scratch}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1), os.dup2(output, 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.save(function(*arguments), f"{scratch}/{rank}")


def launcher_variables(processes):
    """For each process, what a launcher would put in its environment."""
    if processes == 1:
        return [{}]
    group = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(processes)]


def run_commands(command, processes=1):
    """Run a command on joined processes that are new interpreters, and not forks."""
    children = [
        subprocess.Popen(command, env=os.environ | v) for v in launcher_variables(processes)
    ]
    try:
        assert [child.wait(300) for child in children] == [0] * processes
    finally:
        for child in children:
            child.kill()


def fork(function, *arguments, processes=1, **environment):
    """Call a function on each of some joined processes. Returns statuses, output and results."""
    with tempfile.TemporaryDirectory() as scratch:
        children = []
        for rank, variables in enumerate(launcher_variables(processes)):
            own = {key: str(value) for key, value in environment.items()} | variables
            children.append(
                _forks.Process(target=_child, args=(function, arguments, own, scratch, rank))
            )
            children[-1].start()
        deadline = time.monotonic() + 240  # A busy machine can take minutes.
        for child in children:
            child.join(max(0, deadline - time.monotonic()))
        statuses = [child.exitcode for child in children]
        for child in children:
            child.kill()
        output, files = (
            Path(scratch, "output").read_text(),
            [Path(scratch, str(r)) for r in range(processes)],
        )
        assert None not in statuses, f"It hangs:\n{output}"
        return statuses, output, [torch.load(f, weights_only=False) for f in files if f.exists()]


def on_processes(count, function, *arguments):
    statuses, output, results = fork(function, *arguments, processes=count)
    assert statuses == [0] * count, output
    return results


def run_script(script, *arguments):
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")


def train_forked(
    folder,
    *arguments,
    processes=1,
    fault="- - 0",
    succeeds=True,
    script=ROOT / "train.py",
    **environment,
):
    """The toy recipe through train.py's real entry point. Returns the statuses and the output."""
    command = [*BASE, "--output_dir", str(folder), *words(*arguments)]
    statuses, output, _ = fork(
        run_script, script, *command, processes=processes, TOY_FAULT=fault, **environment
    )
    assert not succeeds or fault != "- - 0" or not any(statuses), output
    return statuses, output


def launch(launcher, *arguments, **environment):
    """Start the real launcher, in a session of its own."""
    program, *options = launcher.split()
    if {"--multi_gpu", "--config_file"} & set(options) or program == "torchrun":
        options += [
            "--master_port" if program == "torchrun" else "--main_process_port",
            str(free_port()),
        ]
    inherited = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    return subprocess.Popen(
        [
            str(Path(sys.executable).with_name(program)),
            *options,
            str(ROOT / "train.py"),
            *map(str, arguments),
        ],
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)


def weights(folder, name="model"):
    return load_file(Path(folder) / f"{name}.safetensors")


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def history(folder):
    rows = tl.read_history(folder)
    return [
        {k: v for k, v in row.items() if not k.startswith(("time/", "memory/"))} for row in rows
    ]


def column(folder, name):
    return {row["step"]: row[name] for row in history(folder) if name in row}


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_run(a, b):
    for name in ("model", "best"):
        assert_equal(weights(a, name), weights(b, name))
    assert history(a) == history(b)
    for key in ("status", "step", "metrics", "best"):
        assert summary(a)[key] == summary(b)[key]


def snapshot(folder):
    return {f.relative_to(folder): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}


def write_recipe(code, name="mine.py"):
    """The toy recipe with some code added."""
    Path(name).write_text(Path(TOY).read_text() + "\n\nimport trainlib as tl\n" + code)
    return f"--recipe {name}"


def edit_script(changes, name="my_train.py", original=ROOT / "train.py"):
    """A copy of train.py that imports torch, with each of these texts replaced."""
    script = original.read_text().replace("import trainlib", "import torch, trainlib")
    for before, after in changes.items():
        assert script.count(before) == 1, before
        script = script.replace(before, after)
    Path(name).write_text(script)
    return Path(name).absolute()
