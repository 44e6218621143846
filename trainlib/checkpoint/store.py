"""Checkpoint folders on disk: write, verify, read, find and prune them.

A checkpoint holds one state for each saved object, in these files:

    manifest.json        The size and checksum of every other file that the save wrote.
    state.json           Each state as a JSON tree, which names its tensors. See encoding.py.
    <name>.safetensors   The tensors of the state with that name.
    shards/              The tensors that FSDP has spread over the processes, if there are any.

Files that the manifest does not list are the user's, and are never deleted or overwritten.
"""

import json
import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainlib.checkpoint.encoding import decode
from trainlib.checkpoint.files import (
    beside,
    fingerprint,
    link_or_copy,
    remove,
    removing,
    replacing,
    surviving,
)
from trainlib.checkpoint.shards import read_shards
from trainlib.errors import RunError, UserError

log = logging.getLogger("trainlib")

# Version 2 lets states refer to tensors in other files. Version 3 adds a state named "changes".
FORMAT_VERSION = 3
WEIGHTS_VERSION = 1  # The version of a stand-alone weights file.

MANIFEST = "manifest.json"
STATE = "state.json"
SHARDS = "shards"

# Our own entries in state.json. No object's name starts with "_", so these never clash with one.
EXTRA = "_extra"
_SHARED = "_shared"

# The names of the temporary folders that stay behind when a save or a prune is killed.
_LEFTOVER = r"\.step-\d+\.(partial|shards|trainlib-old)|\.\.step-\d+\.(trainlib-)?old\.partial"

# Whether each checkpoint that this process has written or verified is intact, by `_stat_hash`.
_intact_cache: dict[int, bool] = {}


@dataclass
class Shared:
    """The parts of a checkpoint that need no writing, because they are stored already.

    Attributes:
        references: `references[name][key]` is `[other_name, other_key]` if that tensor of the state
            `name` is stored only once in this checkpoint, as a tensor of the state `other_name`.
        contents: By state name, a description of its file. A later save compares it with what it
            is about to write, and links to this file if they match.
        links: The files of earlier checkpoints to link to, each with its fingerprint.
    """

    references: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    contents: dict[str, Any] = field(default_factory=dict)
    links: list[tuple[Path, dict[str, Any]]] = field(default_factory=list)


class DamagedCheckpoint(RunError):
    """A file of a checkpoint is missing, or is not as it was written."""


# Writing


def write_checkpoint(
    folder: Path,
    trees: dict[str, Any],
    tensors: dict[str, dict[str, Tensor]],
    shards: Path | None,
    shared: Shared,
) -> None:
    """Write a checkpoint folder atomically, in place of an earlier checkpoint of that name.

    Args:
        folder: The checkpoint's folder. It is refused if it holds visible files of the user's.
        trees: Each state's JSON tree, by the state's name.
        tensors: Each state's tensors, by the state's name.
        shards: A folder to move in, where the processes have already written their FSDP shards.
        shared: What to store as a reference or a hard link.
    """
    ours = _written_names(folder)
    # With an unreadable manifest, this file shows that it is our checkpoint and not another tool's.
    if not ours and (folder / "_generators.safetensors").exists():
        ours = {MANIFEST, STATE, SHARDS, *(f"{name}.safetensors" for name in trees)}
    users_names = _entry_names(folder) - ours
    if folder.is_file() or any(not name.startswith(".") for name in users_names):
        raise UserError(f"{folder} holds other things than a checkpoint. Choose another folder.")

    with replacing(folder, folder=True) as scratch:
        if shards:
            shards.rename(scratch / SHARDS)
        for name, state_tensors in tensors.items():
            # This mark lets `load_weights` refuse the file if it is copied out of its checkpoint.
            is_partial = name in shared.references
            # A state whose tensors are all in the shards or in other states still gets an empty
            # file, because the path of that file is how `load_weights` is told which state to read.
            if state_tensors or shards or is_partial:
                metadata = {"is_partial": True} if is_partial else None
                write_tensors(scratch / f"{name}.safetensors", state_tensors, metadata)

        fingerprints = {}
        for file, known_fingerprint in shared.links:
            link_or_copy(file, scratch / file.name)
            fingerprints[file.name] = known_fingerprint

        if shared.references or shared.contents:
            trees = trees | {
                _SHARED: {"references": shared.references, "contents": shared.contents}
            }
        (scratch / STATE).write_text(json.dumps(trees, allow_nan=False))

        for file in sorted(scratch.rglob("*")):
            relative_path = file.relative_to(scratch).as_posix()
            if file.is_file() and relative_path not in fingerprints:
                fingerprints[relative_path] = fingerprint(file)
        manifest = {"format_version": FORMAT_VERSION, "files": fingerprints}
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2))

        # Hidden files, such as .DS_Store, do not block a save. They move to the new checkpoint.
        for hidden in surviving(folder).glob(".*"):
            link_or_copy(hidden, scratch / hidden.name)
    _intact_cache[_stat_hash(folder)] = True


