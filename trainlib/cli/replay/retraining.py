"""Train some steps of a stored run again, in a scratch folder, as its own launches did."""

import json
import math
import os
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from trainlib import modules
from trainlib.checkpoint import store
from trainlib.checkpoint.files import link_or_copy
from trainlib.cli.replay.watcher import ReplayWatcher, StepInspector
from trainlib.cli.trial import Findings, Trial
from trainlib.config.reading import load_yaml, read_file
from trainlib.config.run_config import find_config
from trainlib.data.build import fit_micro_batch_size
from trainlib.errors import RunError, UserError
from trainlib.loop.meters import Means
from trainlib.recipe.importing import TEMPLATES
from trainlib.report.history import read_history
from trainlib.run.stored_code import Project, find_project
from trainlib.run.summary import VARIABLES, Launch, before_step, read_record

_UNREADABLE = (OSError, ValueError, KeyError, SafetensorError)


class Retrainer:
    """Runs trials of the run's script, and collects what they save, log and find."""

    def __init__(self, run: "StoredRun", scratch: Path, *, pdb: bool) -> None:
        self._run = run
        self._scratch = scratch
        self._pdb = pdb
        self.checkpoints: dict[int, Path] = {}  # In the scratch folder: copies, and new ones.
        self.originals: list[Path] = []  # The checkpoints that were copied, and proved intact.
        self.history: list[dict[str, Any]] = []
        self.metrics: dict[int, dict[str, float]] = {}  # Each step's loss and grad_norm.
        self.overflows: dict[int, list[str]] = {}  # The weights that are not finite after a step.
        self.notes: list[str] = []
        # These are of the latest trial.
        self.folder: Path
        self.findings: list[Findings]

    @property
    def has_inspected(self) -> bool:
        return all("micro_batches" in each for each in self.findings)

    @property
    def ending(self) -> Findings:
        """The findings of the process that failed first. The others only lost their connection."""
        return min(self.findings, key=lambda each: (not each["error"], each["ended_at"]))

    def inspect(self, step: int) -> None:
        """Inspect this step, and train on to the next logged row, so as to compare with it."""
        run = self._run
        rows = (row["step"] for row in run.history if row["step"] >= step and "train/loss" in row)
        later_launches = (each["step"] for each in run.launches if each["step"] >= step)
        self.train(range(step, min([next(rows, step), *later_launches]) + 1), inspect_first=True)

    def train(self, steps: range, *, inspect_first: bool = False) -> None:
        """Train these steps and those that lead up to them, with one trial for each launch."""
        first, last = steps[0], steps[-1]
        start = self._copy_checkpoint_before(first)
        origin = f"the checkpoint of step {start}" if start else "the start"
        print(f"Training from {origin} to step {last}...", flush=True)
        relaunches = [each["step"] for each in self._run.launches if start < each["step"] < last]
        for begin, end in pairwise([start, *relaunches, last]):
            if begin and begin not in self.checkpoints:
                raise RunError(f"The run's script has saved no checkpoint at step {begin}.")
            checkpoint = self.checkpoints[begin] if begin else None
            if end < last:
                watcher = ReplayWatcher(checkpoint, end, save_at=end)
            elif inspect_first:
                watcher = StepInspector(checkpoint, end, step=first, pdb=self._pdb)
            else:  # One of these steps will be inspected next, so it saves just before them.
                watcher = ReplayWatcher(checkpoint, end, save_at=first - 1 or None)
            self._run_trial(self._run.launch_of(begin + 1), watcher)
            if self.ending["error"]:
                break

    def _copy_checkpoint_before(self, step: int) -> int:
        """Return the step of the newest intact checkpoint before that one, or 0.

        It is copied before it is verified, since a live run may prune it.
        """
        at_hand = max((at for at in self.checkpoints if at < step), default=0)
        for at, path in sorted(self._run.checkpoints(), key=lambda found: -found[0]):
            if not at_hand < at < step:
                continue
            copy = self._scratch / "checkpoints" / store.checkpoint_name(at)
            try:
                link_or_copy(path, copy)
                store.verify(copy)
            except (OSError, store.DamagedCheckpoint):
                shutil.rmtree(copy, ignore_errors=True)
                self.notes.append(f"{path} is damaged or gone, so the replay starts before it.")
            else:
                self.checkpoints[at] = copy
                self.originals.append(path)
                return at
        return at_hand

    def _run_trial(self, launch: Launch, watcher: ReplayWatcher) -> None:
        """Run the script as that launch did, in a new folder, and collect the results."""
        self.folder = folder = Path(tempfile.mkdtemp(dir=self._scratch))
        config = folder / "config.yaml"
        config.write_text(launch["config"], encoding="utf-8")
        arguments = ["--config", str(config), "--log.level", "error"]
        arguments += self._run.layout_options(launch)
        if self._pdb:
            arguments += ["--train.timeout", "1000h"]  # The others wait for the one in pdb.
        project = self._run.project_of(launch)
        environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        environment |= launch["environment"]
        environment[modules.VARIABLE] = json.dumps(project.modules)
        trial = Trial(
            watcher,
            script=project.script or Path(str(launch["script"])),
            arguments=arguments,
            folder=folder,
            processes=self._run.processes(launch),
            directory=project.home,
            environment=environment,
            import_from=[*project.folders, project.home],
        )
        try:
            self.findings = trial.run()
        except UserError as error:
            raise UserError(f"The run cannot be trained again. Its script says: {error}") from None

        self.history += read_history(folder / "run")
        self.checkpoints = store.by_step(folder / "run" / "checkpoints") | self.checkpoints
        means: defaultdict[int, Means] = defaultdict(Means)  # For each step, over the processes.
        for findings in self.findings:
            self.overflows |= findings["overflows"]
            for step, metrics in findings["metrics"].items():
                items = metrics.pop("items")
                means[step].add(metrics, items)
                self.metrics[step] = means[step].read()


