"""Optimizer state by parameter name, so that it does not depend on the order of the groups."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.arguments import parameters
from trainlib.distributed.fsdp import is_shard, shard_like
from trainlib.distributed.unwrapping import optimizers_in, plain_name, unwrap
from trainlib.errors import UserError, name_some

_NOT_SETTINGS = ("params", "param_names")


def with_members(objects: Mapping[str, Any]) -> dict[str, Any]:
    """The objects, with each member of a combined optimizer as "<name>.<member>" in its place."""
    each: dict[str, Any] = {}
    for name, thing in objects.items():
        members = optimizers_in(thing) or {"": thing}
        each |= {f"{name}.{key}" if key else name: member for key, member in members.items()}
    return each


def _saved_parameters(objects: Mapping[str, Any]) -> dict[str, nn.Parameter]:
    return {
        f"{title}.{plain_name(name)}": parameter
        for title, module in sorted(objects.items(), reverse=True)
        if isinstance(module, nn.Module)
        for name, parameter in unwrap(module).named_parameters()
    }


def _names(optimizer: Optimizer, objects: Mapping[str, Any]) -> list[list[str]]:
    """Each group's parameter names: the optimizer's own, or a saved module's, or else numbers."""
    groups = optimizer.param_groups
    own = [list(group.get("param_names", ())) for group in groups]
    if len({name for names in own for name in names}) == sum(len(g["params"]) for g in groups):
        return own
    known = {id(parameter): name for name, parameter in _saved_parameters(objects).items()}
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
    if saved.get("initial_lr") and now.get("initial_lr"):  # A scheduler has moved on from there.
        for key in saved.keys() & {"lr", "unscaled_lr"}:
            changed[key] = saved[key] * (now["initial_lr"] / saved["initial_lr"])
    return saved | changed


def _at_rates_of(now: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A saved group as it would stand if it had been built with the multipliers of `now`."""
    factor = now.get("lr_mult", 1) / saved["lr_mult"] if saved.get("lr_mult") else 1
    rates = {k: v * factor for k, v in saved.items() if v and re.search(r"(^|_)lr$", k)}
    return saved | rates | {k: now[k] for k in now.keys() & {"name", "lr_mult", "weight_decay"}}


def _regrow(optimizer: Optimizer, saved: list[dict[str, Any]], objects: Mapping[str, Any]) -> None:
    """Give the optimizer the parameters and groups that the saved one gained during its run."""
    groups, names = optimizer.param_groups, _names(optimizer, objects)
    # An optimizer's own names count from the module that it was built for.
    by_name, prefix = _saved_parameters(objects), "model."
    if names[0]:
        full = next((name for name, p in by_name.items() if p is groups[0]["params"][0]), "")
        prefix = full.removesuffix(names[0][0])
    added = []
    if hasattr(optimizer, "frozen_at_first"):  # In older runs, only built groups have these keys.
        marks = saved[0].keys() & {"name", "lr_mult"}
        added = [group for group in saved if group.get("added") or marks - group.keys()]
    elif names == [g["params"][: len(own)] for own, g in zip(names, saved, strict=False)]:
        added = saved[len(groups) :]
        for group, own, then in zip(groups, names, saved, strict=False):
            gained = [name for name in then["params"][len(own) :] if prefix + name in by_name]
            group["params"] += [by_name[prefix + name] for name in gained]
            group.get("param_names", []).extend(gained)
    for group in added:
        if all(prefix + name in by_name for name in group["params"]):
            given = {"params": [by_name[prefix + name] for name in group["params"]]}
            own_names = {"param_names": group["params"]} if "param_names" in groups[0] else {}
            optimizer.add_param_group(group | given | own_names)


def _follow_first_group(
    group: dict[str, Any], first_then: dict[str, Any], first_now: dict[str, Any]
) -> None:
    """A group that was added during the run takes the new settings where it had the old ones."""
    for key in group.keys() & first_then.keys() - {"params", "name"}:
        if repr(group[key]) == repr(first_then[key]):
            group[key] = first_now[key]


def load_optimizer_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    objects: Mapping[str, Any],
    rebuilt: Rebuilt | None = None,
) -> None:
    """The groups get back their lr and the like, and must be the saved groups, unless `rebuilt`.

    Older runs stored no frozen parameters, and their `layer_decay` counted other layers.
    """
    saved_groups, built = saved["param_groups"], len(optimizer.param_groups)
    for group in saved_groups:  # Older runs used a key that schedule-free optimizers also write.
        if "scheduled_lr" in group and group.keys() & {"initial_lr", "lr_multiplier"}:
            group.setdefault("unscaled_lr", group["scheduled_lr"])
    _regrow(optimizer, saved_groups, objects)
    group_of = {name: i for i, group in enumerate(saved_groups) for name in group["params"]}
    same_group = {frozenset(g["params"]) or g.get("name"): i for i, g in enumerate(saved_groups)}
    left_out = getattr(optimizer, "frozen_at_first", {}).keys() - group_of.keys()
    with_rate = next((i for i, group in enumerate(saved_groups) if group.get("lr_mult")), None)
    as_built = dict(enumerate(rebuilt.before or ())) if rebuilt else {}
    groups = optimizer.state_dict()["param_groups"]
    is_layered = all(re.search(r"layer\d", g[0].get("name", "")) for g in (groups, saved_groups))
    by_name: dict[str, int] = {}
    for number, (group, names) in enumerate(zip(groups, _names(optimizer, objects), strict=True)):
        by_name.update(zip(names, group["params"], strict=True))
        if number >= built:
            _follow_first_group(group, saved_groups[0], groups[0])
            continue
        stored = frozenset(names) - left_out
        index = exact = same_group.get(stored or group.get("name"))
        may_differ = (rebuilt and rebuilt.may_regroup) or (is_layered and stored <= group_of.keys())
        if exact is None and stored and not may_differ:
            raise UserError(
                f"The optimizer's group of {name_some(names, 3)} is not among the saved ones. "
                "Build it as before, and load it together with the same modules."
            )
        if exact is None:  # It goes on from a group of one of its parameters, or else from any.
            index = next((group_of[name] for name in names if name in group_of), with_rate)
        if index is not None:
            now, then = _settings(group), _settings(saved_groups[index])
            if exact is None and "lr_mult" in now:
                then = _at_rates_of(now, then)
            if rebuilt:
                then = _merge_settings(optimizer, now, then, as_built.get(index))
            group.update(then)
    gone = group_of.keys() - by_name.keys()
    state = {by_name.get(n, n): entry for n, entry in saved["state"].items() if n not in gone}
    held = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(held):
        if is_shard(parameter) and index in state:
            state[index] = {key: shard_like(v, parameter) for key, v in state[index].items()}
    live_groups = optimizer.param_groups
    optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
    # torch has made new groups. An optimizer that wraps another shares the old ones with it.
    for live, loaded in zip(live_groups, optimizer.param_groups, strict=True):
        live.update(loaded)
    optimizer.param_groups[:] = live_groups

    # Fused kernels walk a parameter and its moments side by side in memory, without checking.
    for parameter in held:
        entry = {} if parameter.is_contiguous() else optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
