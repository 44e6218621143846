"""Avoid storing again what does not change: frozen weights, tied weights and the best weights.

Within a checkpoint, a tensor that has several names is stored once, and the others refer to it.

Between checkpoints, an unchanged file is a hard link, so each folder is complete by itself. It
links to the checkpoint before the previous one. Consecutive checkpoints never share a file, so if
one is damaged, the one before it is not.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import signature
from trainlib.distributed.unwrapping import plain_name, unwrap
from trainlib.internals.tensors import shares_memory

FROZEN = "_frozen"  # The name of the state that holds the model's frozen tensors.
MIN_SHARED_BYTES = 2**20  # Bytes. With less to gain, a checkpoint keeps the plain layout.
_MIN_TENSOR_BYTES = 2**12  # A reference to a smaller tensor would save little.


class Sharing:
    """Decides which tensors each checkpoint of one training need not write. Use it on process 0.

    Args:
        model: What is saved as "model". Unless that is a module, no tensor counts as frozen.
        keep: How many checkpoints are kept.
    """

    def __init__(self, model: object, keep: int | None) -> None:
        self._model = model if isinstance(model, nn.Module) else None
        self._keep = keep
        self._newest: list[Path] = []  # The last few checkpoints, oldest first.
        # The signatures of the model's untrained tensors at the previous save, by key.
        self._previous_signatures: dict[str, str] = {}
        # The keys of untrained tensors that have changed all the same, such as running statistics.
        self._changing: set[str] = set()
        # The best weights seldom change, so their signatures are cached until their id does.
        self._best_id = ""
        self._best_signatures: dict[str, str] = {}

    def take_out(
        self, folder: Path, tensors: dict[str, dict[str, Tensor]], best_id: str
    ) -> store.Shared:
        """Remove from `tensors` what need not be written, and return where it is stored instead.

        Args:
            folder: The checkpoint that is about to be written.
            tensors: Each state's tensors. The model's frozen ones move to a new state, `FROZEN`.
            best_id: Any text that changes whenever the state "best" does.
        """
        if best_id != self._best_id:
            self._best_id = best_id
            self._best_signatures = {}
        shared = store.Shared()
        # The folder is listed only once. Not every save since then need have been written.
        known = self._newest or store.by_step(folder.parent).values()
        last_two = list(filter(Path.exists, known))[-2:]
        self._newest = last_two if folder in last_two else [*last_two, folder]

        _take_out_ties(tensors, shared)
        frozen = self._find_frozen(tensors.get("model", {}), tensors.get("best", {}), last_two)
        if frozen:
            self._take_out_frozen(tensors, frozen, shared)
        _take_out_best_if_current(tensors, shared)
        best = tensors.get("best", {})
        if _total_bytes(best, best) >= MIN_SHARED_BYTES:
            shared.contents["best"] = {"id": best_id, "keys": sorted(best)}

        # The checkpoint before this one. There is none to protect if it is about to be pruned.
        previous = [] if self._keep == 1 else [other for other in last_two if other != folder][-1:]
        for name in shared.contents:
            if any(_try_link(shared, name, source, previous) for source in last_two):
                del tensors[name]
        return shared

    def _find_frozen(
        self, tensors: dict[str, Tensor], best: dict[str, Tensor], checkpoints: list[Path]
    ) -> dict[str, str]:
        """Return the signatures, by key, of the model's tensors that go into the state `FROZEN`.

        These neither train nor have changed between two saves. `best` has the best weights, and
        `checkpoints` ends with the newest one, if there is any.
        """
        tensors = {key: tensor for key, tensor in tensors.items() if _can_share(tensor)}
        if self._model is None or _total_bytes(tensors, tensors) < MIN_SHARED_BYTES:
            return {}
        stored = _stored_contents(checkpoints[-1], FROZEN) if checkpoints else {}
        trainable = trainable_keys(self._model)
        signatures = {}
        for key, tensor in tensors.items():
            if key not in trainable:
                # If it is one of the best weights too, it has not changed since their id did.
                is_shared = _can_share(best.get(key)) and _view(best[key]) == _view(tensor)
                known = is_shared and self._best_signatures.get(key)
                signatures[key] = known or signature(tensor)

        unchanged = {}
        already_stored = {}
        for key, digest in signatures.items():
            if self._previous_signatures.get(key, digest) != digest:
                self._changing.add(key)
            if key not in self._changing:
                unchanged[key] = digest
                if stored.get(key) == digest:
                    already_stored[key] = digest
        self._previous_signatures = signatures

        # Adding a tensor means writing the whole file again, so it must grow by over a quarter.
        has_grown = _total_bytes(tensors, unchanged) > 1.25 * _total_bytes(tensors, already_stored)
        frozen = unchanged if has_grown else already_stored
        return frozen if _total_bytes(tensors, frozen) >= MIN_SHARED_BYTES else {}

    def _take_out_frozen(
        self, tensors: dict[str, dict[str, Tensor]], frozen: dict[str, str], shared: store.Shared
    ) -> None:
        """Move the tensors with the signatures `frozen` from the model's state to `FROZEN`.

        Equal tensors in the EMA and in the best weights become references to it too.
        """
        tensors[FROZEN] = {key: tensors["model"][key] for key in frozen}
        shared.contents[FROZEN] = frozen
        for name in ("model", "ema", "best"):
            state = tensors.get(name, {})
            signatures = self._best_signatures if name == "best" else {}
            for key, frozen_signature in frozen.items():
                if not _can_share(state.get(key)):
                    continue
                if shares_memory(state[key], tensors[FROZEN][key]):  # As the model's and EMA's do.
                    signatures[key] = frozen_signature
                elif key not in signatures:
                    signatures[key] = signature(state[key])
                if signatures[key] == frozen_signature:
                    del state[key]
                    shared.references.setdefault(name, {})[key] = [FROZEN, key]


def trainable_keys(model: nn.Module) -> set[str]:
    """Return the state-dict keys of the parameters that train, with each name of a tied one."""
    parameters = unwrap(model).named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, parameter in parameters if parameter.requires_grad}


def _take_out_ties(tensors: dict[str, dict[str, Tensor]], shared: store.Shared) -> None:
    """Keep a tied tensor under its first key in a state, and make its other keys references."""
    ties = []
    saved_bytes = 0
    for name, state in tensors.items():
        first_keys: dict[object, str] = {}
        for key, tensor in state.items():
            if _can_share(tensor):
                first_key = first_keys.setdefault(_view(tensor), key)
                if first_key != key:
                    ties.append((name, key, first_key))
                    saved_bytes += tensor.nbytes
    if saved_bytes >= MIN_SHARED_BYTES:
        for name, key, first_key in ties:
            del tensors[name][key]
            shared.references.setdefault(name, {})[key] = [name, first_key]


def _take_out_best_if_current(tensors: dict[str, dict[str, Tensor]], shared: store.Shared) -> None:
    """If the best weights are the model's present ones, make them references to those."""
    best = tensors.get("best", {})
    model = tensors.get("model", {})
    keys = [key for key in best if _can_share(best[key]) and _can_share(model.get(key))]
    if _total_bytes(best, keys) < MIN_SHARED_BYTES:
        return
    if all(signature(best[key]) == signature(model[key]) for key in keys):
        for key in keys:
            del best[key]
            shared.references.setdefault("best", {})[key] = ["model", key]


