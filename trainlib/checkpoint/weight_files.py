"""Write weights files, and read weights from ours, from checkpoints and from other libraries."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import Checksum, as_bytes, decode, encode
from trainlib.checkpoint.files import replacing, surviving
from trainlib.errors import UserError

T = TypeVar("T")

# Where a run or `save_pretrained` puts the weights in a folder, in our order of preference. An
# index lists the files over which a large model is split.
_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class ReadWeights(type(Path())):  # type: ignore[misc]
    """The path of some weights, together with what was read from it.

    `load_weights` accepts it like any path, and then reads nothing again. That matters because a
    run that is still training may replace or prune the file in the meantime.

    Attributes:
        state: The state dict. `load_weights` empties it, to free the memory.
        facts: The metadata that were stored with it.
        fault: A message that says how the weights are damaged, or None if they are intact.
    """

    state: dict[str, Any] = {}  # noqa: RUF012  # This default is replaced, and never filled.
    facts: dict[str, Any]
    fault: str | None = None


# Writing


def write_weights(file: Path, state: Mapping[str, Any], metadata: Mapping[str, Any]) -> None:
    """Write a state dict atomically to a safetensors file, with metadata and a checksum."""
    tensors, header = _file_content(state, metadata)
    with replacing(file) as scratch:
        store.write_tensors(scratch, tensors, header | {"checksum": _checksum(tensors)})


def holds(file: Path, state: Mapping[str, Any], metadata: Mapping[str, Any]) -> bool:
    """Return whether `write_weights` has made this file of these very weights and metadata.

    It compares the bytes, which is faster than hashing them. So it does not verify the checksum.
    """
    try:
        stored_header = _read_header(file)
        del stored_header["checksum"]
    except (UserError, KeyError):
        return False
    stored = load_file(file)
    tensors, header = _file_content(state, metadata)
    if json.dumps(stored_header) != json.dumps(header) or stored.keys() != tensors.keys():
        return False
    return all(_are_identical(stored[key], tensor) for key, tensor in tensors.items())


def _are_identical(one: Tensor, other: Tensor) -> bool:
    """Return whether two tensors on the CPU have the same dtype, shape and bits."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    return np.array_equal(as_bytes(one).numpy(), as_bytes(other).numpy())


def would_write(state: Mapping[str, Any], metadata: Mapping[str, Any], sha256: str) -> bool:
    """Return whether `write_weights` makes of this state the file that has this SHA-256 digest."""
    tensors, header = _file_content(state, metadata)
    for candidate in (header | {"checksum": _checksum(tensors)}, header):  # Format 1 has none.
        content = save(tensors, {"trainlib": json.dumps(candidate)})
        if hashlib.sha256(content).hexdigest() == sha256:
            return True
    return False


