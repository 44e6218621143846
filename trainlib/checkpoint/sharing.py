"""Store once what does not change: frozen weights, tied weights and the best weights.

A file that several checkpoints have in common is a hard link in each, so each folder is whole by
itself. Damage to such a file reaches all of them, so there is always a second source: the model as
it is built, the run's best.safetensors, or a second copy, which every other checkpoint has.
"""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import as_bytes
from trainlib.checkpoint.files import fingerprint
from trainlib.distributed.unwrapping import plain_name, plain_state_dict, unwrap

FROZEN = "_frozen"
WORTH_SHARING = 2**20  # Bytes. With less to gain, a checkpoint keeps the plain layout.
_SMALLEST = 2**12  # A reference to a smaller tensor would save little.
_WIDTH = 1021

Tensors = dict[str, dict[str, Tensor]]  # For each object, its tensors by their keys.


def signature(tensor: Tensor) -> str:
    """A digest that is computed on the tensor's device, at the speed of its memory.

    torch's version counter would be free, but misses writes through `.data`. So the bytes are laid
    out as a table of integers, and the sums of its rows and of its columns are hashed. The odd
    width keeps a change to every value, such as that of its sign, from cancelling out.
    """
    data = as_bytes(tensor.detach())
    data = data.clone() if data.storage_offset() % 8 else data
    end = len(data) // (8 * _WIDTH) * 8 * _WIDTH
    table = data[:end].view(torch.int64).view(-1, _WIDTH)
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
    """Plans the checkpoints of one run. Make it on process 0, before a checkpoint is loaded."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        state = {} if model is None else plain_state_dict(model)
        large = {key: value for key, value in state.items() if _can_share(value)}
        is_large = sum(tensor.nbytes for tensor in large.values()) >= WORTH_SHARING
        self._as_built = {key: signature(value) for key, value in large.items() if is_large}
        self._last_seen: dict[str, str] = {}
        self._restless: set[str] = set()  # They do not train, but have been seen to change.
        self._of_best: tuple[str, dict[str, str]] = "", {}  # Its id, and its signatures.
        self._sound: set[tuple[int, int, int]] = set()  # Files that have been read or written.

    def take_out(self, folder: Path, tensors: Tensors, best_id: str) -> store.Shared:
        """Remove from `tensors` what need not be written for the checkpoint `folder`.

        If no earlier checkpoint has the frozen tensors, they become an object of their own.
        `best_id` changes whenever the best weights do.
        """
        shared = store.Shared()
        earlier = [path for path in store.by_step(folder.parent).values() if path != folder][-2:]
        _take_out_ties(tensors, shared.references)
        self._take_out_frozen(tensors, shared, earlier, best_id)
        best = tensors.get("best", {})
        if sum(tensor.nbytes for tensor in best.values()) >= WORTH_SHARING:
            shared.contents["best"] = {"id": best_id, "keys": sorted(best)}
            if earlier:
                self._link(shared, "best", shared.contents["best"], earlier[-1])
        for name in shared.links:
            del tensors[name]
        return shared

    def _take_out_frozen(
        self, tensors: Tensors, shared: store.Shared, earlier: list[Path], best_id: str
    ) -> None:
        last = _contents(earlier[-1]).get(FROZEN, {}) if earlier else {}
        frozen, as_built = self._find_frozen(tensors.get("model", {}), last)
        if sum(tensors["model"][key].nbytes for key in frozen) < WORTH_SHARING:
            return
        tensors[FROZEN] = {key: tensors["model"][key] for key in frozen}
        if self._of_best[0] != best_id:
            self._of_best = best_id, {}
        for name, known in {"model": dict(frozen), "ema": {}, "best": self._of_best[1]}.items():
            own = tensors.get(name, {})
            for key in [key for key in frozen if _can_share(own.get(key))]:
                known[key] = known.get(key) or signature(own[key])
                if known[key] == frozen[key]:
                    del own[key]
                    shared.references.setdefault(name, {})[key] = [FROZEN, key]

        content = {"keys": sorted(frozen), "signatures": frozen, "as_built": as_built}
        shared.contents[FROZEN] = content
        if last.get("as_built") and frozen.items() <= last["signatures"].items():
            self._link(shared, FROZEN, last, earlier[-1])  # Also if some have since been thawed.
        elif len(earlier) == 2 and _edition(earlier[0], FROZEN) != _edition(earlier[1], FROZEN):
            self._link(shared, FROZEN, content, earlier[0])

    def _find_frozen(
        self, own: dict[str, Tensor], last: Mapping[str, Any]
    ) -> tuple[dict[str, str], bool]:
        """The signatures of the tensors that do not train, and that nothing else changes; and
        whether all of them are as the run began.
        """
        if self._model is None or not self._as_built:
            return {}, True
        parameters = unwrap(self._model).named_parameters(remove_duplicate=False)
        training = {plain_name(name) for name, parameter in parameters if parameter.requires_grad}
        now = {k: signature(t) for k, t in own.items() if k not in training and _can_share(t)}
        saved = last.get("signatures", {})
        before, self._last_seen = saved | self._last_seen, now
        self._restless |= {key for key in now if before.get(key, now[key]) != now[key]}

        # A resumed run does not load init_from, so only its checkpoint knows what that gave.
        at_first = self._as_built | (saved if last.get("as_built") else {})
        as_built = {key: now[key] for key in now if now[key] == at_first.get(key)}
        left_out = as_built.keys() | self._restless
        later = [key for key in now if key in before and key not in left_out]
        # Those cost a second copy of the whole file, so they have to be a large part of it.
        if sum(own[key].nbytes for key in later) <= sum(own[key].nbytes for key in as_built) / 4:
            return as_built, True
        return as_built | {key: now[key] for key in later}, False

    def _link(self, shared: store.Shared, name: str, content: Any, folder: Path) -> None:
        """Take the file from that checkpoint, if it has this content and is whole."""
        file, edition = folder / f"{name}.safetensors", _edition(folder, name)
        if edition is None or _contents(folder).get(name) != content:
            return
        with suppress(OSError, ValueError, KeyError):
            expected = store.read_manifest(folder)[file.name]
            if edition in self._sound or fingerprint(file) == expected:
                self._sound.add(edition)
                shared.links[name], shared.contents[name] = (file, expected), content

    def note_written(self, folder: Path) -> None:
        self._sound |= {e for name in (FROZEN, "best") if (e := _edition(folder, name))}


def _contents(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(store.read_sharing(folder).get("contents", {}))
    return {}


def _edition(folder: Path, name: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        facts = (folder / f"{name}.safetensors").stat()
        return facts.st_ino, facts.st_size, facts.st_mtime_ns
    return None
