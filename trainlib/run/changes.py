"""What a run has changed on the model, the data and the recipe, and no `state_dict` holds."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import safetensors.torch
import torch
from torch import nn

from trainlib.checkpoint.encoding import decode, encode, take_apart
from trainlib.data.attributes import GENERATORS, digest
from trainlib.data.generators import state_accessors, states_of
from trainlib.data.nests import leaves, to_device
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import rank
from trainlib.distributed.unwrapping import address
from trainlib.errors import UserError, name_some
from trainlib.run.attributes import ABSENT, Attributes, Path, get_attribute, name_of, set_attribute
from trainlib.seeding import CPU

# A change has its "path", who it was made "by", and one of: its "value"; the path that it is the
# "same_as" in a new launch; "unsaved", with its "kind"; or nothing, if it was deleted.
Change = dict[str, Any]
_AT_START, _LATER, _PASSES, _COUNTING = "a run:before hook", "a later hook", "passes", "counting"
_FLAGS = ("training", "requires_grad")
_SCALARS = (bool, int, float, str, type(None))
_STAMPS = (*_SCALARS, bytes)
_MOST_TENSORS = 1000
_SMALL = 2**20  # Bytes.


class Changes:
    """Saves what hooks set, and sets it again on resume. See `Attributes` for the `roots`.

    Whatever code has changed them, it also saves the model's flags, the states of generators, and
    what a module carries from pass to pass. What a dataset sets by itself is taken for a cache.
    """

    def __init__(self, roots: Mapping[str, Any], device: torch.device = CPU) -> None:
        self._roots, self._device = dict(roots), device
        self._attributes = Attributes(roots)
        self._as_built, self._flags = self._look(), self._read_flags()
        self._made_by: dict[Path, str] = {}
        self._loaded: list[Change] = []
        self.lacking: dict[Path, Change] = {}  # Unsaved, and not set again since the resume.

    @contextmanager
    def noting(self, event: str) -> Iterator[None]:
        """Put it around a hook."""
        is_rare = event.startswith(("run", "epoch", "eval"))
        if is_rare:
            self._attributes = Attributes(self._roots)
        most_bytes = 2**27 if is_rare else 2**16
        before = self._attributes.read(most_bytes)
        yield
        for path in self._attributes.changed(before, self._attributes.read(most_bytes)):
            self._made_by[path] = _AT_START if event == "run:before" else _LATER
            if path[-1] is not None or event == "run:before":  # One entry more is not the rest.
                self.lacking.pop(path, None)
        if is_rare:
            self._attributes = Attributes(self._roots)

    def _look(self) -> dict[Path, Any]:
        attributes = Attributes(self._roots)
        paths, values, stamps = attributes.read(_SMALL)
        found = dict(zip([*paths, *attributes.mutables], [*values, *stamps], strict=True))
        generators = {p: v for p, v in attributes.mutables.items() if isinstance(v, GENERATORS)}
        return found | {path: states_of(generator) for path, generator in generators.items()}

    def _read_flags(self) -> dict[Path, bool]:
        model = self._roots["model"]
        parts = {"training": model.named_modules(), "requires_grad": model.named_parameters()}
        return {_flag(name, f): getattr(part, f) for f in _FLAGS for name, part in parts[f]}

    def _note_flags(self, made_by: str) -> None:
        before, self._flags = self._flags, self._read_flags()
        self._made_by |= {p: made_by for p, is_on in self._flags.items() if before.get(p) != is_on}

    def _describe(self) -> list[Change]:
        self._note_flags(_LATER)
        in_weights = set(map(address, self._roots["model"].state_dict().values())) - {None}
        homes = {id(value): path for path, value in reversed(self._as_built.items())}
        changes = dict(self.lacking)
        for path, made_by in (self._find_carried(in_weights) | self._made_by).items():
            is_inside_another = any(self._made_by.get(path[:n]) == _LATER for n in range(len(path)))
            if is_inside_another or path in changes:
                continue
            value = self.read(path)
            change: Change = {"path": path, "by": made_by}
            if path[-1] is not None and type(value) not in _SCALARS and id(value) in homes:
                change |= {"same_as": homes[id(value)], "kind": _kind(value)}
            elif (tensors := _tensors_of(value)) is None:
                change |= {} if value is ABSENT else {"unsaved": True, "kind": _kind(value)}
            elif tensors and in_weights.issuperset(map(address, tensors)):
                continue
            else:
                change |= {"value": value, "on_device": not all(t.is_cpu for t in tensors)}
            changes[path] = change
        return list(changes.values())

    def _find_carried(self, in_weights: set[int | None]) -> dict[Path, str]:
        """What has changed, and no hook has set: a generator, a counter or a hidden state.

        A module's attributes go together, as a cache and its length do, so it is all of them or
        none. Large ones are taken for activations, and a lone flag for that of a cache elsewhere.
        """
        carried, by_module = {}, defaultdict(list)
        for path, now in self._look().items():
            before = self._as_built.get(path, ABSENT)
            is_same = now is before or (type(now) is type(before) in _STAMPS and now == before)
            if is_same or path in self._made_by or path[-1] in _FLAGS:
                continue
            value = get_attribute(self._roots, path[:-1] if path[-1] is None else path)
            owner = path[:-2] if path[-1] is None else path[:-1]
            if path[-1] is None and isinstance(value, GENERATORS):
                if path[0] in ("model", "recipe"):  # The loaders seed those of the data.
                    carried[path] = _PASSES
            elif address(value) not in in_weights and path[0] == "model":
                by_module[owner].append(path)
        for owner, paths in by_module.items():
            values = [*map(self.read, paths)]
            tensors = _tensors_of(values)
            is_state = tensors is not None and sum(t.nbytes for t in tensors) <= _SMALL
            is_state = is_state and not any(getattr(v, "requires_grad", 0) for v in leaves(values))
            is_module = isinstance(get_attribute(self._roots, owner), nn.Module)
            if is_state and is_module and any(type(value) is not bool for value in values):
                is_counting = all(type(value) in _SCALARS for value in values)
                carried |= dict.fromkeys(paths, _COUNTING if is_counting else _PASSES)
        return carried

    def read(self, path: Path) -> Any:
        value = get_attribute(self._roots, path[:-1] if path[-1] is None else path)
        if path[-1] is None and isinstance(value, GENERATORS):
            return state_accessors(value)[0]()
        return list(value) if path[-1] is None and isinstance(value, deque) else value

    def apply(self, change: Change) -> None:
        path = change["path"]
        if "same_as" in change:
            value = self._as_built.get(change["same_as"], ABSENT)
        else:
            value = deepcopy(change["value"]) if "value" in change else ABSENT
            value = to_device(value, self._device) if change.get("on_device") else value
        owner = get_attribute(self._roots, path[:-1])
        if "unsaved" in change or ("same_as" in change and value is ABSENT):
            self.lacking[path] = change
        elif path[-1] is None and isinstance(owner, GENERATORS):
            state_accessors(owner)[1](value)
        else:
            set_attribute(self._roots, path, value)
        if change["by"] in (_AT_START, _LATER):
            self._made_by[path] = change["by"]

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes. Each has its own changes, unless they are all alike."""
        tree, tensors = encode(self._describe(), "changes")
        digests = gather(digest(json.dumps(tree), *tensors.values()))
        parts = gather((tree, tensors)) if len(set(digests)) > 1 else [(tree, tensors)]
        return {"processes": [decode(*part) for part in parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state["processes"][rank() % len(state["processes"])]
        for change in self._loaded:
            if change["by"] != _AT_START or "unsaved" in change:
                self.apply(change)
        self._flags = self._read_flags()

    def settle(self) -> None:
        """Call it after the "run:before" hooks, which on resume would undo what later ones set."""
        self._note_flags(_AT_START)
        for change in self._loaded:
            is_set_anew = change["by"] == _AT_START and change["path"] in self._made_by
            if not is_set_anew and "unsaved" not in change:
                self.apply(change)
        self._attributes, self._flags = Attributes(self._roots), self._read_flags()

    def of_the_model(self) -> list[Any]:
        """For a weight file's metadata, as JSON: what `apply_to_model` takes.

        It leaves out the tensors that the passes carry, which may hold training samples.
        """
        stored = []
        for change in self._describe():
            path = change["path"]
            if path[0] != "model" or path[-1] in _FLAGS or change["by"] == _PASSES:
                continue
            tree, tensors = encode(change, "changes")
            if sum(tensor.nbytes for tensor in tensors.values()) > 8 * _SMALL:
                unsaved = {"path": path, "by": _LATER, "unsaved": True, "kind": ""}
                tree, tensors = encode(unsaved, "changes")
            stored.append([tree, safetensors.torch.save(tensors).hex() if tensors else ""])
        return stored


def changeable(model: nn.Module, recipe: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    """The roots of all that a recipe's hooks may change."""
    loader = recipe.loader
    trained = {"dataset": loader.dataset, "collate": loader.collate_fn} if loader else {}
    return {"model": model, **trained, "data": data, "recipe": vars(recipe.module)}


def apply_to_model(model: nn.Module, stored: list[Any], device: torch.device) -> None:
    """Give a model that was just built what hooks had set on it when its weights were stored."""
    if not stored:
        return
    changes = Changes({"model": model}, device)
    for tree, tensors in stored:
        changes.apply(
            decode(tree, safetensors.torch.load(bytes.fromhex(tensors)) if tensors else {})
        )
    built = {path: changes.read(path) for path in changes.lacking}
    # What the built model does not have is a hook's own record, or else its use raises.
    others = [
        name_of(path)
        for path, value in built.items()
        if value is not ABSENT
        and value is not None
        and _kind(value) != changes.lacking[path]["kind"]
    ]
    if others:
        raise UserError(
            f"A hook had replaced {name_some(others)} when these weights were stored, and no file "
            "can hold that. Make it a buffer, or let build_model set it from `progress`."
        )


def from_format_2(switches: Mapping[Any, bool], of_the_data: Mapping[Path, Any]) -> dict[str, Any]:
    """The state for what a checkpoint of format 1 or 2 has under "switches" and in its "loader"."""
    flags = {_flag(name, flag.removeprefix("later ")): on for (flag, name), on in switches.items()}
    values = {**of_the_data, **flags}
    return {"processes": [[{"path": p, "by": _LATER, "value": v} for p, v in values.items()]]}


def _flag(name: str, flag: str) -> Path:
    return "model", *filter(None, name.split(".")), flag


def _tensors_of(value: Any) -> list[torch.Tensor] | None:
    """Those that it holds, or None if no checkpoint can hold it."""
    try:
        tensors = list(take_apart(value, "")[1].values())
    except (UserError, RecursionError):
        return None
    return tensors if len(tensors) <= _MOST_TENSORS else None


def _kind(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
