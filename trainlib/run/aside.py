"""Move things out of a run's way, and never those that the command itself reads."""

import logging
import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import write_file, writing
from trainlib.checkpoint.store import by_step
from trainlib.config.fields import flatten, to_plain
from trainlib.config.schema import Config
from trainlib.errors import UserError, name_some
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")

# The run adds its own entries to these. They can be links, and can hold the user's files too.
_SHARED_FOLDERS = ("checkpoints", "analysis", "tensorboard")
_ONGOING = ("summary.json", "train.log", "metrics.jsonl", "best.safetensors", "profile.json")


def final_results(folder: Path) -> list[Path]:
    return [folder / "model.safetensors", folder / "export"]


def scores(folder: Path) -> list[Path]:
    """What modes eval and predict have made from the run's weights."""
    figures = [file for file in folder.glob("eval-*.json") if _begins_as_ours(file)]
    rows = list(folder.glob("predictions-*.jsonl"))
    folders = [file.with_suffix("") for file in rows if file.with_suffix("").is_dir()]
    return sorted([*figures, *rows, *folders])


def _begins_as_ours(file: Path) -> bool:
    return file.is_file() and file.read_bytes().startswith(b'{\n  "weights": ')


def after_step(folder: Path, step: int) -> list[Path]:
    """The later checkpoints and analyses, the newest first."""
    entries = (by_step(folder / kind).items() for kind in ("checkpoints", "analysis"))
    return [path for each in entries for at, path in reversed(each) if at > step]


def everything_of_a_run(folder: Path) -> list[Path]:
    files = [folder / name for name in _ONGOING]
    events = sorted(folder.glob("tensorboard/events.out.tfevents.*"))
    return [*files, *final_results(folder), *scores(folder), *events, *after_step(folder, -1)]


class Aside:
    """The next of the folders replaced/1, replaced/2, ... of a run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, list[str]()
        # What no run has left there is the user's, so that is named at any log level.
        self._level = logging.INFO if read_record(folder) else logging.WARNING
        homes = [folder, *(folder / name for name in _SHARED_FOLDERS)]
        self._within = next(
            within
            for number in count(1)
            if (within := Path("replaced", str(number)))
            and not any((home / within).exists() for home in homes)
        )

    def move(self, *paths: Path) -> None:
        for path in paths:
            if not path.exists() and not path.is_symlink():
                continue
            name = path.relative_to(self._folder)
            target = self._folder / self._within / name
            if path.parent != self._folder and path.parent.is_symlink():  # Stay on that disk.
                target = path.parent / self._within / path.name
                self._names.append(f"{name} (to {target.parent})")
            else:
                self._names.append(str(name))
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)

    def copy(self, *files: Path) -> None:
        for file in filter(Path.is_file, files):
            write_file(self._folder / self._within / file.name, file.read_bytes())
            self._names.append(file.name)

    def tell(self) -> None:
        if self._names:
            log.log(
                self._level,
                f"What this launch would have overwritten is now in "
                f"{self._folder / self._within}: {name_some(self._names, 20)}.",
            )


def check_links(folder: Path, record: Mapping[str, Any]) -> None:
    """With its checkpoints out of reach, a run would start over. A copy would prune another's."""
    for path in (folder / name for name in _SHARED_FOLDERS):
        if path.is_symlink() and not path.exists():
            raise UserError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount or make that "
                "folder, or remove the link."
            )
    own, other = folder / "checkpoints", Path(record.get("folder", folder))
    if other.resolve() != folder.resolve() and (other / own.name).resolve() == own.resolve():
        raise UserError(
            f"{own} leads to the checkpoints of the run in {other}, and this one would remove "
            "them. Replace the link with a copy of them."
        )


def check_inputs(cfg: Config, folder: Path, in_the_way: list[Path], *, is_new: bool) -> None:
    """Refuse a command that reads any of these, since it could not be run a second time."""
    inputs = flatten(to_plain(cfg)) | {"--config": [str(file) for file in cfg.source.files]}
    for key in ("output_dir", "resume", "eval.weights"):
        del inputs[key]
    if not is_new:
        del inputs["init_from"]
    taken = {place for path in in_the_way if path.exists() for place in _places(path)}
    for key, value in inputs.items():
        for text in value if isinstance(value, list) else [value]:
            if not is_a_path(text):
                continue
            places = _places(Path(text).expanduser())
            clashes = any(taken & {place, *place.parents} for place in places)
            if key == "init_from":  # Given a folder, it takes the weights inside.
                clashes |= any(places & _places(p) for p in (folder, folder / "checkpoints"))
            if clashes:
                raise UserError(
                    f"A run in {folder} would move {key} ({text}) aside, to write its own "
                    "files. Choose another --output_dir."
                )


def is_a_path(value: object) -> bool:
    """A setting can hold any text, and pathlib raises for some."""
    return isinstance(value, str) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _places(path: Path) -> set[Path]:
    """Where it stands, and if it is a link, where that leads."""
    return {path.absolute().parent.resolve() / path.name, path.resolve()}
