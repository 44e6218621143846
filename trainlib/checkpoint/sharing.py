"""Store once what does not change: frozen weights, tied weights and the best weights.

An unchanged file is a hard link to that of the checkpoint before the last, so each folder is whole
by itself. Neighbours never share a file: if one checkpoint is damaged, the one before it is not.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import as_bytes
from trainlib.distributed.unwrapping import plain_name, unwrap
from trainlib.internals.tensors import shares_memory

FROZEN = "_frozen"
WORTH_SHARING = 2**20  # Bytes. With less to gain, a checkpoint keeps the plain layout.
_SMALLEST = 2**12  # A reference to a smaller tensor would save little.
_WIDTH, _FOLD = 1021, 31

Tensors = dict[str, dict[str, Tensor]]  # For each object, its tensors by their keys.


def signature(tensor: Tensor) -> str:
    """A digest that is computed on the tensor's device, at the speed of its memory.

    torch's version counter would be free, but misses writes through `.data`. So the bytes are laid
    out as a table of integers, which one pass folds to fewer rows. The sums of its rows and of its
    columns are hashed. The odd sizes keep a change to every value's sign from cancelling out.
    """
    data = as_bytes(tensor.detach())
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // (8 * _WIDTH) * 8 * _WIDTH
    table = data[:end].view(torch.int64).view(-1, _WIDTH)
    folded = len(table) // _FOLD * _FOLD
    table = torch.cat([table[:folded].view(-1, _FOLD, _WIDTH).sum(1), table[folded:]])
    sums = torch.cat([as_bytes(table.sum(0)), as_bytes(table.sum(1)), data[end:]])
    digest = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    digest.update(sums.cpu().numpy().data)
    return digest.hexdigest()[:24]


def _can_share(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_quantized
    return is_plain and not value.is_complex() and value.nbytes >= _SMALLEST


def _take_out_ties(tensors: Tensors, references: store.References) -> None:
    """Leave a tensor that has several names under the first of them."""
    ties, size = [], 0
    for name, own in tensors.items():
        first: dict[Any, str] = {}
        for key, tensor in own.items():
            if _can_share(tensor):
                place = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                if first.setdefault(place, key) != key:
                    ties.append((name, key, first[place]))
                    size += tensor.nbytes
    for name, key, original in ties if size >= WORTH_SHARING else ():
        del tensors[name][key]
        references.setdefault(name, {})[key] = [name, original]


class Sharing:
    """Plans the checkpoints of one run, on process 0. `keep` is how many of them the run keeps."""

    def __init__(self, model: nn.Module | None, keep: int | None) -> None:
        self._model, self._keep = model, keep
        self._last_seen: dict[str, str] = {}
        self._restless: set[str] = set()  # They do not train, but have been seen to change.
        self._of_best: tuple[str, dict[str, str]] = "", {}  # Its id, and its signatures.

    def take_out(self, folder: Path, tensors: Tensors, best_id: str) -> store.Shared:
        """Remove from `tensors` what need not be written for the checkpoint `folder`.

        The frozen tensors become an object of their own. `best_id` changes with the best weights.
        """
        shared, stored = store.Shared(), list(store.by_step(folder.parent).values())[-2:]
        _take_out_ties(tensors, shared.references)
        last = _content(stored[-1], FROZEN) if stored else {}
        if frozen := self._find_frozen(tensors.get("model", {}), last):
            tensors[FROZEN] = {key: tensors["model"][key] for key in frozen}
            shared.contents[FROZEN] = frozen
        if self._of_best[0] != best_id:
            self._of_best = best_id, {}
        for name, known in {"model": {}, "ema": {}, "best": self._of_best[1]}.items():
            own = tensors.get(name, {})
            for key in [key for key in frozen if _can_share(own.get(key))]:
                if shares_memory(own[key], tensors[FROZEN][key]):  # As the model's and EMA's do.
                    known[key] = frozen[key]
                known[key] = known.get(key) or signature(own[key])
                if known[key] == frozen[key]:
                    del own[key]
                    shared.references.setdefault(name, {})[key] = [FROZEN, key]
        if _size(best := tensors.get("best", {}), best) >= WORTH_SHARING:
            shared.contents["best"] = {"id": best_id, "keys": sorted(best)}

        neighbour = [] if self._keep == 1 else [each for each in stored if each != folder][-1:]
        for name in shared.contents:
            if any(self._link(shared, name, each, neighbour) for each in stored):
                del tensors[name]
        return shared

    def _find_frozen(self, own: dict[str, Tensor], last: dict[str, str]) -> dict[str, str]:
        """The signatures of the tensors that do not train, and that nothing else changes."""
        own = {key: tensor for key, tensor in own.items() if _can_share(tensor)}
        if self._model is None or _size(own, own) < WORTH_SHARING:
            return {}
        parameters = unwrap(self._model).named_parameters(remove_duplicate=False)
        training = {plain_name(name) for name, parameter in parameters if parameter.requires_grad}
        now = {key: signature(tensor) for key, tensor in own.items() if key not in training}
        self._restless |= {key for key in now if self._last_seen.get(key, now[key]) != now[key]}
        self._last_seen = now
        steady = {key: now[key] for key in now if key not in self._restless}
        as_stored = {key: now[key] for key in steady if now[key] == last.get(key)}
        # To add tensors costs the whole file again, so they have to be a large part of it.
        frozen = steady if _size(own, steady) > 1.25 * _size(own, as_stored) else as_stored
        return frozen if _size(own, frozen) >= WORTH_SHARING else {}

    def _link(self, shared: store.Shared, name: str, source: Path, neighbour: list[Path]) -> bool:
        """Take the file from `source`, if it has all that is needed, is whole and is not the
        neighbour's. It may have more than that, such as tensors that have since been thawed.
        """
        file, content = source / f"{name}.safetensors", _content(source, name)
        with suppress(OSError, ValueError, KeyError):
            is_taken = any(file.samefile(each / file.name) for each in neighbour)
            if is_taken or not shared.contents[name].items() <= content.items():
                return False
            expected = store.read_manifest(source)[file.name]
            # A failing disk leaves the time as it is, so an only copy is verified at each save.
            if (neighbour and store.is_intact(source)) or not store.mismatch(file, expected):
                shared.links[name], shared.contents[name] = (file, expected), content
        return name in shared.links


def _size(tensors: dict[str, Tensor], keys: Iterable[str]) -> int:
    return sum(tensors[key].nbytes for key in keys)


def _content(folder: Path, name: str) -> dict[str, Any]:
    """What the checkpoint has noted of that object's file, for later ones to compare with."""
    with suppress(OSError, ValueError, KeyError):
        return dict(store.read_sharing(folder)["contents"][name])
    return {}
