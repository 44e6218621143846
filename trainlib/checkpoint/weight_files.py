"""Files that hold a model's weights alone: ours, and other trainers'."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import as_bytes, decode, encode
from trainlib.checkpoint.files import replacing, surviving
from trainlib.errors import UserError

T = TypeVar("T")

# What a run, or `save_pretrained`, writes to a folder. An index lists the shards of a large model.
_USUAL_FILES = ("model.safetensors", "pytorch_model.bin")


def write_weights(file: Path, state: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """Write a state dict under its own keys. `facts` go to the file's metadata."""
    with replacing(file) as scratch:
        store.write_tensors(scratch, *_file_content(state, facts))


def _file_content(
    state: Mapping[str, Any], facts: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tree, tensors = encode(state, "model")
    rest = {key: node for key, node in tree.items() if node != {"$tensor": key}}
    metadata = {"format_version": store.WEIGHTS_VERSION, **facts, "other_state": rest}
    return tensors, metadata | {"checksum": _checksum(tensors)}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """safetensors itself does not notice altered values."""
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(as_bytes(tensors[key]).numpy().data)
    return digest.hexdigest()


def would_write(state: Mapping[str, Any], facts: Mapping[str, Any], sha256: str) -> bool:
    """Whether the file with this digest was written from this state. Format 1 had no checksum."""
    tensors, metadata = _file_content(state, facts)
    in_format_1 = {key: value for key, value in metadata.items() if key != "checksum"}
    files = (save(tensors, {"trainlib": json.dumps(each)}) for each in (metadata, in_format_1))
    return any(hashlib.sha256(content).hexdigest() == sha256 for content in files)


class ReadWeights(type(Path())):  # type: ignore[misc]
    """The path of weights, with what was read there, since a live run may replace or prune them."""

    state: dict[str, Any] | None = None
    facts: dict[str, Any]
    fault: str | None = None  # Why they are not as they were written.


def read_weights(path: str | Path) -> ReadWeights:
    """The state of all that `load_weights` takes, and the facts that were stored with it."""
    return _outlasting_pruning(_read, path)


def _outlasting_pruning(read: Callable[[Path], T], path: str | Path) -> T:
    while True:
        found = _locate(path)
        try:
            return read(found)
        except Exception:
            if found.exists():  # Otherwise a live run has pruned it, so there is a newer one.
                raise


def _locate(path: str | Path) -> Path:
    """A weights file, or a checkpoint's folder."""
    path = surviving(Path(path).expanduser())
    for name in _USUAL_FILES:
        for file in (path / name, path / f"{name}.index.json"):
            if file.is_file() and not store.is_checkpoint(path):
                return file
    if found := path if path.is_file() else store.find_checkpoint(path):
        return found
    raise UserError(f"{path} holds no weights." if path.exists() else f"{path} does not exist.")


def weight_paths(path: str | Path) -> list[Path]:
    """Return the files, or the checkpoint, from which `read_weights` takes the weights."""
    found = _locate(path)
    return _shard_files(found) if found.name.endswith(".index.json") else [found]


def read_info(path: str | Path) -> dict[str, Any]:
    """Return what the recipe's `describe` stored with the weights, to build the model again.

    Args:
        path: Anything that `load_weights` takes. Weights from elsewhere give an empty dict.
    """
    return _outlasting_pruning(_read_info, path)


def _read_info(file: Path) -> dict[str, Any]:
    folder = file if file.is_dir() else file.parent
    if store.is_checkpoint(folder):
        store.verify(folder)
        return dict(store.run_facts(folder).get("info", {}))
    return dict(_metadata(file).get("info", {})) if file.suffix.lower() == ".safetensors" else {}


def _metadata(file: Path) -> dict[str, Any]:
    try:
        with safe_open(file, "pt") as opened:
            metadata: dict[str, Any] = json.loads((opened.metadata() or {}).get("trainlib", "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}") from None
    store.check_version(metadata.get("format_version", 0), file)
    return metadata


def _read(path: Path) -> ReadWeights:
    weights = ReadWeights(path)
    if path.is_dir():
        if "model" not in store.stored_names(path):
            raise UserError(f"{path} holds no 'model'. Name one of its .safetensors files.")
        weights.state, weights.facts = dict(store.read_state(path, "model")), store.run_facts(path)
    elif path.name.endswith(".index.json"):
        weights.state, weights.facts = _read_shards(path), {}
    elif path.suffix.lower() != ".safetensors":
        weights.state, weights.facts = _read_pickle(path), {}
    elif store.is_checkpoint(path.parent):
        _read_part_of_checkpoint(path, weights)
    else:
        _read_safetensors(path, weights)
    return weights


def _shard_files(index: Path) -> list[Path]:
    try:
        names = {Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index} is damaged: it lists no shards under 'weight_map'.") from None
    return [index.with_name(name) for name in sorted(names)]


def _read_shards(index: Path) -> dict[str, Any]:
    shards = [read_weights(file).state or {} for file in _shard_files(index)]
    return {key: value for shard in shards for key, value in shard.items()}


def _read_part_of_checkpoint(file: Path, weights: ReadWeights) -> None:
    folder, state = file.parent, None
    try:
        store.verify(folder)
    except store.DamagedCheckpoint as error:
        weights.fault = str(error)
    with suppress(OSError, ValueError, KeyError, SafetensorError):
        if weights.fault and _has_whole_sources(file):
            weights.fault = None
        if facts := store.run_facts(folder):
            state = dict(store.read_state(folder, file.stem))
    if state is None:
        return _read_safetensors(file, weights)
    weights.state, weights.facts = state, state.pop("#notes", {}).get("facts", facts)


def _has_whole_sources(file: Path) -> bool:
    """Whether the damage to its checkpoint has spared all that this object is read from."""
    folder, manifest = file.parent, store.read_manifest(file.parent)
    references = store.read_sharing(folder).get("references", {}).get(file.stem, {})
    needed = {store.STATE, file.name, *(f"{home}.safetensors" for home, _ in references.values())}
    needed |= {name for name in manifest if name.startswith(f"{store.SHARDS}/")}
    return not any(store.mismatch(store.inside(folder, name), manifest[name]) for name in needed)


def _read_safetensors(file: Path, weights: ReadWeights) -> None:
    while True:
        metadata, tensors = _metadata(file), load_file(file)
        is_intact = "checksum" not in metadata or metadata["checksum"] == _checksum(tensors)
        if metadata == _metadata(file):  # Otherwise a live run has just replaced the file.
            break
    if metadata.get("is_partial"):
        raise UserError(
            f"{file} has only some of its tensors, and needs the rest of its checkpoint. "
            f"{weights.fault or 'Copy the whole folder.'}"
        )
    if not is_intact:
        weights.fault = f"{file} fails its checksum: it is damaged, or was edited."
    rest = metadata.get("other_state", {})
    own = {k: t for k, t in tensors.items() if not any(k.startswith(f"{r}.") for r in rest)}
    weights.state, weights.facts = own | dict(decode(rest, tensors)), metadata


def _read_pickle(file: Path) -> dict[str, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A file that is not torch's can fail in any way.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{file} holds a pickled {refused[1]}, and loading that could run code. If you "
                "trust the file, open it yourself and save only its state_dict."
            ) from None
        raise UserError(f"{file} is damaged, or neither a torch nor a safetensors file.") from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(v, Tensor) for v in content.values()):
        raise UserError(f"{file} holds no weights: not bare, nor under 'model' or 'state_dict'.")
    return dict(content)
