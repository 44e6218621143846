"""Optimizer state by parameter name, so that it does not depend on the order of the groups."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.arguments import parameters
from trainlib.distributed.fsdp import is_shard, shard_like
from trainlib.distributed.unwrapping import plain_name, unwrap
from trainlib.errors import UserError, name_some

_NOT_SETTINGS = ("params", "param_names")


def _names(optimizer: Optimizer, objects: Mapping[str, Any]) -> list[list[str]]:
    """Each group's parameter names: the optimizer's own, or a saved module's, or else numbers."""
    groups = optimizer.param_groups
    own = [list(group.get("param_names", ())) for group in groups]
    if len({name for names in own for name in names}) == sum(len(g["params"]) for g in groups):
        return own
    known = {
        id(parameter): f"{title}.{plain_name(name)}"
        for title, module in sorted(objects.items(), reverse=True)
        if isinstance(module, nn.Module)
        for name, parameter in unwrap(module).named_parameters()
    }
    return [
        [known.get(id(p), f"#{number}.{index}") for index, p in enumerate(group["params"])]
        for number, group in enumerate(groups)
    ]


def optimizer_state(optimizer: Optimizer, objects: Mapping[str, Any]) -> dict[str, Any]:
    state = optimizer.state_dict()
    by_index: dict[int, str] = {}
    groups = []
    for group, names in zip(state["param_groups"], _names(optimizer, objects), strict=True):
        by_index.update(zip(group["params"], names, strict=True))
        groups.append(_settings(group) | {"params": names})
    by_name = {by_index.get(index, index): entry for index, entry in state["state"].items()}
    return {**state, "state": by_name, "param_groups": groups}


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of all that each group holds beside its parameters."""
    return [deepcopy(_settings(group)) for group in optimizer.param_groups]


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_SETTINGS}


@dataclass
class Rebuilt:
    """Says that an optimizer may have been built with other settings than the saved one."""

    before: list[dict[str, Any]] | None  # The saved one's `group_settings` as built, if known.
    may_regroup: bool


def _merge_settings(
    optimizer: Optimizer, now: dict[str, Any], saved: dict[str, Any], before: dict[str, Any] | None
) -> dict[str, Any]:
    """The saved group, except for what is built otherwise `now` than it was `before`.

    A group also holds what training has made of it: Prodigy's step size, or a rate set by a hook.
    """
    if before is None:  # Then any setting that differs from the saved value counts as changed.
        settings = {*parameters(type(optimizer))[0], "name", "lr_mult", "initial_lr"}
        before = now | {key: value for key, value in saved.items() if key in settings}
    changed = {k: v for k, v in now.items() if k not in saved or repr(v) != repr(before.get(k))}
    if saved.get("initial_lr") and "initial_lr" in now:  # A scheduler has moved on from there.
        changed["lr"] = saved["lr"] * (now["initial_lr"] / saved["initial_lr"])
    return saved | changed


def load_optimizer_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    objects: Mapping[str, Any],
    rebuilt: Rebuilt | None = None,
) -> None:
    """The groups get back their lr and the like, and must be the saved groups, unless `rebuilt`."""
    saved_groups = saved["param_groups"]
    group_of = {name: i for i, group in enumerate(saved_groups) for name in group["params"]}
    same_group = {frozenset(group["params"]): i for i, group in enumerate(saved_groups)}
    as_built = dict(enumerate(rebuilt.before or ())) if rebuilt else {}
    groups = optimizer.state_dict()["param_groups"]
    by_name: dict[str, int] = {}
    for group, names in zip(groups, _names(optimizer, objects), strict=True):
        by_name.update(zip(names, group["params"], strict=True))
        index = same_group.get(frozenset(names))
        if index is None and not (rebuilt and rebuilt.may_regroup):
            raise UserError(
                f"The optimizer's group of {name_some(names, 3)} is not among the saved ones. "
                "Build it as before, and load it together with the same modules."
            )
        if index is None:
            index = next((group_of[name] for name in names if name in group_of), None)
        if index is not None:
            now, then = _settings(group), _settings(saved_groups[index])
            if rebuilt:
                then = _merge_settings(optimizer, now, then, as_built.get(index))
            group.update(then)
    gone = group_of.keys() - by_name.keys()
    state = {by_name.get(n, n): entry for n, entry in saved["state"].items() if n not in gone}
    held = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(held):
        if is_shard(parameter) and index in state:
            state[index] = {key: shard_like(v, parameter) for key, v in state[index].items()}
    optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})

    # Fused kernels walk a parameter and its moments side by side in memory, without checking.
    for parameter in held:
        entry = {} if parameter.is_contiguous() else optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
