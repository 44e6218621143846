"""Save and restore what a run changes on the model, the data and the recipe outside `state_dict`s.

If a hook sets `model.temperature = 0.5` in epoch 3, a resume in epoch 4 must set it again.
attributes.py explains the paths that address such attributes.
"""

import json
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from types import ModuleType
from typing import Any, Protocol, Required, TypedDict

import safetensors.torch
import torch
from torch import Tensor, nn

from trainlib.checkpoint.encoding import decode, encode
from trainlib.data.attributes import GENERATORS, digest
from trainlib.data.generators import pickled_states, state_accessors
from trainlib.data.loader import Loader
from trainlib.data.nested import leaves, to_device
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import rank
from trainlib.distributed.unwrapping import address
from trainlib.errors import UserError
from trainlib.recipe.attributes import (
    ABSENT,
    AttributePath,
    Attributes,
    UserValue,
    get_attribute,
    is_contents,
    is_for_logging,
    name_of,
    object_path,
    set_attribute,
)
from trainlib.recipe.importing import is_from_trainlib
from trainlib.recipe.stored_values import (
    SCALARS,
    from_state,
    repr_digest,
    storable_tensors,
    to_state,
)
from trainlib.seeding import CPU

log = logging.getLogger("trainlib")

# What has made a change. Checkpoints store these texts.
_START_HOOK = "a run:before hook"
_LATER_HOOK = "a later hook"
_FORWARD_PASSES = "passes"  # Such as a hidden state, or a generator's state.
_COUNTER = "counting"  # Forward passes too, but they have changed only scalars.

_FLAGS = ("training", "requires_grad")
_COMPARED_BY_VALUE = (*SCALARS, bytes)
_SMALL_BYTES = 2**20


class Change(TypedDict, total=False):
    """A changed attribute, as it is stored. With only `path` and `by`, it was deleted."""

    path: Required[AttributePath]
    by: Required[str]
    # Either its value is stored,
    value: UserValue
    is_state: bool  # Whether `value` has to go through `from_state`.
    on_device: bool
    # or it is an object that a new launch has too, at this path,
    same_as: AttributePath
    # or it could not be stored.
    unsaved: bool
    kind: str  # In the last two cases: the value's `repr_digest`, or "too large".