def write_tensors(
    file: Path, tensors: dict[str, Tensor], metadata: dict[str, Any] | None = None
) -> None:
    """Write a safetensors file, with `metadata` as JSON. A disk error is raised as an OSError."""
    # safetensors leaves the mode 0600, so we first find out which mode the umask gives a new file.
    file.touch()
    mode = file.stat().st_mode
    try:
        # All metadata go under one key, because safetensors writes several in a random order.
        save_file(tensors, file, {"trainlib": json.dumps(metadata)} if metadata else None)
    except SafetensorError as error:
        match = re.search(r"os error (\d+)", str(error))
        if not match:
            raise
        code = int(match[1])
        raise OSError(code, os.strerror(code)) from None
    file.chmod(mode)


def _entry_names(folder: Path) -> set[str]:
    """Return the names of the files and folders in a folder, or none if it does not exist."""
    return set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208


def _written_names(folder: Path) -> set[str]:
    """Return the top-level names that a save wrote, or none if the manifest is unreadable."""
    try:
        return {MANIFEST, *(path.partition("/")[0] for path in read_manifest(folder))}
    except (OSError, ValueError, KeyError, TypeError):
        return set()


# Verifying


def verify(folder: Path) -> None:
    """Read a whole checkpoint, and raise DamagedCheckpoint unless every file is as it was written.

    A file that cannot be read, such as for a missing permission, raises a plain RunError. That is
    no sign of damage, so the caller should not fall back to an older checkpoint.
    """
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_version(manifest["format_version"], folder)
        fingerprints = manifest["files"]
        for name in sorted({STATE, *fingerprints}):  # A manifest without STATE is a KeyError.
            problem = mismatch(inside(folder, name), fingerprints[name])
            if problem:
                break
        _intact_cache[_stat_hash(folder)] = not problem
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        problem = f"{MANIFEST} is missing or unreadable"
    except OSError as error:
        if not folder.exists():  # NFS raises such an error when another machine has pruned it.
            raise DamagedCheckpoint(f"The checkpoint {folder} is gone.") from None
        raise RunError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if problem:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {problem}.")


def is_intact(folder: Path) -> bool:
    """Return whether a checkpoint is undamaged. It is read only if it is new or has changed."""
    try:
        key = _stat_hash(folder)
        if key not in _intact_cache:
            verify(folder)
        return _intact_cache.get(key, True)
    except (RunError, OSError):
        return False


def mismatch(file: Path, expected: dict[str, Any]) -> str | None:
    """Return a phrase that says how a file differs from its fingerprint, or None if it matches."""
    if not file.is_file():
        return f"{file.name} is missing"
    size = file.stat().st_size
    if size != expected["bytes"]:
        return f"{file.name} has {size} bytes instead of {expected['bytes']}"
    return None if fingerprint(file) == expected else f"{file.name} fails its checksum"


def check_version(version: int, path: Path) -> None:
    """Raise UserError if `path` was written in a format that is newer than this trainlib."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this trainlib reads up to "
            f"{FORMAT_VERSION}. Upgrade trainlib."
        )


def inside(folder: Path, name: str) -> Path:
    """Return `folder / name`, or raise UserError if the name leads out of the folder.

    Use it for a name that was read from a stored file, which anyone may have written.
    """
    path = Path(name)
    if path.anchor or ".." in path.parts:
        raise UserError(f"{folder} names a file outside itself, which is not allowed: {name!r}.")
    return folder / name


def _stat_hash(folder: Path) -> int:
    """Return a number that changes when a file in the folder is written, added or removed."""
    stats = map(Path.lstat, folder.rglob("*"))
    return hash(frozenset((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))


# Reading


def read_state(folder: Path, name: str) -> Any:
    """Return the state that was saved under this name. The caller verifies the checkpoint first."""
    trees = _read_trees(folder)
    references = trees.get(_SHARED, {}).get("references", {}).get(name, {})
    tensors = _read_tensors(folder, name) | read_shards(folder / SHARDS, name)

    # References within this state come last, because a tied weight may refer to a key that is
    # itself a reference to another state.
    other_states = {source for source, _ in references.values()} - {name}
    for state_name in [*other_states, name]:
        available = tensors if state_name == name else _read_tensors(folder, state_name)
        for key, (source, source_key) in references.items():
            if source == state_name:
                tensors[key] = available[source_key]
    return decode(trees[name], tensors)


def run_metadata(folder: Path) -> dict[str, Any]:
    """Return the metadata that the saver put under `extra["trainlib"]`, or {} if there are none.

    train.py keeps its bookkeeping there, such as its step and its output folder. A checkpoint that
    a custom loop wrote with `save_state` normally has no such key.
    """
    extra = read_state(folder, EXTRA)
    return dict(extra.get("trainlib", {})) if isinstance(extra, dict) else {}


def stored_names(folder: Path) -> list[str]:
    """Return the names of all states in a checkpoint, including our own that start with "_"."""
    return list(_read_trees(folder))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return the fingerprint of each file of a checkpoint, by its relative path."""
    return dict(json.loads((folder / MANIFEST).read_bytes())["files"])