def _file_content(
    state: Mapping[str, Any], metadata: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the JSON header of a weights file, without its checksum."""
    tree, tensors = encode(state, "model")
    # Plain tensors are stored under their own keys, where any library finds them. The other
    # entries, such as a module's extra state, need their JSON tree.
    other_state = {key: node for key, node in tree.items() if node != {"$tensor": key}}
    return tensors, {
        "format_version": store.WEIGHTS_VERSION,
        **metadata,
        "other_state": other_state,
    }


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return a digest of the tensors' values. safetensors itself does not notice altered ones."""
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(as_bytes(tensors[key]).numpy().data)
    return digest.hexdigest()


# Finding


def weight_paths(path: str | Path) -> list[Path]:
    """Return the files, or the checkpoint, from which `read_weights` takes the weights."""
    found = _locate(path)
    return _files_in_index(found) if found.name.endswith(".index.json") else [found]


def _locate(path: str | Path) -> Path:
    """Return the weights file, the index or the checkpoint folder that a user's path stands for."""
    path = surviving(Path(path).expanduser())
    if path.is_file():
        return path
    for name in _USUAL_FILES:
        if (path / name).is_file() and not store.is_checkpoint(path):
            return path / name
    checkpoint = store.find_checkpoint(path)
    if checkpoint:
        return checkpoint
    raise UserError(f"{path} holds no weights." if path.exists() else f"{path} does not exist.")


def _locate_and_read(read: Callable[[Path], T], path: str | Path) -> T:
    """Return `read(_locate(path))`, and try again if the checkpoint is pruned while it is read."""
    while True:
        found = _locate(path)
        try:
            return read(found)
        except Exception:
            if found.exists():  # Otherwise a live run has pruned it, so there is a newer one.
                raise


def _files_in_index(index: Path) -> list[Path]:
    """Return the files that a `save_pretrained` index lists. They must lie beside it."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        names = {Path(name).name for name in weight_map.values()}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{index} is damaged: it lists no shards under 'weight_map'.") from None
    return [index.with_name(name) for name in sorted(names)]


# Reading


def read_info(path: str | Path) -> dict[str, Any]:
    """Return what the recipe's `describe` stored with the weights, to build the model again.

    Args:
        path: Anything that `load_weights` takes. Weights from elsewhere give an empty dict.
    """
    return dict(_locate_and_read(_read_metadata, path).get("info", {}))


def _read_metadata(path: Path) -> dict[str, Any]:
    """Return the metadata that are stored with the weights, without loading the weights."""
    folder = path if path.is_dir() else path.parent
    if store.is_checkpoint(folder):
        store.verify(folder)
        return store.run_metadata(folder)
    return _read_header(path) if path.suffix.lower() == ".safetensors" else {}


def _read_header(file: Path) -> dict[str, Any]:
    """Return our JSON header of a safetensors file, or {} if another library wrote the file."""
    try:
        with safe_open(file, "pt") as opened:
            header: dict[str, Any] = json.loads((opened.metadata() or {}).get("trainlib", "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}") from None
    store.check_version(header.get("format_version", 0), file)
    return header


def read_weights(path: str | Path) -> ReadWeights:
    """Read the state dict and the metadata from any path that `load_weights` takes.

    A failed checksum is not raised: the caller must look at the result's `fault`.
    """
    return _locate_and_read(_read, path)


def _read(path: Path) -> ReadWeights:
    """Read what `_locate` has found, with the reader for its format."""
    weights = ReadWeights(path)
    weights.facts = {}
    if path.is_dir():
        if "model" not in store.stored_names(path):
            raise UserError(f"{path} holds no 'model'. Name one of its .safetensors files.")
        weights.state = dict(store.read_state(path, "model"))
        weights.facts = store.run_metadata(path)
    elif path.name.endswith(".index.json"):
        weights.state = {}
        for file in _files_in_index(path):
            weights.state |= read_weights(file).state
    elif path.suffix.lower() != ".safetensors":
        weights.state = _read_pickle(path)
    elif store.is_checkpoint(path.parent):
        _read_part_of_checkpoint(path, weights)
    else:
        read_safetensors(weights)
    return weights


def _read_part_of_checkpoint(file: Path, weights: ReadWeights) -> None:
    """Fill in `weights` from one state of a checkpoint, named by its file, like ema.safetensors."""
    folder = file.parent
    try:
        store.verify(folder)
    except store.DamagedCheckpoint as error:
        weights.fault = str(error)

    with suppress(OSError, ValueError, KeyError, SafetensorError):
        if weights.fault and _sources_are_intact(file):
            weights.fault = None
        metadata = store.run_metadata(folder)
        if metadata:
            weights.state = dict(store.read_state(folder, file.stem))
            # The best weights bring the metadata of their own step.
            weights.facts = weights.state.pop("#notes", {}).get("facts", metadata)
            return
    # A custom loop's checkpoint, or one that is too damaged to decode: read this file by itself.
    read_safetensors(weights)


def _sources_are_intact(file: Path) -> bool:
    """Return whether all files from which this state of a damaged checkpoint is read are intact."""
    folder = file.parent
    manifest = store.read_manifest(folder)
    references = store.read_sharing(folder).get("references", {}).get(file.stem, {})
    needed = {store.STATE, file.name}
    needed |= {f"{source}.safetensors" for source, _ in references.values()}
    needed |= {name for name in manifest if name.startswith(f"{store.SHARDS}/")}
    return not any(store.mismatch(store.inside(folder, name), manifest[name]) for name in needed)


def read_safetensors(weights: ReadWeights, *, verify: bool = True) -> ReadWeights:
    """Fill in and return `weights` from their single safetensors file, ours or another library's.

    Without `verify`, no checksum is computed. That is for a caller that has hashed the whole file.
    """
    while True:
        header = _read_header(weights)
        tensors = load_file(weights)
        if header == _read_header(weights):  # Otherwise a live run has just replaced the file.
            break
    if header.get("is_partial"):
        raise UserError(
            f"{weights} has only some of its tensors, and needs the rest of its checkpoint. "
            f"{weights.fault or 'Copy the whole folder.'}"
        )
    if verify and "checksum" in header and header["checksum"] != _checksum(tensors):
        weights.fault = f"{weights} fails its checksum: it is damaged, or was edited."

    # The tensors inside an entry of `other_state` have keys below that entry's: "extra.counts".
    other = decode(header.get("other_state", {}), tensors)
    nested = tuple(f"{key}." for key, value in other.items() if not isinstance(value, Checksum))
    plain = {key: tensor for key, tensor in tensors.items() if not key.startswith(nested)}
    weights.state = plain | other
    weights.facts = header
    return weights


def _read_pickle(file: Path) -> dict[str, Any]:
    """Return the state dict in a file from `torch.save`, without running any code from it."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A file that is not torch's can fail in any way.
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise UserError(
                f"{file} holds a pickled {refused[1]}, and loading that could run code. If you "
                "trust the file, open it yourself and save only its state_dict."
            ) from None
        raise UserError(f"{file} is damaged, or neither a torch nor a safetensors file.") from None
    for key in ("state_dict", "model_state_dict", "model"):  # Where training scripts put it.
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not any(map(torch.is_tensor, content.values())):
        raise UserError(
            f"{file} holds no weights: neither at its top level, nor under 'model' or 'state_dict'."
        )
    return dict(content)
