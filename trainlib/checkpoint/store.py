"""Checkpoint folders on disk: write, verify, find and prune them.

A checkpoint's manifest says which files a save wrote. No others are ever deleted or overwritten.
"""

import json
import logging
import os
import re
from contextlib import suppress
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

# Version 2 lets states refer to tensors in other files. Version 3 has "changes".
FORMAT_VERSION, WEIGHTS_VERSION = 3, 1
MANIFEST, STATE, SHARDS = "manifest.json", "state.json", "shards"
# Object names start with a letter, so these never clash with one.
EXTRA, _SHARED = "_extra", "_shared"
# What a kill leaves of a save or a prune.
_LEFTOVER = r"\.step-\d+\.(partial|shards|trainlib-old)|\.\.step-\d+\.(trainlib-)?old\.partial"

# For each checkpoint that this process has written or verified, by its `_stamp`: is it intact?
_verdicts: dict[int, bool] = {}

# For each object and key of a tensor that is stored elsewhere: the object and key that have it.
References = dict[str, dict[str, list[str]]]


@dataclass
class Shared:
    """What a checkpoint does not write itself. See sharing.py."""

    references: References = field(default_factory=dict)
    contents: dict[str, Any] = field(default_factory=dict)  # Of files that later ones may link to.
    links: dict[str, tuple[Path, Any]] = field(default_factory=dict)  # Files, with fingerprints.


class DamagedCheckpoint(RunError):
    pass


def write_tensors(file: Path, tensors: dict[str, Tensor], metadata: Any = None) -> None:
    file.touch()
    mode = file.stat().st_mode  # What the umask allows. safetensors would leave 0600.
    try:
        # Under one key, because safetensors writes several in a random order.
        save_file(tensors, file, None if metadata is None else {"trainlib": json.dumps(metadata)})
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
        raise
    file.chmod(mode)


def write_checkpoint(
    folder: Path,
    trees: dict[str, Any],
    tensors: dict[str, dict[str, Tensor]],
    shards: Path | None,
    shared: Shared,
) -> None:
    """Each state's tensors go to `<name>.safetensors`, and its tree to state.json.

    `shards` is where the processes have written their parts. It is moved in.
    """
    own = _written_names(folder)
    if not own and (folder / "_generators.safetensors").exists():  # Ours, with a damaged manifest.
        own = {MANIFEST, STATE, SHARDS, *(f"{name}.safetensors" for name in trees)}
    if folder.is_file() or any(name[0] != "." for name in _names(folder) - own):
        raise UserError(f"{folder} holds other things than a checkpoint. Choose another folder.")
    with replacing(folder, folder=True) as scratch:
        if shards is not None:
            shards.rename(scratch / SHARDS)
        for name, named in tensors.items():
            # An empty file too, where its object has tensors elsewhere and is named by that file.
            if named or shards is not None or name in shared.references:
                metadata = {"is_partial": True} if name in shared.references else None
                write_tensors(scratch / f"{name}.safetensors", named, metadata)
        files = {}
        for file, checksum in shared.links.values():
            link_or_copy(file, scratch / file.name)
            files[file.name] = checksum
        if shared.references or shared.contents:
            trees = trees | {
                _SHARED: {"references": shared.references, "contents": shared.contents}
            }
        (scratch / STATE).write_text(json.dumps(trees, allow_nan=False))
        for file in filter(Path.is_file, sorted(scratch.rglob("*"))):
            path = file.relative_to(scratch).as_posix()
            if path not in files:
                files[path] = fingerprint(file)
        manifest = {"format_version": FORMAT_VERSION, "files": files}
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2))
        for hidden in surviving(folder).glob(".*"):  # Such as .DS_Store. They stop no save.
            link_or_copy(hidden, scratch / hidden.name)
    _verdicts[_stamp(folder)] = True


