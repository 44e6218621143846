"""Which paths in a run's folder belong to the run, and whether a launch may write there."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainlib.checkpoint.resume_check import RECORD_FILE
from trainlib.checkpoint.store import by_step
from trainlib.config.fields import flatten, to_plain
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.run.summary import Record

# The run adds its own entries to these. They can be links, and can hold the user's files too.
LINKABLE_FOLDERS = ("checkpoints", "analysis", "tensorboard")
_WRITTEN_IN_TRAINING = (
    "summary.json",
    "train.log",
    "metrics.jsonl",
    "best.safetensors",
    "profile.json",
    RECORD_FILE,
)


def is_used(path: Path) -> bool:
    """Return whether the path is a file, or a folder with anything in it that is not hidden."""
    return path.is_file() or any(path.glob("[!.]*"))


def final_results(folder: Path) -> list[Path]:
    """Return the paths that a run writes as it finishes."""
    return [folder / "model.safetensors", folder / "export"]


def eval_results(folder: Path) -> list[Path]:
    """Return the files and folders that the modes eval and predict have written."""
    found = [
        file
        for file in [*folder.glob("eval-*.json"), *folder.glob("predictions-*.json")]
        # The user may have files of such names too. Ours all begin with this key.
        if file.is_file() and file.read_bytes().startswith(b'{\n  "weights": ')
    ]
    for file in folder.glob("predictions-*.jsonl"):
        found.append(file)
        if file.with_suffix("").is_dir():  # The recipe's `predictions_folder`.
            found.append(file.with_suffix(""))
    return sorted(found)


def after_step(folder: Path, step: int) -> list[Path]:
    """Return the checkpoints and analyses of later steps, the newest first."""
    found = []
    for name in ("checkpoints", "analysis"):
        found += [path for at, path in reversed(by_step(folder / name).items()) if at > step]
    return found


def everything_of_a_run(folder: Path) -> list[Path]:
    """Return all that a new run in this folder would replace, apart from its config and code."""
    files = [folder / name for name in _WRITTEN_IN_TRAINING]
    events = sorted(folder.glob("tensorboard/events.out.tfevents.*"))
    return [*files, *final_results(folder), *eval_results(folder), *events, *after_step(folder, -1)]


def check_links(folder: Path, record: Record) -> None:
    """Refuse a broken link, and a copied link that leads to another run's checkpoints."""
    for name in LINKABLE_FOLDERS:
        path = folder / name
        if path.is_symlink() and not path.exists():  # Without its checkpoints, it would start over.
            raise UserError(
                f"{path} is a link to {path.readlink()}, which does not exist. Mount or make that "
                "folder, or remove the link."
            )
    recorded_folder = Path(record.get("folder", folder))
    if recorded_folder.resolve() == folder.resolve():
        return
    # This run was moved or copied. It is a copy if the same checkpoints belong to a run in the
    # recorded folder, or to one beside that with an older link: the original, under a new name.
    own = folder / "checkpoints"
    for other in recorded_folder.parent.glob("*/checkpoints"):
        is_older = own.is_symlink() and other.lstat().st_ctime < own.lstat().st_ctime
        if other.resolve() == own.resolve() and (other.parent == recorded_folder or is_older):
            raise UserError(
                f"{own} leads to the checkpoints of the run in {other.parent}, and this one would "
                "write among them. Replace the link with a copy of them."
            )


def check_inputs(cfg: Config, folder: Path, to_replace: list[Path], *, is_new: bool) -> None:
    """Refuse a command that reads a path which it would back up, since it could not be repeated.

    `is_new` says that it starts from no checkpoint, and so reads `init_from`.
    """
    inputs = flatten(to_plain(cfg))
    inputs["--config"] = [str(file) for file in cfg.source.files]
    for key in ("output_dir", "resume", "eval.weights"):
        del inputs[key]
    if not is_new:
        del inputs["init_from"]
    replaced = _locations(filter(Path.exists, to_replace))
    for key, value in inputs.items():
        for text in filter(is_a_path, as_list(value)):
            locations = _locations([Path(text).expanduser()])
            is_replaced = any(replaced & {each, *each.parents} for each in locations)
            if key == "init_from" and locations & _locations([folder, folder / "checkpoints"]):
                is_replaced = True  # Given a folder, it takes the weights inside.
            if is_replaced:
                raise UserError(
                    f"A run in {folder} would move {key} ({text}) to replaced/, to write its own "
                    "files. Choose another --output_dir."
                )


def as_list(value: Any) -> list[Any]:
    """Return a setting's items if it is a list, and otherwise the setting as the only item."""
    return value if isinstance(value, list) else [value]


def is_a_path(value: object) -> bool:
    """Return whether a setting's value names an existing path."""
    # A setting can hold any text, and pathlib raises for some.
    return isinstance(value, str) and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111


def _locations(paths: Iterable[Path]) -> set[Path]:
    """Return the paths' absolute forms. A link has two: where it lies, and where it leads."""
    found = set()
    for path in paths:
        found |= {path.absolute().parent.resolve() / path.name, path.resolve()}
    return found
