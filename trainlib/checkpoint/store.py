"""Checkpoint folders on disk: write, verify, find and prune them."""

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

# Version 2 lets states refer to tensors in other files. Version 3 has "changes".
FORMAT_VERSION, WEIGHTS_VERSION = 3, 1
MANIFEST, STATE, SHARDS = "manifest.json", "state.json", "shards"
# Object names start with a letter, so these never clash with one.
EXTRA, _SHARED = "_extra", "_shared"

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
    own = (MANIFEST, STATE, SHARDS)
    names = [e.name for e in folder.iterdir() if e.name[0] != "."] if folder.is_dir() else []
    strays = [name for name in names if name not in own and not name.endswith(".safetensors")]
    if folder.is_file() or strays or (names and not {MANIFEST, STATE} & set(names)):
        raise UserError(f"{folder} holds other things than a checkpoint. Choose another folder.")
    with replacing(folder, folder=True) as scratch:
        if shards is not None:
            shards.rename(scratch / SHARDS)
        for name, named in tensors.items():
            # An empty file too, where its object has tensors elsewhere and is named by that file.
            if named or shards is not None or name in shared.references:
                metadata = {"is_partial": True} if name in shared.references else None
                write_tensors(scratch / f"{name}.safetensors", named, metadata)
        known = {file.name: checksum for file, checksum in shared.links.values()}
        for file, _ in shared.links.values():
            link_or_copy(file, scratch / file.name)
        if shared.references or shared.contents:
            trees = trees | {
                _SHARED: {"references": shared.references, "contents": shared.contents}
            }
        (scratch / STATE).write_text(json.dumps(trees, allow_nan=False))
        written = sorted(file for file in scratch.rglob("*") if file.is_file())
        paths = [file.relative_to(scratch).as_posix() for file in written]
        files = {path: known.get(path) or fingerprint(scratch / path) for path in paths}
        manifest = {"format_version": FORMAT_VERSION, "files": files}
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2))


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
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        faults = [f"{MANIFEST} is missing or unreadable"]
    except OSError as error:  # No sign of damage, so no reason to fall back to an older one.
        if not folder.exists():  # As NFS says that another machine has pruned it.
            raise DamagedCheckpoint(f"The checkpoint {folder} is gone.") from None
        raise RunError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if faults:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {faults[0]}.")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The fingerprint of each file."""
    return dict(json.loads((folder / MANIFEST).read_bytes())["files"])


def read_sharing(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / STATE).read_bytes()).get(_SHARED, {}))


def stored_names(folder: Path) -> list[str]:
    return list(json.loads((folder / STATE).read_bytes()))


def read_state(folder: Path, name: str) -> Any:
    """One state of a checkpoint that has been verified."""
    trees = json.loads((folder / STATE).read_bytes())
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


def by_step(parent: Path) -> dict[int, Path]:
    """The `step-N` entries of a folder, oldest first."""
    names = [entry.name for entry in parent.iterdir()] if parent.is_dir() else []
    matches = [re.fullmatch(r"(step-(\d+))|\.(step-(\d+))\.old", name) for name in names]
    found = {int(m[2] or m[4]): surviving(parent / (m[1] or m[3])) for m in matches if m}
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


def prune(parent: Path, keep: int | None, newest: Path | None = None) -> None:
    """Remove all but the newest `keep` checkpoints, and whatever a kill left half done.

    Those of later steps than `newest` are another run's, and stay.
    """
    found = [each for each in by_step(parent).values() if newest is None or is_checkpoint(each)]
    found = found[: found.index(newest) + 1] if newest else found
    for checkpoint in found[:-keep] if keep else ():
        with removing(checkpoint):
            remove(beside(checkpoint, "partial"))
            checkpoint.rename(beside(checkpoint, "partial"))  # So none is ever half there.
    in_use = by_step(parent).values()
    for leftover in parent.glob(".*step-*"):
        if leftover.suffix in (".partial", ".old", ".shards") and leftover not in in_use:
            with removing(leftover):
                remove(leftover)