def _names(folder: Path) -> set[str]:
    return {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()


def _written_names(folder: Path) -> set[str]:
    """Return the names that a save wrote in a folder, or none if its manifest is unreadable."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return {MANIFEST, *(path.partition("/")[0] for path in read_manifest(folder))}
    return set()


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this trainlib reads up to "
            f"{FORMAT_VERSION}. Upgrade trainlib."
        )


def inside(folder: Path, name: str) -> Path:
    """The file with a name that was read from the folder, which anyone may have written."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise UserError(f"{folder} names a file outside itself, which no run does: {name!r}.")
    return folder / name


def mismatch(file: Path, expected: dict[str, Any]) -> str | None:
    """How a file differs from its fingerprint."""
    if not file.is_file():
        return f"{file.name} is missing"
    if (size := file.stat().st_size) != expected["bytes"]:
        return f"{file.name} has {size} bytes instead of {expected['bytes']}"
    return None if fingerprint(file) == expected else f"{file.name} fails its checksum"


def verify(folder: Path) -> None:
    """Raise DamagedCheckpoint unless every file is as it was written."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_version(manifest["format_version"], folder)
        files = {STATE: manifest["files"][STATE], **manifest["files"]}
        faults = [fault for name in files if (fault := mismatch(inside(folder, name), files[name]))]
        _verdicts[_stamp(folder)] = not faults
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        faults = [f"{MANIFEST} is missing or unreadable"]
    except OSError as error:  # No sign of damage, so no reason to fall back to an older one.
        if not folder.exists():  # As NFS says that another machine has pruned it.
            raise DamagedCheckpoint(f"The checkpoint {folder} is gone.") from None
        raise RunError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if faults:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {faults[0]}.")


def is_intact(folder: Path) -> bool:
    """Return whether a checkpoint is undamaged. Only one that is new or changed is read for it."""
    with suppress(RunError, OSError):
        if _stamp(folder) not in _verdicts:
            verify(folder)
        return _verdicts[_stamp(folder)]
    return False


def _stamp(folder: Path) -> int:
    """Return a number that changes when a file in the folder is written, added or removed."""
    stats = map(Path.lstat, folder.rglob("*"))
    return hash(frozenset((stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats))


def read_manifest(folder: Path) -> dict[str, Any]:
    """The fingerprint of each file."""
    return dict(json.loads((folder / MANIFEST).read_bytes())["files"])


def _read_trees(folder: Path) -> dict[str, Any]:
    trees: dict[str, Any] = json.loads((folder / STATE).read_bytes())
    return trees


def read_sharing(folder: Path) -> dict[str, Any]:
    return dict(_read_trees(folder).get(_SHARED, {}))


def stored_names(folder: Path) -> list[str]:
    return list(_read_trees(folder))


def read_state(folder: Path, name: str) -> Any:
    """One state of a checkpoint that has been verified."""
    trees = _read_trees(folder)
    references = trees.get(_SHARED, {}).get("references", {}).get(name, {})
    files = {each: _load(folder, each) for each in {name, *(r[0] for r in references.values())}}
    tensors = files[name] | read_shards(folder / SHARDS, name)
    # A tied weight refers to its first name, and that may be among the frozen ones.
    for key, (home, key_there) in sorted(references.items(), key=lambda item: item[1][0] == name):
        tensors[key] = (tensors if home == name else files[home])[key_there]
    return decode(trees[name], tensors)


def _load(folder: Path, name: str) -> dict[str, Tensor]:
    file = inside(folder, f"{name}.safetensors")
    return load_file(file) if file.exists() else {}


def run_facts(folder: Path) -> dict[str, Any]:
    """What `Run` has noted in a checkpoint. Empty for those of other scripts."""
    extra = read_state(folder, EXTRA)
    return dict(extra.get("trainlib", {})) if isinstance(extra, dict) else {}


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / STATE).is_file()


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def by_step(parent: Path) -> dict[int, Path]:
    """The `step-N` entries of a folder, oldest first."""
    found = {}
    for name in _names(parent):
        # The second form is a checkpoint that a kill caught while a save was replacing it.
        if match := re.fullmatch(r"(step-\d+)|\.(step-\d+)\.(?:trainlib-)?old", name):
            path = parent / (match[1] or match[2])
            found[step_of(path)] = surviving(path)
    return dict(sorted(found.items()))


def find_checkpoint(folder: str | Path) -> Path | None:
    """Return the newest undamaged checkpoint, or None if there is no checkpoint at all.

    Damaged ones are passed over with a warning. If all are damaged, it raises `RunError`, so that a
    run never starts over unnoticed.

    Args:
        folder: A run's folder, a folder of `step-N` checkpoints, or a checkpoint itself.
    """
    folder = surviving(Path(folder).expanduser())
    candidates = [*(by_step(folder / "checkpoints") or by_step(folder)).values()]
    if not candidates and is_checkpoint(folder):
        verify(folder)
        return folder
    for candidate in reversed(candidates):
        try:
            verify(candidate)
            return candidate
        except DamagedCheckpoint as error:
            if not candidate.exists() and not candidate.is_symlink():  # A live run has pruned it.
                return find_checkpoint(folder)
            log.warning(error)
    if candidates:
        raise RunError(
            f"No checkpoint in {folder} is whole. Restore one from a backup, "
            "or start anew with --resume never."
        )
    return None


def prune(parent: Path, keep: int | None) -> None:
    """Delete the checkpoints before the newest `keep` intact ones, and what a kill has left."""
    checkpoints = list(by_step(parent).values())
    kept = 0
    for checkpoint in reversed(checkpoints) if keep else ():
        if kept != keep:
            kept += is_intact(checkpoint)
        else:
            with removing(checkpoint):
                _delete(checkpoint)
    for leftover in parent.glob(".*"):
        if re.fullmatch(_LEFTOVER, leftover.name) and leftover not in checkpoints:
            with removing(leftover):
                remove(leftover)


def _delete(checkpoint: Path) -> None:
    """Delete the files that a save wrote. If there are others, the folder stays with those."""
    own = _written_names(checkpoint)
    if not own or checkpoint.is_symlink() or _is_inherited(checkpoint):
        return
    names = _names(checkpoint)
    if names <= own:
        remove(beside(checkpoint, "partial"))
        checkpoint.rename(beside(checkpoint, "partial"))  # So none is ever half there.
    else:  # The manifest goes last, so that after a kill the next prune still knows the rest.
        for name in sorted(names & own, key=lambda name: name == MANIFEST):
            remove(checkpoint / name)


def _is_inherited(checkpoint: Path) -> bool:
    """Return whether a run in another folder wrote it, before the link that leads to it was made.

    That is how a copy of a run sees the original's checkpoints. A renamed run keeps its link.
    """
    link = checkpoint.parent
    if not link.is_symlink() or link.lstat().st_ctime < checkpoint.stat().st_mtime:
        return False
    here = str(link.parent.resolve())
    return not is_intact(checkpoint) or run_facts(checkpoint).get("folder", here) != here