def _try_link(shared: store.Shared, name: str, source: Path, previous: list[Path]) -> bool:
    """Plan a hard link to a state's file in the checkpoint `source`, and return whether it can be.

    That file must be intact and hold all that `shared.contents[name]` describes. It may hold more,
    such as tensors that have since been unfrozen. `previous` has the one checkpoint, if any, with
    which the new one must share no file.
    """
    file = source / f"{name}.safetensors"
    contents = _stored_contents(source, name)
    with suppress(OSError, ValueError, KeyError):
        if any(file.samefile(checkpoint / file.name) for checkpoint in previous):
            return False
        if not shared.contents[name].items() <= contents.items():
            return False
        expected = store.read_manifest(source)[file.name]
        # `is_intact` trusts a file whose size and time are unchanged, which a failing disk does not
        # change either. So a file that will be the only copy is read again at each save.
        if (previous and store.is_intact(source)) or not store.mismatch(file, expected):
            shared.links.append((file, expected))
            shared.contents[name] = contents
            return True
    return False


def _stored_contents(checkpoint: Path, name: str) -> dict[str, Any]:
    """Return the `Shared.contents` that a checkpoint has for a state, or {} if it has none."""
    try:
        return dict(store.read_sharing(checkpoint)["contents"][name])
    except (OSError, ValueError, KeyError):
        return {}


def _can_share(value: object) -> bool:
    """Return whether a value is an ordinary dense tensor that is large enough to be worth it."""
    if type(value) is not Tensor or value.layout != torch.strided:
        return False
    return not (value.is_quantized or value.is_complex()) and value.nbytes >= _MIN_TENSOR_BYTES


def _view(tensor: Tensor) -> tuple[object, ...]:
    """Return what two tensors have in common if they show the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _total_bytes(tensors: dict[str, Tensor], keys: Iterable[str]) -> int:
    return sum(tensors[key].nbytes for key in keys)