def read_sharing(folder: Path) -> dict[str, Any]:
    """Return the "references" and "contents" of the checkpoint's `Shared`, or {} if it has none."""
    return dict(_read_trees(folder).get(_SHARED, {}))


def _read_trees(folder: Path) -> Any:
    """Return the content of state.json: each state's JSON tree, by its name."""
    return json.loads((folder / STATE).read_bytes())


def _read_tensors(folder: Path, name: str) -> dict[str, Tensor]:
    """Return the tensors in a state's own file. A state without tensors has no file."""
    file = inside(folder, f"{name}.safetensors")
    return load_file(file) if file.exists() else {}


# Finding


def find_checkpoint(folder: str | Path) -> Path | None:
    """Return the newest undamaged checkpoint, or None if there is no checkpoint at all.

    Damaged ones are skipped with a warning. If all are damaged, it raises `RunError`, so that
    training never starts over unnoticed.

    Args:
        folder: A folder of `step-N` checkpoints, a run's folder that has those in `checkpoints/`,
            or a checkpoint itself.
    """
    folder = surviving(Path(folder).expanduser())
    checkpoints = by_step(folder / "checkpoints") or by_step(folder)
    if not checkpoints:
        if not is_checkpoint(folder):
            return None
        verify(folder)
        return folder

    for checkpoint in reversed(checkpoints.values()):
        try:
            verify(checkpoint)
            return checkpoint
        except DamagedCheckpoint as error:
            if not os.path.lexists(checkpoint):
                # A process that is still training has just pruned it, so there is a newer one.
                return find_checkpoint(folder)
            log.warning(error)
    raise RunError(
        f"No checkpoint in {folder} is intact. Restore one from a backup, or start over: "
        "in another folder, or with --resume never if you train with train.py."
    )


def by_step(parent: Path) -> dict[int, Path]:
    """Return the `step-N` entries of a folder by their step, oldest first."""
    found = {}
    for name in _entry_names(parent):
        # The second form is the backup of a checkpoint that was being replaced. See `surviving`.
        match = re.fullmatch(r"(step-\d+)|\.(step-\d+)\.(?:trainlib-)?old", name)
        if match:
            path = parent / (match[1] or match[2])
            found[step_of(path)] = surviving(path)
    return dict(sorted(found.items()))


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder looks like a checkpoint, even a damaged one."""
    return (folder / MANIFEST).is_file() or (folder / STATE).is_file()


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


# Pruning


def prune(parent: Path, keep: int | None) -> None:
    """Delete the checkpoints that are older than the newest `keep` intact ones. None keeps all.

    It also deletes the temporary folders that killed saves and prunes have left in `parent`.
    """
    checkpoints = by_step(parent).values()
    if keep:
        intact_count = 0
        for checkpoint in reversed(checkpoints):
            if intact_count < keep:
                intact_count += is_intact(checkpoint)
            else:
                with removing(checkpoint):
                    _delete(checkpoint)
    for entry in parent.glob(".*"):
        # A backup is among the checkpoints if it is the only copy of its step.
        if re.fullmatch(_LEFTOVER, entry.name) and entry not in checkpoints:
            with removing(entry):
                remove(entry)


def _delete(checkpoint: Path) -> None:
    """Delete the files that a save wrote. If there are others, the folder stays with those."""
    ours = _written_names(checkpoint)
    if not ours or checkpoint.is_symlink() or _belongs_to_another_run(checkpoint):
        return
    present = _entry_names(checkpoint)
    if present <= ours:
        # One rename hides it, so it is never seen half deleted. `prune` removes it as a leftover.
        leftover = beside(checkpoint, "partial")
        remove(leftover)
        checkpoint.rename(leftover)
    else:
        # The manifest goes last, so that after a kill the next prune still knows which are ours.
        for name in sorted(present & ours, key=lambda name: name == MANIFEST):
            remove(checkpoint / name)


def _belongs_to_another_run(checkpoint: Path) -> bool:
    """Return whether a checkpoint is another training's, which we only see through a symlink.

    Say that `a/checkpoints` is a symlink to a large disk, and `a` is copied to `b`. Then both see
    the same checkpoints, and pruning in `b` must not delete those of `a`. Such a checkpoint is
    older than the symlink in `b`, and its metadata name `a` as the output folder. If `a` is only
    renamed, its symlink keeps its age, so it can still prune what it has saved.
    """
    link = checkpoint.parent
    # It is ours if there is no symlink, or if it was saved after the symlink was made.
    if not link.is_symlink() or link.lstat().st_ctime < checkpoint.stat().st_mtime:
        return False
    if not is_intact(checkpoint):  # Its metadata cannot be trusted, so it stays.
        return True
    saved_by = run_metadata(checkpoint).get("folder")
    return saved_by not in (None, str(link.parent.resolve()))