class StoredRun:
    """What a run's folder tells of how it was trained. The folder is only read.

    `script` and `processes` take the place of those that the run has recorded.
    """

    def __init__(self, folder: Path, script: Path | None, processes: int | None) -> None:
        self.folder = folder
        self.record = read_record(folder)
        if "settings" not in self.record:
            raise UserError(f"{folder} is not a run's folder: it has no summary and no checkpoint.")
        if script is not None and not script.is_file():
            raise UserError(f"There is no script {script}.")
        if processes is not None and processes < 1:
            raise UserError(f"--processes must be at least 1, not {processes}.")
        self._script = script
        self._processes = processes
        self.history = read_history(folder)
        self.status: str = self.record["status"]
        self.error: str | None = self.record.get("error")
        self.diverged_at: int | None = self.record.get("diverged_at")
        # In fp16, the loss scale skips updates as a matter of course.
        self.is_fp16 = self.record["settings"].get("train.precision") == "fp16"
        self.launches: list[Launch] = self.record.get("launches") or [self._guess_launch()]
        self.last_step = math.inf  # A live or a killed run may be past what it has recorded.
        if self.status in ("finished", "interrupted", "failed"):
            self.last_step = self.record["step"]
        if self.status == "failed" and not (self.diverged_at or self.record.get("failed_in_job")):
            self.last_step += 1  # The step that raised is not counted in the record.

    def launch_of(self, step: int) -> Launch:
        """Return the launch that made this step, with its script and directory as they are now."""
        launch = (before_step(self.launches, step) or self.launches[:1])[-1].copy()
        project = self.project_of(launch)
        launch["script"] = str((self._script or self._find_script(launch, project)).absolute())
        launch["directory"] = str(project.home)
        launch["environment"] = {k: v for k, v in launch["environment"].items() if k in VARIABLES}
        return launch

    def project_of(self, launch: Launch) -> Project:
        metadata = {"folder": self.record.get("folder"), **launch}
        metadata["recipe"] = load_yaml(launch["config"])["recipe"]
        project = find_project(self.folder.resolve(), metadata, to_score=False)
        if self._script:
            project.script = self._script.absolute()
        return project

    def processes(self, launch: Launch) -> int:
        return self._processes or launch["processes"]

    def layout_options(self, launch: Launch) -> list[str]:
        """Return the options that give the replay the launch's threads and micro-batches."""
        settings = load_yaml(launch["config"])["train"]
        options = []
        if launch["threads"] and not settings["threads"]:
            options += ["--train.threads", str(launch["threads"])]
        if self.processes(launch) != launch["processes"] and not settings["micro_batch_size"]:
            size = fit_micro_batch_size(None, settings["batch_size"], launch["processes"])
            options += ["--train.micro_batch_size", str(size)]
        return options

    def checkpoints(self) -> Iterator[tuple[int, Path]]:
        """Yield the run's checkpoints, and those of the run it was forked from, damaged or not."""
        yield from store.by_step(self.folder / "checkpoints").items()
        if not self.record.get("origin"):
            return
        origin = (self.folder.resolve() / self.record["origin"]).resolve()
        folders = (origin / "checkpoints", origin, origin.parent)
        for path in [origin, *(each for f in folders for each in store.by_step(f).values())]:
            with suppress(*_UNREADABLE):
                metadata: dict[str, Any] = store.run_metadata(path)
                step = metadata["progress"]["step"]
                if "launches" not in metadata:
                    is_ancestor = path == origin
                else:  # That run may have gone another way, or have started over.
                    is_ancestor = metadata["launches"] == before_step(self.launches, step)
                if is_ancestor:
                    yield step, path

    def _find_script(self, launch: Launch, project: Project) -> Path:
        recorded = Path(launch["script"] or shlex.split(self.record.get("command", "train.py"))[0])
        files = [project.home / recorded, project.home / recorded.name]
        if project.script:
            files.append(project.script)
        if launch["script"] is None:  # The first release recorded only the name.
            files.append(TEMPLATES / recorded.name)
        for file in filter(Path.is_file, files):
            return file
        raise UserError(f"The run was trained by {recorded}, which is gone. Name it with --script.")

    def _guess_launch(self) -> Launch:
        """The first release recorded no launches. Its checkpoints show how many processes ran."""
        config = find_config(self.folder)
        if config is None:
            raise UserError(f"{self.folder} has lost its config.yaml. Its command restores that.")
        settings = read_file(config)[0]
        settings.pop("output_dir", None)
        settings.pop("resume", None)
        processes = 1
        for checkpoint in store.by_step(self.folder / "checkpoints").values():
            with suppress(*_UNREADABLE):
                processes = len(store.read_state(checkpoint, "_generators"))
        return Launch(
            step=0,
            script=None,
            directory=None,
            processes=processes,
            threads=None,
            environment={},
            code=self.record.get("code", {}),
            config=yaml.safe_dump(settings, allow_unicode=True, sort_keys=False),
        )
