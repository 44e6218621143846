"""A state as JSON plus named tensors, with its Python types intact."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.errors import UserError


def encode(state: Any, title: str) -> tuple[Any, dict[str, Tensor]]:
    """A tree for JSON, and the tensors that it names, ready for safetensors."""
    tree, tensors = take_apart(state, title)
    return tree, storable(tensors)


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that are channels-last or share memory, as tied ones do."""
    result, storages = {}, set()
    for key, tensor in tensors.items():
        if not is_shard(tensor):
            tensor = tensor.resolve_conj().cpu().contiguous()
        if local_tensor(tensor).untyped_storage().data_ptr() in storages:
            tensor = tensor.clone()
        storages.add(local_tensor(tensor).untyped_storage().data_ptr())
        result[key] = tensor
    return result


def take_apart(state: Any, title: str) -> tuple[Any, dict[str, Tensor]]:
    """A tree for JSON, and the state's own tensors, named by their path.

    What JSON would change or lose becomes `{"$tag": content}`. `title` is for error messages.
    """
    tensors: dict[str, Tensor] = {}

    def store(tensor: Tensor, path: tuple[Any, ...]) -> str:
        key = ".".join(map(str, path)).encode(errors="replace").decode()
        while key in tensors or key == "__metadata__":
            key += "'"
        tensors[key] = tensor.detach()
        return key

    def each(values: Any, path: tuple[Any, ...]) -> list[Any]:
        return [visit(value, (*path, index)) for index, value in enumerate(values)]

    def visit(value: Any, path: tuple[Any, ...]) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"$float": str(value)}
        if isinstance(value, Tensor) and value.is_sparse:
            value = value.coalesce()
            return {"$sparse": each((value.indices(), value.values(), list(value.shape)), path)}
        if isinstance(value, Tensor) and value.dtype == torch.complex128:
            return {"$complex": store(torch.view_as_real(value.resolve_conj()), path)}
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_quantized:
            return {"$tensor": store(value, path)}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            array = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
            tag = "$array" if isinstance(value, np.ndarray) else "$scalar"
            return {tag: store(torch.from_numpy(array), path)}
        if isinstance(value, Mapping):
            pairs = [[visit(k, path), visit(v, (*path, k))] for k, v in value.items()]
            if isinstance(value, Counter):
                return {"$counter": pairs}
            is_plain = all(type(key) is str and not key.startswith("$") for key in value)
            return dict(pairs) if is_plain else {"$dict": pairs}
        if isinstance(value, list):
            return each(value, path)
        for kind in (tuple, set, frozenset):
            if isinstance(value, kind):
                return {f"${kind.__name__}": each(value, path)}
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, PurePath):
            return {"$path": str(value)}
        if isinstance(value, torch.dtype):
            return {"$dtype": str(value).removeprefix("torch.")}
        where = title + "".join(f"[{key!r}]" for key in path)
        raise UserError(
            f"{where} is a {type(value).__name__}, which cannot be saved without pickle. "
            "Use tensors, arrays, numbers, strings, and lists, tuples or dicts of them."
        )

    tree = visit(state, ())
    # `visit` refers to itself, so what it holds would stay until the next garbage collection.
    return tree, {key: tensors.pop(key) for key in list(tensors)}


_FROM_TENSOR: dict[str, Callable[[Tensor], Any]] = {
    "$tensor": torch.clone,  # A loaded tensor is a view of its file.
    "$complex": lambda tensor: torch.view_as_complex(tensor.clone()),
    "$array": lambda tensor: tensor.numpy().copy(),
    "$scalar": lambda tensor: tensor.numpy()[()],
}
_FROM_CONTENT: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$sparse": lambda parts: torch.sparse_coo_tensor(*parts, check_invariants=True),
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
    """The state that `encode` was given.

    It keeps no reference to `tensors`: on NFS, a file that is still mapped cannot be removed.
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
    """A dense tensor's values, in the order of their indices, as uint8."""
    return tensor.contiguous().reshape(-1).as_strided([tensor.numel()], [1]).view(torch.uint8)
