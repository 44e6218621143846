"""Train some of a run's steps again, in a scratch folder, with the run's own script."""

import os
import shutil
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainlib.checkpoint import store
from trainlib.checkpoint.files import link_or_copy
from trainlib.cli.replay.examination import Task
from trainlib.cli.replay.inside import Replay
from trainlib.cli.replay.stored import StoredRun
from trainlib.cli.trial import Findings, Trial
from trainlib.config.fields import escape
from trainlib.config.reading import load_yaml
from trainlib.data.build import fit_micro_batch_size
from trainlib.errors import RunError, UserError
from trainlib.report.history import read_history
from trainlib.run.summary import VARIABLES, Launch, read_record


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
        is_compiled = bool(load_yaml(launch["config"])["train"]["compile"])
        task = Task(self.results, checkpoint, end, save_at, examine, pdb, is_compiled)
        arguments = ["--config", str(folder / "config.yaml"), *layout_options(launch, processes)]
        arguments += ["--output_dir", escape(str(folder / "run")), "--log.level", "error"]
        if pdb:
            arguments += ["--train.timeout", "1000h"]  # The others wait for the one in pdb.
        environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        script, directory = Path(str(launch["script"])), Path(str(launch["directory"]))
        trial = Trial(Replay(task), script, arguments, folder, processes, directory)
        trial.environment = environment | launch["environment"]
        try:
            findings = trial.run()
        except UserError as error:
            cause = str(error).removesuffix("To start anew, add --resume never.").strip()
            raise UserError(f"The run cannot be trained again: {cause}") from None
        self.history += read_history(folder / "run")
        self.record = read_record(folder / "run")
        self.checkpoints = store.by_step(folder / "run" / "checkpoints") | self.checkpoints
        return findings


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
