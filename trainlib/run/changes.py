"""What a run has changed on the model, the data and the recipe, and no `state_dict` holds."""

import json
from collections import deque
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
from trainlib.data.nests import to_device
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import rank
from trainlib.distributed.unwrapping import address
from trainlib.errors import UserError, name_some
from trainlib.run.attributes import ABSENT, Attributes, Path, get_attribute, name_of, set_attribute
from trainlib.seeding import CPU

# A change has its "path", whether it was made "at_start" by a "run:before" hook, and one of: its
# "value"; the path that it is the "same_as" in a new launch; "unsaved", with its kind; or nothing,
# if it was deleted.
Change = dict[str, Any]
_FLAGS = ("training", "requires_grad")
_SCALARS = (bool, int, float, str, type(None))
_MOST_TENSORS, _MOST_BYTES_IN_WEIGHTS = 1000, 2**23


class Changes:
    """Saves what hooks set, and sets it again on resume. See `Attributes` for the `roots`.

    Whatever code has changed them, it also saves the model's flags, its counters and the states of
    its generators. The rest of what a forward pass or a dataset sets is mostly a cache.
    """

    def __init__(self, roots: Mapping[str, Any], device: torch.device = CPU) -> None:
        self._roots, self._device = dict(roots), device
        self._attributes = Attributes(roots)
        self._as_built = self._last_look = self._look()
        self._at_start: dict[Path, bool] = {}  # For each path that has changed.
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
            self._at_start[path] = event == "run:before"
            if path[-1] is not None or event == "run:before":  # An entry more is not the rest.
                self.lacking.pop(path, None)
        if is_rare:
            self._attributes = Attributes(self._roots)

    def _look(self) -> dict[Path, Any]:
        paths, values, _ = (attributes := Attributes(self._roots)).read(0)
        found = dict(zip(paths, values, strict=True))
        for name, parameter in self._roots["model"].named_parameters():
            found["model", *name.split("."), "requires_grad"] = parameter.requires_grad
        generators = [
            p for p, value in attributes.mutables.items() if isinstance(value, GENERATORS)
        ]
        return found | {path: states_of(attributes.mutables[path]) for path in generators}

    def _note_the_rest(self, *, at_start: bool) -> None:
        before, now = self._last_look, self._look()
        changed = [path for path in now if now[path] is not before.get(path, ABSENT)]
        # A number beside a new tensor is as likely the length of a cache.
        caches = {path[:-1] for path in changed if type(now[path]) not in (bool, int, float)}
        for path in changed:
            if path[-1] is None:  # The loaders seed those of the data.
                is_state = path[0] in ("model", "recipe") and now[path] != before.get(path)
            else:
                is_counter = type(now[path]) in (int, float) and path[:-1] not in caches
                is_state = path[0] == "model" and (is_counter or path[-1] in _FLAGS)
            if is_state:
                self._at_start[path] = at_start
        self._last_look = now

    def _describe(self) -> list[Change]:
        self._note_the_rest(at_start=False)
        if not self._at_start:
            return list(self.lacking.values())
        homes = {id(value): path for path, value in reversed(self._as_built.items())}
        in_weights = set(map(address, self._roots["model"].state_dict().values())) - {None}
        changes = dict(self.lacking)
        for path, at_start in self._at_start.items():
            is_inside_another = any(self._at_start.get(path[:n]) is False for n in range(len(path)))
            if is_inside_another or path in changes:
                continue
            value, change = self._read(path), {"path": path, "at_start": at_start}
            if path[-1] is not None and type(value) not in _SCALARS and id(value) in homes:
                change |= {"same_as": homes[id(value)], "kind": _kind(value)}
            elif value is not ABSENT:
                try:
                    tensors = list(take_apart(value, "")[1].values())
                except (UserError, RecursionError):
                    tensors = None
                if tensors is None or len(tensors) > _MOST_TENSORS:
                    change |= {"unsaved": True, "kind": _kind(value)}
                elif tensors and in_weights.issuperset(map(address, tensors)):
                    continue
                else:
                    change |= {"value": value, "on_device": any(not t.is_cpu for t in tensors)}
            changes[path] = change
        return list(changes.values())

    def _read(self, path: Path) -> Any:
        value = get_attribute(self._roots, path[:-1] if path[-1] is None else path)
        if path[-1] is None and isinstance(value, GENERATORS):
            return state_accessors(value)[0]()
        return list(value) if path[-1] is None and isinstance(value, deque) else value

    def _apply(self, change: Change) -> None:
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
        self._at_start[path] = change["at_start"]

    def state_dict(self) -> dict[str, Any]:
        """Call it on all processes. Each has its own changes, unless they are all alike."""
        tree, tensors = encode(self._describe(), "changes")
        digests = gather(digest(json.dumps(tree), *tensors.values()))
        parts = gather((tree, tensors)) if len(set(digests)) > 1 else [(tree, tensors)]
        return {"processes": [decode(*part) for part in parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state["processes"][rank() % len(state["processes"])]
        for change in self._loaded:
            if not change["at_start"] or "unsaved" in change:
                self._apply(change)
        self._last_look = self._look()

    def settle(self) -> None:
        """Call it after the "run:before" hooks, which on resume would undo what later ones set."""
        self._note_the_rest(at_start=True)
        for change in self._loaded:
            is_set_anew = change["at_start"] and change["path"] in self._at_start
            if not is_set_anew and "unsaved" not in change:
                self._apply(change)
        self._attributes, self._last_look = Attributes(self._roots), self._look()

    def lacking_names(self) -> list[str]:
        return [name_of(path) for path in self.lacking]

    def of_the_model(self) -> list[Any]:
        """For a weight file's metadata, as JSON: what `apply_to_model` takes."""
        stored = []
        for change in self._describe():
            if change["path"][0] == "model" and change["path"][-1] not in _FLAGS:
                tree, tensors = encode(change, "changes")
                if sum(tensor.nbytes for tensor in tensors.values()) > _MOST_BYTES_IN_WEIGHTS:
                    unsaved = {"path": change["path"], "at_start": False, "unsaved": True}
                    tree, tensors = encode(unsaved | {"kind": ""}, "changes")
                stored.append([tree, safetensors.torch.save(tensors).hex() if tensors else ""])
        return stored


def apply_to_model(model: nn.Module, stored: list[Any], device: torch.device) -> None:
    """Give a model that was just built what hooks had set on it when its weights were stored."""
    if not stored:
        return
    changes = Changes({"model": model}, device)
    for tree, tensors in stored:
        changes._apply(
            decode(tree, safetensors.torch.load(bytes.fromhex(tensors)) if tensors else {})
        )
    built = {path: get_attribute({"model": model}, path) for path in changes.lacking}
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
            "can hold that. Let build_model set it: here its `progress` is that of the weights."
        )


def from_format_2(switches: Mapping[Any, bool], of_the_data: Mapping[Path, Any]) -> dict[str, Any]:
    """The state for what a checkpoint of format 1 or 2 has under "switches" and in its "loader"."""
    changes = [{"path": path, "at_start": False, "value": v} for path, v in of_the_data.items()]
    for (flag, name), is_on in switches.items():
        path = ("model", *filter(None, name.split(".")), flag.removeprefix("later "))
        changes.append({"path": path, "at_start": False, "value": is_on})
    return {"processes": [changes]}


def _kind(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))