class Changes:
    """Saves what hooks set, and sets it again on resume. See `Attributes` for the `roots`.

    It also saves these, whatever code has changed them: the model's `training` and `requires_grad`
    flags, the states of random generators, and what a module carries from one pass to the next.
    What a dataset sets by itself is taken for a cache, and is not saved.

    Attributes:
        unrestored: The changes that a resume could not restore, and no hook has made again since.
    """

    def __init__(self, roots: Mapping[str, UserValue], device: torch.device = CPU) -> None:
        self._roots = dict(roots)
        self._device = device
        self._attributes: Attributes | None = None  # The last walk, if the next hook can use it.
        self._initial = self._read_all()
        self._flags = self._read_flags()
        self._made_by: dict[AttributePath, str] = {}  # The kind of hook that last changed a path.
        self._loaded: list[Change] = []
        self.unrestored: dict[AttributePath, Change] = {}

    def track_hook(self, event: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Return a user's hook, wrapped so that what it changes is saved."""
        is_undone_by_validation = event.startswith(("eval:before", "eval_step"))
        if is_from_trainlib(hook) or is_undone_by_validation:
            return hook
        return self._tracking(event)(hook)  # A context manager is a decorator too.

    @contextmanager
    def _tracking(self, event: str) -> Iterator[None]:
        """Record the paths that a hook of this event changes inside the block."""
        # Only a rare event can afford to search for new objects, and to compare large ones.
        is_rare = event.startswith(("run", "epoch", "eval"))
        last_walk = None if is_rare else self._attributes
        attributes = last_walk or Attributes(self._roots)
        self._attributes = None if is_rare else attributes
        max_bytes = 2**27 if is_rare else 2**16
        before = attributes.read(max_bytes)
        yield
        for path in attributes.changed(before, attributes.read(max_bytes)):
            self._made_by[path] = _START_HOOK if event == "run:before" else _LATER_HOOK
            # A later hook that appends to a list does not bring back the entries that were lost.
            if path[-1] is not None or event == "run:before":
                self.unrestored.pop(path, None)

    def _read_all(self) -> dict[AttributePath, UserValue]:
        """Return each attribute's value, and for contents, a stand-in that changes with them."""
        attributes = Attributes(self._roots)
        snapshot = attributes.read(_SMALL_BYTES)
        found = snapshot.by_path()
        for (path, value), version in zip(
            attributes.mutables.items(), snapshot.versions, strict=True
        ):
            found[path] = pickled_states(value) if isinstance(value, GENERATORS) else version
        return found

    def _read_flags(self) -> dict[AttributePath, bool]:
        """Return each module's `training` and each parameter's `requires_grad`."""
        model = self._roots["model"]
        flags = {}
        for name, module in model.named_modules():
            flags[_flag_path(name, "training")] = module.training
        for name, parameter in model.named_parameters():
            flags[_flag_path(name, "requires_grad")] = parameter.requires_grad
        return flags

    def _record_changed_flags(self, made_by: str) -> None:
        before = self._flags
        self._flags = self._read_flags()
        for path, flag in self._flags.items():
            if before.get(path) != flag:
                self._made_by[path] = made_by

    def has_hook_changes_outside_the_model(self) -> bool:
        """Return whether a hook has changed the data or the recipe's globals since the start."""
        return any(path[0] != "model" and by == _LATER_HOOK for path, by in self._made_by.items())

    def _list_changes(self) -> list[Change]:
        """Return all changes since the objects were built, sorted by name."""
        self._record_changed_flags(_LATER_HOOK)
        weight_addresses = set(map(address, self._roots["model"].state_dict().values())) - {None}
        # Reversed, so that an object with several paths gets its first.
        initial_paths = {id(value): path for path, value in reversed(self._initial.items())}
        changes = dict(self.unrestored)
        for path, made_by in (self._find_carried_state(weight_addresses) | self._made_by).items():
            parents = [path[:length] for length in range(len(path))]
            is_saved_with_parent = _LATER_HOOK in map(self._made_by.get, parents)
            if is_saved_with_parent or path in changes:
                continue
            change = self._describe(path, made_by, initial_paths, weight_addresses)
            if change:
                changes[path] = change

        # A module with a new private attribute that cannot be stored has only been moved or set up
        # again, as by `to`. Of its changes, only the flags count.
        set_up_again = set()
        for path, change in changes.items():
            is_private = str(path[-1]).startswith("_")
            if "unsaved" in change and is_private and isinstance(self.read(path[:-1]), nn.Module):
                set_up_again.add(path[:-1])
        kept = [path for path in changes if path[:-1] not in set_up_again or path[-1] in _FLAGS]
        return [changes[path] for path in sorted(kept, key=name_of)]

    def _describe(
        self,
        path: AttributePath,
        made_by: str,
        initial_paths: Mapping[int, AttributePath],
        weight_addresses: set[int | None],
    ) -> Change | None:
        """Return the record of one changed attribute, or None if it needs no saving.

        Args:
            path: The attribute.
            made_by: What has changed it.
            initial_paths: By their ids, the paths of the objects that a new launch has too.
            weight_addresses: The memory addresses of the tensors in the model's `state_dict`.
        """
        value = self.read(path)
        if is_for_logging(value):
            return None
        change: Change = {"path": path, "by": made_by}
        if not is_contents(path) and type(value) not in SCALARS and id(value) in initial_paths:
            return {**change, "same_as": initial_paths[id(value)], "kind": repr_digest(value)}
        if value is ABSENT:
            return change
        state = to_state(value, self._initial.get(path))
        tensors = storable_tensors(state)
        # Such a text may come from the environment, and its hook sets it again anyway.
        may_be_secret = made_by == _START_HOOK and path[0] != "model" and isinstance(value, str)
        if tensors is None or may_be_secret:
            return {**change, "unsaved": True, "kind": repr_digest(value)}
        if tensors and weight_addresses.issuperset(map(address, tensors)):
            return None
        on_device = not all(tensor.is_cpu for tensor in tensors)
        return {**change, "value": state, "is_state": state is not value, "on_device": on_device}

    def _find_carried_state(self, weight_addresses: set[int | None]) -> dict[AttributePath, str]:
        """Return the generators, counters and hidden states that have changed without a hook.

        Each path maps to its `Change.by`. A module's changed attributes are returned all or none,
        since they may depend on each other, as a cache and its length do.
        """
        carried = {}
        paths_by_owner: dict[AttributePath, list[AttributePath]] = defaultdict(list)
        for path, current in self._read_all().items():
            is_unchanged = _is_same(current, self._initial.get(path, ABSENT))
            if is_unchanged or path in self._made_by or path[-1] in _FLAGS:
                continue
            value = get_attribute(self._roots, object_path(path))
            if is_contents(path) and isinstance(value, GENERATORS):
                if path[0] in ("model", "recipe"):  # The loaders seed the data's generators.
                    carried[path] = _FORWARD_PASSES
            elif (
                path[0] == "model"
                and address(value) not in weight_addresses
                and not getattr(value, "grad_fn", None)  # That would be an activation.
            ):
                paths_by_owner[object_path(path)[:-1]].append(path)
        for owner, paths in paths_by_owner.items():
            values = [self.read(path) for path in paths]
            if _looks_like_state(values) and isinstance(
                get_attribute(self._roots, owner), nn.Module
            ):
                only_scalars = all(type(value) in SCALARS for value in values)
                carried |= dict.fromkeys(paths, _COUNTER if only_scalars else _FORWARD_PASSES)
        return carried

    def read(self, path: AttributePath) -> UserValue:
        """Return the value at a path, or ABSENT. A generator's contents are its state."""
        value = get_attribute(self._roots, object_path(path))
        if is_contents(path) and isinstance(value, GENERATORS):
            get_state, _ = state_accessors(value)
            return get_state()
        if is_contents(path) and isinstance(value, deque):
            return list(value)
        return value

    def apply(self, change: Change) -> None:
        """Make a stored change again. One that cannot be made is added to `unrestored`."""
        path = change["path"]
        value = self._restored_value(change)
        owner = get_attribute(self._roots, path[:-1])
        if "unsaved" in change or ("same_as" in change and value is ABSENT):
            self.unrestored[path] = change
        elif is_contents(path) and isinstance(owner, GENERATORS):
            _, set_state = state_accessors(owner)
            set_state(value)
        else:
            set_attribute(self._roots, path, value)
        if change["by"] in (_START_HOOK, _LATER_HOOK):
            self._made_by[path] = change["by"]

    def _restored_value(self, change: Change) -> UserValue:
        """Return the value that a change sets, or ABSENT if there is none."""
        if "same_as" in change:
            return self._initial.get(change["same_as"], ABSENT)
        if "value" not in change:
            return ABSENT
        value = deepcopy(change["value"])  # `reapply` applies the same change again.
        if change.get("on_device"):
            value = to_device(value, self._device)
        if change.get("is_state"):
            value = from_state(value, self._initial.get(change["path"]))
        return value

    def state_dict(self) -> dict[str, Any]:
        """Return each process's changes, or one list if all agree. Call it on all processes."""
        tree, tensors = encode(self._list_changes(), "changes")
        digests = gather(digest(json.dumps(tree), *tensors.values()))
        parts = gather((tree, tensors)) if len(set(digests)) > 1 else [(tree, tensors)]
        return {"processes": [decode(*part) for part in parts]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Apply this process's changes, except those that the "run:before" hooks will make."""
        by_process = state["processes"]
        self._loaded = by_process[rank() % len(by_process)]
        for change in self._loaded:
            if change["by"] != _START_HOOK or "unsaved" in change:
                self.apply(change)
        self._flags = self._read_flags()

    def reapply(self) -> None:
        """Apply the loaded changes again. Call it after the "run:before" hooks.

        Those hooks also run on resume, where they may overwrite what later hooks had set.
        """
        self._record_changed_flags(_START_HOOK)
        for change in self._loaded:
            was_made_again = change["by"] == _START_HOOK and change["path"] in self._made_by
            if not was_made_again and "unsaved" not in change:
                self.apply(change)
        self._attributes = None
        self._flags = self._read_flags()

    def for_weight_file(self) -> list[Any]:
        """Return the model's changes as JSON, for a weight file. `apply_to_model` takes them.

        The tensors that forward passes carry are left out, since they may hold training samples.
        """
        stored = []
        for change in self._list_changes():
            path = change["path"]
            if path[0] != "model" or path[-1] in _FLAGS or change["by"] == _FORWARD_PASSES:
                continue
            if "same_as" in change:
                change = self._inline_reference(change)
            if _is_large(storable_tensors(change) or []):
                change = {"path": path, "by": _LATER_HOOK, "unsaved": True, "kind": "too large"}
            tree, tensors = encode(change, "changes")
            stored.append([tree, safetensors.torch.save(tensors).hex() if tensors else ""])
        return stored

    def _inline_reference(self, change: Change) -> Change:
        """Return a `same_as` change with the value itself, since a weight file has only the model.

        The reference stays if the value cannot be stored, or holds tensors that the model has.
        """
        path = change["path"]
        value = self.read(path)
        state = to_state(value, self._initial.get(path))
        tensors = storable_tensors(state)
        if tensors is None or (tensors and change["same_as"][0] == "model"):
            return change
        return {"path": path, "by": _LATER_HOOK, "value": state, "is_state": state is not value}


def _is_same(value: object, other: object) -> bool:
    """Compare scalars and bytes by value, and anything else by identity."""
    if type(value) is type(other) and type(value) in _COMPARED_BY_VALUE and value == other:
        return True
    return value is other


def _looks_like_state(values: list[UserValue]) -> bool:
    """Return whether a module's changed attributes are state to save, and not a cache.

    Large tensors are taken for activations, and booleans alone for the flags of a cache elsewhere.
    """
    tensors = storable_tensors(values)
    if tensors is None or _is_large(tensors):
        return False
    if any(getattr(leaf, "requires_grad", False) for leaf in leaves(values)):
        return False
    return any(type(value) is not bool for value in values)


def _is_large(tensors: list[Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors) > _SMALL_BYTES


def _flag_path(name: str, flag: str) -> AttributePath:
    """Return the path of a flag of the module or parameter with that dotted name."""
    return "model", *filter(None, name.split(".")), flag


class _Recipe(Protocol):
    """The part of `Recipe` that `change_roots` needs."""

    module: ModuleType
    loader: Loader | None


def change_roots(
    model: nn.Module, recipe: _Recipe, data: Mapping[str, Any]
) -> dict[str, UserValue]:
    """Return the roots for `Changes`: all objects that a recipe's hooks may change."""
    loader = recipe.loader
    of_the_loader = {"dataset": loader.dataset, "collate": loader.collate_fn} if loader else {}
    return {"model": model, **of_the_loader, "data": data, "recipe": vars(recipe.module)}


def apply_to_model(model: nn.Module, stored: list[Any], device: torch.device) -> None:
    """Give a newly built model what hooks had set on it when its weights were stored.

    If that could not be stored and the new model has something else there, the attribute is
    deleted, so that any use of it fails. A submodule in that state is an error right away.
    """
    if not stored:
        return
    roots = {"model": model}
    changes = Changes(roots, device)
    for tree, hex_tensors in stored:
        tensors = safetensors.torch.load(bytes.fromhex(hex_tensors)) if hex_tensors else {}
        changes.apply(decode(tree, tensors))
    for path, change in changes.unrestored.items():
        initial = changes.read(path)
        if initial is ABSENT or initial is None or change["kind"] == repr_digest(initial):
            continue
        if is_contents(path) and change["kind"] != "too large":  # Such as a hook's own log.
            continue
        message = (
            f"A hook had set {name_of(path)} when these weights were stored, and their file cannot "
            "hold it. Make it a buffer, or let build_model set it from `progress`."
        )
        if isinstance(initial, nn.Module):
            raise UserError(message)
        log.info(f"{message} The model goes without it, which will do if only training uses it.")
        set_attribute(roots, object_path(path), ABSENT)


def from_format_2(
    switches: Mapping[tuple[str, str], bool], data_changes: Mapping[AttributePath, UserValue]
) -> dict[str, Any]:
    """Return the state of a `Changes` for a checkpoint of format 1 or 2.

    Args:
        switches: The checkpoint's "switches": the model's flags, by flag and dotted name.
        data_changes: The "changes" in the checkpoint's "loader".
    """
    values = dict(data_changes)
    for (flag, name), is_on in switches.items():
        values[_flag_path(name, flag.removeprefix("later "))] = is_on
    changes = [{"path": path, "by": _LATER_HOOK, "value": value} for path, value in values.items()]
    return {"processes": [changes]}
