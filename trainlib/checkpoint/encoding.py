"""Convert a state to a JSON tree plus named tensors, and back, without pickle.

A value that JSON would change or lose becomes `{"$tag": content}`, so Python types are kept:

    {"step": 3, "betas": (0.9, 0.99), "mean": tensor}

has the tensors `{"mean": tensor}` and the tree

    {"step": 3, "betas": {"$tuple": [0.9, 0.99]}, "mean": {"$tensor": "mean"}}
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainlib.distributed.fsdp import full_tensor, is_shard, local_tensor
from trainlib.errors import UserError

# The shape of the table in `signature`. Odd sizes keep a change to every value's sign from
# cancelling out in the sums.
_COLUMNS = 1021
_BLOCK_ROWS = 31


class Checksum(NamedTuple):
    """Stands for a frozen tensor that is not stored, since building the model gives it again."""

    digest: str  # Its `signature`.
    dtype: torch.dtype
    shape: tuple[int, ...]


def encode(state: object, title: str) -> tuple[Any, dict[str, Tensor]]:
    """Return a state's JSON tree, and its tensors in a form that safetensors accepts."""
    tree, tensors = split_state(state, title)
    return tree, storable(tensors)


def split_state(state: object, title: str) -> tuple[Any, dict[str, Tensor]]:
    """Return a state's JSON tree, and its tensors by their dotted paths. No tensor is copied.

    `title` names the state in the error for a value that cannot be saved.
    """
    tensors: dict[str, Tensor] = {}
    tree = _to_tree(state, (title,), tensors)
    return tree, tensors


def _to_tree(value: object, path: tuple[object, ...], tensors: dict[str, Tensor]) -> Any:
    """Return the JSON tree of a value, and add the tensors inside it to `tensors`.

    `path` is the state's title, followed by the keys and indices that lead to this value.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else {"$float": str(value)}

    if isinstance(value, Checksum):
        return {"$checksum": _to_tree(list(value), path, tensors)}
    if isinstance(value, Tensor):
        if value.is_sparse:
            value = value.coalesce()
            parts = [value.indices(), value.values(), list(value.shape)]
            return {"$sparse": _to_tree(parts, path, tensors)}
        if value.dtype == torch.complex128:  # safetensors does not have this dtype.
            as_real = torch.view_as_real(value.resolve_conj())
            return {"$complex": _add_tensor(as_real, path, tensors)}
        if value.layout == torch.strided and not value.is_quantized:
            return {"$tensor": _add_tensor(value, path, tensors)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":  # Bool or real.
        # torch takes only the machine's own byte order, and no negative strides.
        array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
        return {tag: _add_tensor(torch.from_numpy(array), path, tensors)}

    if isinstance(value, Mapping):
        pairs = [
            [_to_tree(key, path, tensors), _to_tree(item, (*path, key), tensors)]
            for key, item in value.items()
        ]
        if isinstance(value, Counter):
            return {"$counter": pairs}
        # JSON would turn other keys into strings, and a key with "$" would be read as a tag.
        has_plain_keys = all(type(key) is str and not key.startswith("$") for key in value)
        return dict(pairs) if has_plain_keys else {"$dict": pairs}
    if isinstance(value, list):
        return [_to_tree(item, (*path, index), tensors) for index, item in enumerate(value)]
    for container in (tuple, set, frozenset):
        if isinstance(value, container):
            return {f"${container.__name__}": _to_tree(list(value), path, tensors)}

    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, PurePath):
        return {"$path": str(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}

    subscripts = "".join(f"[{key!r}]" for key in path[1:])
    raise UserError(
        f"{path[0]}{subscripts} is a {type(value).__name__}, which cannot be saved without pickle. "
        "Use tensors, arrays, numbers, strings, and lists, tuples or dicts of them."
    )


def _add_tensor(tensor: Tensor, path: tuple[object, ...], tensors: dict[str, Tensor]) -> str:
    """Add a tensor to `tensors` under a new key made from its path, and return that key."""
    dotted = ".".join(map(str, path[1:]))
    key = dotted.encode(errors="replace").decode()  # safetensors needs valid UTF-8.
    while key in tensors or key == "__metadata__":  # safetensors reserves that key.
        key += "'"
    tensors[key] = tensor.detach()
    return key


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors contiguous, on the CPU, and each in memory of its own.

    safetensors refuses tensors that are channels-last or share memory, as tied weights do. An FSDP
    shard keeps its device and layout.
    """
    result = {}
    seen_addresses = set()
    for key, tensor in tensors.items():
        if not is_shard(tensor):
            tensor = tensor.resolve_conj().cpu().contiguous()
        address = local_tensor(tensor).untyped_storage().data_ptr()
        result[key] = tensor.clone() if address in seen_addresses else tensor
        seen_addresses.add(address)
    return result


# The decoders of the tags whose content is a tensor's key. Each returns a copy, because a loaded
# tensor is a view of its memory-mapped file.
_FROM_TENSOR: dict[str, Callable[[Tensor], object]] = {
    "$tensor": torch.clone,
    "$complex": lambda tensor: torch.view_as_complex(tensor.clone()),
    "$array": lambda tensor: tensor.numpy().copy(),
    "$scalar": lambda tensor: tensor.numpy()[()],
}
# The decoders of the tags whose content is a tree. Each gets that tree already decoded.
_FROM_CONTENT: dict[str, Callable[[Any], object]] = {
    "$float": float,
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
    "$checksum": lambda parts: Checksum(*parts),
    "$dict": dict,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$bytes": bytes.fromhex,
    "$path": Path,
    "$dtype": lambda name: getattr(torch, name),
}


def decode(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the state from which `encode` or `split_state` made this tree and these tensors.

    The result shares no memory with `tensors`: on NFS, a file that is mapped cannot be removed.
    """
    if isinstance(tree, list):
        return [decode(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), None)
    if tag in _FROM_TENSOR:
        return _FROM_TENSOR[tag](tensors[tree[tag]])
    if tag in _FROM_CONTENT:
        return _FROM_CONTENT[tag](decode(tree[tag], tensors))
    return {key: decode(value, tensors) for key, value in tree.items()}


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a dense tensor's values in row-major order, as a flat tensor of uint8."""
    # `view` needs a stride of 1, which `contiguous` does not ensure for a single element.
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)


def signature(tensor: Tensor) -> str:
    """Return a digest of a tensor's values, computed on its device at the speed of its memory.

    torch's version counter would be free, but misses writes through `.data`, and a real hash of all
    bytes is slow. So the bytes are read as a table of integers, and only its sums are hashed.
    For a shard, call it on all processes.
    """
    data = as_bytes(full_tensor(tensor).detach())
    if data.storage_offset() % 8:  # A view as int64 needs an aligned start.
        data = data.clone()
    table_bytes = len(data) // (8 * _COLUMNS) * (8 * _COLUMNS)
    table = data[:table_bytes].view(torch.int64).view(-1, _COLUMNS)

    # The one pass over all data adds up blocks of rows. The rows that fill no block are appended.
    rows_in_blocks = len(table) // _BLOCK_ROWS * _BLOCK_ROWS
    block_sums = table[:rows_in_blocks].view(-1, _BLOCK_ROWS, _COLUMNS).sum(1)
    table = torch.cat([block_sums, table[rows_in_blocks:]])

    # Column sums, row sums, and the bytes that fill no row.
    summary = torch.cat([as_bytes(table.sum(0)), as_bytes(table.sum(1)), data[table_bytes:]])
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(summary.cpu().numpy().data)
    return digest.hexdigest()[:24]
