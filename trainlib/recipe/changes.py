"""What a run has changed on the model, the data and the recipe, and no `state_dict` holds."""

import inspect
import json
import logging
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy, deepcopy
from enum import Enum
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import nn

from trainlib.checkpoint.encoding import decode, encode, take_apart
from trainlib.data.attributes import GENERATORS, digest
from trainlib.data.generators import state_accessors, states_of
from trainlib.data.nested import leaves, to_device
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import rank
from trainlib.distributed.unwrapping import address
from trainlib.errors import UserError
from trainlib.recipe.attributes import (
    ABSENT,
    Attributes,
    Path,
    get_attribute,
    is_a_tool,
    name_of,
    set_attribute,
)
from trainlib.seeding import CPU

log = logging.getLogger("trainlib")

# A change has its "path", who it was made "by", and one of: its "value"; the path that it is the
# "same_as" in a new launch; "unsaved", with its "kind"; or nothing, if it was deleted.
Change = dict[str, Any]
_AT_START, _LATER, _PASSES, _COUNTING = "a run:before hook", "a later hook", "passes", "counting"
_FLAGS = ("training", "requires_grad")
_SCALARS = (bool, int, float, str, type(None))
_PLAIN = (dict, OrderedDict, Counter, list, tuple, torch.Size)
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

    def noting_hook(self, event: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Return a user's hook, wrapped so that what it changes is saved."""
        is_ours = str(getattr(hook, "__module__", "")).startswith("trainlib.")
        if is_ours or event.startswith(("eval:before", "eval_step")):  # Validation undoes those.
            return hook
        return self.noting(event)(hook)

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

    def has_hook_changes_outside_the_model(self) -> bool:
        return any(path[0] != "model" and by == _LATER for path, by in self._made_by.items())

    def describe(self) -> list[Change]:
        self._note_flags(_LATER)
        in_weights = set(map(address, self._roots["model"].state_dict().values())) - {None}
        homes = {id(value): path for path, value in reversed(self._as_built.items())}
        changes = dict(self.lacking)
        for path, made_by in (self._find_carried(in_weights) | self._made_by).items():
            value = self.read(path)
            is_inside_another = any(self._made_by.get(path[:n]) == _LATER for n in range(len(path)))
            if is_inside_another or path in changes or is_a_tool(value):
                continue
            change: Change = {"path": path, "by": made_by}
            state = _state_of(value, self._as_built.get(path))
            tensors = _tensors_of(state)
            if made_by == _AT_START and path[0] != "model" and isinstance(value, str):
                tensors = None  # It may be a secret from the environment, and is set again anyway.
            if path[-1] is not None and type(value) not in _SCALARS and id(value) in homes:
                change |= {"same_as": homes[id(value)], "kind": _kind(value)}
            elif tensors is None:
                change |= {} if value is ABSENT else {"unsaved": True, "kind": _kind(value)}
            elif tensors and in_weights.issuperset(map(address, tensors)):
                continue
            else:
                change |= {"value": state, "is_state": state is not value}
                change["on_device"] = not all(tensor.is_cpu for tensor in tensors)
            changes[path] = change
        # A layer that has set such a thing in private was only moved or set up anew, as by `to`.
        set_up = {p[:-1] for p, c in changes.items() if "unsaved" in c and str(p[-1])[0] == "_"}
        set_up = {path for path in set_up if isinstance(self.read(path), nn.Module)}
        kept = [path for path in changes if path[:-1] not in set_up or path[-1] in _FLAGS]
        return [changes[path] for path in sorted(kept, key=name_of)]

    def _find_carried(self, in_weights: set[int | None]) -> dict[Path, str]:
        """What has changed, and no hook has set: a generator, a counter or a hidden state.

        A module's attributes go together, as a cache and its length do, so it is all of them or
        none. Large ones are taken for activations, and a lone flag for that of a cache elsewhere.
        """
        carried = {}
        by_module: dict[Path, list[Path]] = defaultdict(list)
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
            elif path[0] == "model" and address(value) not in in_weights:
                by_module[owner] += [] if getattr(value, "grad_fn", None) else [path]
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
            value = _rebuilt(value, self._as_built.get(path)) if change.get("is_state") else value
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
        tree, tensors = encode(self.describe(), "changes")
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
        for change in self.describe():
            path = change["path"]
            if path[0] != "model" or path[-1] in _FLAGS or change["by"] == _PASSES:
                continue
            state = _state_of(value := self.read(path), self._as_built.get(path))
            held = _tensors_of(state) if "same_as" in change else None
            if held == [] or (held and change["same_as"][0] != "model"):
                change = {"path": path, "by": _LATER, "value": state}
                change["is_state"] = state is not value
            if sum(tensor.nbytes for tensor in _tensors_of(change) or ()) > _SMALL:
                change = {"path": path, "by": _LATER, "unsaved": True, "kind": "too large"}
            tree, tensors = encode(change, "changes")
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
    for path, change in changes.lacking.items():
        built, name = changes.read(path), name_of(path)
        if built is ABSENT or built is None or change["kind"] == _kind(built):
            continue
        if path[-1] is None and change["kind"] != "too large":  # Such as a hook's own record.
            continue
        message = (
            f"A hook had set {name} when these weights were stored, and their file cannot hold it. "
            "Make it a buffer, or let build_model set it from `progress`."
        )
        if isinstance(built, nn.Module):
            raise UserError(message)
        log.info(f"{message} The model goes without it, which will do if only training uses it.")
        set_attribute({"model": model}, path[:-1] if path[-1] is None else path, ABSENT)


def from_format_2(switches: Mapping[Any, bool], of_the_data: Mapping[Path, Any]) -> dict[str, Any]:
    """The state for what a checkpoint of format 1 or 2 has under "switches" and in its "loader"."""
    flags = {_flag(name, flag.removeprefix("later ")): on for (flag, name), on in switches.items()}
    values = {**of_the_data, **flags}
    return {"processes": [[{"path": p, "by": _LATER, "value": v} for p, v in values.items()]]}


def _flag(name: str, flag: str) -> Path:
    return "model", *filter(None, name.split(".")), flag


def _state_of(value: Any, built: Any) -> Any:
    """For an object of the same class as the one that was built: what `_rebuilt` needs."""
    if type(value) is not type(built) or type(value) in (*_SCALARS, *_PLAIN):
        return value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, dict | list | tuple | deque):
        return dict(value) if isinstance(value, dict) else list(value)
    if inspect.isroutine(value) or isinstance(value, nn.Module | torch.Tensor | type | partial):
        return value
    return dict(getattr(value, "__dict__", {})) or value


def _rebuilt(state: Any, built: Any) -> Any:
    if isinstance(built, Enum):
        return type(built)[state]
    if isinstance(built, tuple):
        return type(built)(*state)
    new = copy(built)
    set_attribute(new if isinstance(new, dict | list | deque) else vars(new), (None,), state)
    return new


def _tensors_of(value: Any) -> list[torch.Tensor] | None:
    """Those that it holds, or None if a checkpoint cannot give it back as it is."""

    def is_plain(value: Any) -> bool:
        if not isinstance(value, Mapping | list | tuple):
            return True
        parts = value.values() if isinstance(value, Mapping) else value
        return type(value) in _PLAIN and all(map(is_plain, parts))

    try:
        tensors = list(take_apart(value, "")[1].values())
    except (UserError, RecursionError):
        return None
    return tensors if len(tensors) <= _MOST_TENSORS and is_plain(value) else None


def _kind(value: Any) -> str:
    """It is the same for an equal object in another process."""
    return digest(re.sub(r" at 0x\w+", "", repr(value)))[:16]
