"""Train some of a run's steps again, in a scratch folder, with the run's own script."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from trainlib.checkpoint import store
from trainlib.checkpoint.files import link_or_copy
from trainlib.cli.replay.stored import StoredRun
from trainlib.config.fields import escape
from trainlib.config.reading import load_yaml
from trainlib.data.build import fit_micro_batch_size
from trainlib.errors import RunError, UserError
from trainlib.run.summary import VARIABLES, Launch, read_history, read_record

Findings = dict[str, Any]  # What one process has seen. See inside.py.


@dataclass
class Task:
    """What the training processes are to do. They start in the run's working directory."""

    script: str
    folder: str  # It has their config.yaml, and gets their run and their findings.
    results: str  # For the weights.
    checkpoint: str | None
    until: int
    save_at: int | None
    examine: int | None
    pdb: bool
    is_compiled: bool
    parent: int


class Scratch:
    """It keeps the checkpoints that it has copied or made, and the rows that it has logged."""

    def __init__(self, run: StoredRun, folder: Path) -> None:
        self._run, self._folder = run, folder
        self.checkpoints: dict[int, Path] = {}
        self.originals: dict[int, Path] = {}  # Of those that were copied.
        self.history: list[dict[str, Any]] = []
        self.record: dict[str, Any] = {}  # The summary of the latest training.
        self.notes: list[str] = []
        self.results = folder / "results"
        self.results.mkdir()
        self._legs = 0

    def train(
        self, steps: range, *, examine: bool = False, pdb: bool = False
    ) -> list[list[Findings]]:
        """Train these steps, and those that lead up to them. `examine` is for the first of them.

        Each of the run's launches on the way is a leg, with its own settings and processes.
        Returns each leg's findings. A leg that fails is the last.
        """
        first, last = steps[0], steps[-1]
        start = self._nearest_checkpoint(first)
        changes = [each["step"] for each in self._run.launches if start < each["step"] < last]
        origin = f"the checkpoint of step {start}" if start else "the start"
        print(f"Training from {origin} to step {last}...", flush=True)
        legs = []
        for begin, end in pairwise([start, *changes, last]):
            save_at = None
            if end < last:
                save_at = end
            elif not examine and begin < first - 1:  # One of these steps will be examined next.
                save_at = first - 1
            examined = first if examine and begin < first <= end else None
            legs.append(self._train_leg(begin, end, save_at, examined, pdb))
            if any(findings["error"] for findings in legs[-1]):
                break
        return legs

    def _nearest_checkpoint(self, step: int) -> int:
        """The step of the newest whole one before that step, or 0. It is copied before it is
        verified, since a live run may prune it, and a launch would mend a damaged one in place.
        """
        at_hand = max((at for at in self.checkpoints if at < step), default=0)
        for at, path in sorted(self._run.checkpoints(), key=lambda found: -found[0]):
            if not at_hand < at < step:
                continue
            copy = self._folder / "checkpoints" / store.checkpoint_name(at)
            try:
                link_tree(path, copy)
                store.verify(copy)
            except (OSError, store.DamagedCheckpoint):
                shutil.rmtree(copy, ignore_errors=True)
                note = f"{path} is damaged or gone, so the replay starts before it."
                if note not in self.notes:
                    self.notes.append(note)
                continue
            self.checkpoints[at], self.originals[at] = copy, path
            return at
        return at_hand

    def _train_leg(
        self, begin: int, end: int, save_at: int | None, examine: int | None, pdb: bool
    ) -> list[Findings]:
        launch = self._run.launch_of(begin + 1)
        processes = self._run.processes_for(launch)
        self._legs += 1
        folder = self._folder / f"leg-{self._legs}"
        folder.mkdir()
        (folder / "config.yaml").write_text(launch["config"], encoding="utf-8")
        if begin and begin not in self.checkpoints:
            raise RunError(f"{launch['script']} has saved no checkpoint at step {begin}.")
        checkpoint = str(self.checkpoints[begin]) if begin else None
        places = str(launch["script"]), str(folder), str(self.results), checkpoint
        is_compiled = bool(load_yaml(launch["config"])["train"]["compile"])
        task = Task(*places, end, save_at, examine, pdb, is_compiled, os.getpid())
        arguments = ["--config", str(folder / "config.yaml"), *layout_options(launch, processes)]
        arguments += ["--output_dir", escape(str(folder / "run")), "--log.level", "error"]
        if pdb:
            arguments += ["--train.timeout", "1000h"]  # The others wait for the one in pdb.
        statuses = run_processes(task, arguments, launch, processes)

        files = [folder / f"findings-{rank}.pt" for rank in range(processes)]
        if not all(file.exists() for file in files):
            raise _failure(task, statuses)
        self.history += read_history(folder / "run")
        self.record = read_record(folder / "run")
        self.checkpoints = store.by_step(folder / "run" / "checkpoints") | self.checkpoints
        return [torch.load(file, weights_only=True) for file in files]


def link_tree(source: Path, target: Path) -> None:
    """Copy a checkpoint, as hard links where that is possible. The source may be read-only."""
    target.mkdir(parents=True)
    for entry in source.iterdir():
        (link_tree if entry.is_dir() else link_or_copy)(entry.resolve(), target / entry.name)


def layout_options(launch: Launch, processes: int) -> list[str]:
    """The options with which that many processes, however they are started, compute as it did."""
    settings, options = load_yaml(launch["config"])["train"], []
    if launch["threads"] and not settings["threads"]:
        options += ["--train.threads", str(launch["threads"])]
    if processes != launch["processes"] and not settings["micro_batch_size"]:
        size = fit_micro_batch_size(None, settings["batch_size"], launch["processes"])
        options += ["--train.micro_batch_size", str(size)]
    return options


def run_processes(task: Task, arguments: list[str], launch: Launch, processes: int) -> list[int]:
    """Returns their exit statuses. torchrun would end all as soon as one has left its findings."""
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    environment |= launch["environment"]
    environment |= {"PYTHONDONTWRITEBYTECODE": "1", "WANDB_MODE": "disabled"}
    if processes > 1:
        environment |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
        with socket.create_server(("127.0.0.1", 0)) as free:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    command = [sys.executable, "-P", "-m", "trainlib.cli.replay.inside", json.dumps(asdict(task))]
    children: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(processes):
            if processes > 1:
                environment |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            with Path(task.folder, f"errors-{rank}.txt").open("wb") as errors:
                child = subprocess.Popen(
                    [*command, *arguments], cwd=launch["directory"], env=environment, stderr=errors
                )
            children.append(child)
        while None in (statuses := [child.poll() for child in children]) and not any(statuses):
            time.sleep(0.05)
        return [status or 0 for status in statuses]
    finally:
        for child in children:
            child.kill()
            child.wait()


def _failure(task: Task, statuses: list[int]) -> Exception:
    """Why the processes have left no findings."""
    rank = next((rank for rank, status in enumerate(statuses) if status), 0)
    status = statuses[rank]
    output = Path(task.folder, f"errors-{rank}.txt").read_text(errors="replace").strip()
    if status == 2:
        cause = output.rpartition("error: ")[2].removesuffix("To start anew, add --resume never.")
        return UserError(f"The run cannot be trained again: {cause.strip()}")
    return RunError(f"{task.script} ended with status {status} before the step.\n{output}".strip())
