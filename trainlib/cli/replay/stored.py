"""What a run's folder tells of how it was trained. The folder is only read."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError

from trainlib.checkpoint import store
from trainlib.config.reading import load_yaml, read_file
from trainlib.config.run_config import find_config
from trainlib.errors import UserError
from trainlib.recipe.importing import TEMPLATES, find_recipe
from trainlib.report.history import read_history
from trainlib.run.summary import Launch, before_step, diverged_at, read_record

_UNREADABLE = (OSError, ValueError, KeyError, SafetensorError)


class StoredRun:
    """`script` and `processes` take the place of those that the run has noted."""

    def __init__(self, folder: Path, script: Path | None, processes: int | None) -> None:
        if not folder.exists():
            raise UserError(f"There is no folder {folder}.")
        self.folder, self.record = folder, read_record(folder)
        if "settings" not in self.record:
            raise UserError(f"{folder} is not a run's folder: it has no summary and no checkpoint.")
        if script is not None and not script.is_file():
            raise UserError(f"There is no script {script}.")
        if processes is not None and processes < 1:
            raise UserError(f"--processes must be at least 1, not {processes}.")
        self._script, self._processes = script, processes
        self.history = read_history(folder)
        self.status: str = self.record["status"]
        self.diverged_at = diverged_at(self.record.get("error", ""))
        self.raised_at: int | None = None  # The step in or before which an exception ended it.
        if self.status == "failed" and self.diverged_at is None:
            self.raised_at = self.record["step"] + 1
        # In fp16, the loss scale skips updates as a matter of course.
        self.is_scaled = self.record["settings"].get("train.precision") == "fp16"
        self.last_step: int = max([self.record["step"], *(row["step"] for row in self.history)])
        self.launches: list[Launch] = self.record.get("launches") or [self._guess_launch()]

    def _guess_launch(self) -> Launch:
        """The first release noted no launches. Its checkpoints have each process's generators."""
        if (config := find_config(self.folder)) is None:
            raise UserError(f"{self.folder} has lost its config.yaml. Its command restores that.")
        settings = read_file(config)[0]
        settings = {k: v for k, v in settings.items() if k not in ("output_dir", "resume")}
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

    def launch_of(self, step: int) -> Launch:
        """The launch that made this step, with its script and directory as they are found now."""
        launch = (before_step(self.launches, step) or self.launches[:1])[-1].copy()
        directory = self._find_directory(launch)
        launch["script"] = str(self._find_script(launch, directory).absolute())
        launch["directory"] = str(directory)
        return launch

    def processes_for(self, launch: Launch) -> int:
        return self._processes or launch["processes"]

    def _find_directory(self, launch: Launch) -> Path:
        """Where the relative paths of the settings start. The project may have moved since."""
        noted = [Path(launch["directory"])] if launch["directory"] else []
        places = [*filter(Path.is_dir, noted), Path.cwd(), *self.folder.resolve().parents]
        recipe = load_yaml(launch["config"])["recipe"]
        for place in places:
            if find_recipe(recipe, place):
                return place
        return places[0]

    def _find_script(self, launch: Launch, directory: Path) -> Path:
        if self._script is not None:
            return self._script
        noted = Path(launch["script"] or shlex.split(self.record.get("command", "train.py"))[0])
        nearby = [directory / noted, directory / noted.name, Path(noted.name)]
        checksum = launch["code"].get("the training script")
        shipped = TEMPLATES / "train.py"
        for file in filter(Path.is_file, [*nearby, shipped]):
            if sha256(file.read_bytes()).hexdigest() == checksum:
                return file
        if launch["script"] is None and noted.name == shipped.name:
            nearby.append(shipped)  # The first release noted only the name.
        for file in filter(Path.is_file, nearby):
            return file
        raise UserError(f"The run was trained by {noted}, which is gone. Name it with --script.")

    def checkpoints(self) -> Iterator[tuple[int, Path]]:
        """Its own, and those of the run that it was forked from. They may be damaged."""
        yield from store.by_step(self.folder / "checkpoints").items()
        if not self.record.get("origin"):
            return
        origin = (self.folder.resolve() / self.record["origin"]).resolve()
        folders = (origin / "checkpoints", origin, origin.parent)
        for path in [origin, *(each for f in folders for each in store.by_step(f).values())]:
            with suppress(*_UNREADABLE):
                facts: dict[str, Any] = store.run_facts(path)
                step = facts["progress"]["step"]
                if "launches" not in facts:
                    is_ancestor = path == origin
                else:  # That run may have gone another way, or have been started anew.
                    is_ancestor = facts["launches"] == before_step(self.launches, step)
                if is_ancestor:
                    yield step, path
