"""Save and load an optimizer's state by parameter name.

torch identifies parameters by their position, so its state depends on the order of the groups. We
store the same state dict with names in place of those indices.

A group's "settings" are all its entries but the parameters: `lr`, `betas`, and so on. Beside
torch's own, a group from `build_optimizer` or under `build_scheduler` can have these:

    name          A label, such as "layer3.bias".
    lr_mult       The group's lr as a multiple of the optimizer's.
    initial_lr    The lr with which the group was built.
    unscaled_lr   The scheduled lr, before it is multiplied by `lr_multiplier`.
    added         True if `add_param_group` added the group during training.

An optimizer from `build_optimizer` also has the attribute `initially_frozen`: the parameters, by
name, that were frozen when it was built.
"""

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
from trainlib.distributed.unwrapping import optimizers_in, parameters_of, plain_name, unwrap
from trainlib.errors import UserError, name_some

ParamGroup = dict[str, Any]


@dataclass
class Rebuilt:
    """Tells a load that the optimizer may have been built with other settings than the saved one.

    Attributes:
        before: The `group_settings` of the saved optimizer right after it was built, if known.
        may_regroup: Whether the parameters may be split into other groups than the saved ones.
    """

    before: list[ParamGroup] | None
    may_regroup: bool


def flatten_optimizers(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the objects, with a combined optimizer replaced by its members as "<name>.<member>".

    Optimizers are also taken out of Accelerate's wrapper.
    """
    flat = {}
    for name, value in objects.items():
        members = optimizers_in(value) or {"": value}
        for member_name, member in members.items():
            flat[f"{name}.{member_name}" if member_name else name] = member
    return flat


def group_settings(optimizer: Optimizer) -> list[ParamGroup]:
    """Return a deep copy of each group's settings."""
    return [deepcopy(_settings(group)) for group in optimizer.param_groups]


def _settings(group: ParamGroup) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _module_parameters(objects: Mapping[str, object]) -> dict[str, nn.Parameter]:
    """Return the parameters of all modules among the objects, as "<object>.<parameter>"."""
    found = {}
    # Sorted, so that the name of a parameter in two modules does not depend on their order.
    for module_name, module in sorted(objects.items(), reverse=True):
        if isinstance(module, nn.Module):
            for name, parameter in unwrap(module).named_parameters():
                found[f"{module_name}.{plain_name(name)}"] = parameter
    return found


def _parameter_names(optimizer: Optimizer, objects: Mapping[str, object]) -> list[list[str]]:
    """Return the names under which each group's parameters are saved.

    These are the optimizer's own `param_names`, if each parameter has a different one. Otherwise a
    parameter is named after its module among `objects`, or else "#<group>.<position>".
    """
    groups = optimizer.param_groups
    own_names = [list(group.get("param_names", ())) for group in groups]
    if len(set().union(*own_names)) == len(parameters_of(optimizer)):
        return own_names
    name_of = {parameter: name for name, parameter in _module_parameters(objects).items()}
    return [
        [name_of.get(p, f"#{number}.{position}") for position, p in enumerate(group["params"])]
        for number, group in enumerate(groups)
    ]


def optimizer_state(optimizer: Optimizer, objects: Mapping[str, object]) -> dict[str, Any]:
    """Return `optimizer.state_dict()`, with parameter names in place of indices."""
    packed = optimizer.state_dict()
    name_of: dict[int, str] = {}
    groups = []
    names_by_group = _parameter_names(optimizer, objects)
    for group, names in zip(packed["param_groups"], names_by_group, strict=True):
        name_of.update(zip(group["params"], names, strict=True))
        groups.append(_settings(group) | {"params": names})
    # Some optimizers also keep state that belongs to no parameter. Its key stays as it is.
    state = {name_of.get(index, index): entry for index, entry in packed["state"].items()}
    return {**packed, "state": state, "param_groups": groups}


def load_optimizer_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    objects: Mapping[str, object],
    rebuilt: Rebuilt | None = None,
) -> None:
    """Load what `optimizer_state` returned: each parameter's state, and each group's settings.

    The optimizer must have been built with the same groups, unless `rebuilt` allows otherwise.
    """
    saved_groups = saved["param_groups"]
    for group in saved_groups:
        # Older checkpoints call `unscaled_lr` "scheduled_lr". Schedule-free optimizers write that
        # key too, so it is ours only if the group also has a key of a scheduler's.
        if "scheduled_lr" in group and group.keys() & {"initial_lr", "lr_multiplier"}:
            group.setdefault("unscaled_lr", group["scheduled_lr"])

    built_count = len(optimizer.param_groups)  # The next line appends the added groups to these.
    _restore_added_parameters(optimizer, saved_groups, objects)

    # Make a state dict in torch's own form, where parameters are indices. For its groups, take the
    # optimizer's present ones and write the saved settings into them.
    groups = optimizer.state_dict()["param_groups"]
    names_by_group = _parameter_names(optimizer, objects)
    _restore_settings(optimizer, groups[:built_count], names_by_group, saved_groups, rebuilt)
    for group in groups[built_count:]:
        _inherit_changed_settings(group, saved_groups[0], groups[0])

    index_of: dict[str, int] = {}
    for group, names in zip(groups, names_by_group, strict=True):
        index_of.update(zip(names, group["params"], strict=True))
    # Drop the state of parameters that the optimizer no longer has. A key that is no parameter's
    # name, which some optimizers use for global state, stays as it is.
    removed = {name for group in saved_groups for name in group["params"]} - index_of.keys()
    state = {
        index_of.get(name, name): entry
        for name, entry in saved["state"].items()
        if name not in removed
    }
    for index, parameter in enumerate(parameters_of(optimizer)):
        if is_shard(parameter) and index in state:
            state[index] = {key: shard_like(v, parameter) for key, v in state[index].items()}

    # `load_state_dict` makes new group dicts. An optimizer that wraps another shares the old dicts
    # with it, so we put those back, with the loaded values.
    original_groups = optimizer.param_groups
    optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})
    for original, loaded in zip(original_groups, optimizer.param_groups, strict=True):
        original.update(loaded)
    optimizer.param_groups[:] = original_groups
    _match_parameter_strides(optimizer)


def _restore_added_parameters(
    optimizer: Optimizer, saved_groups: list[ParamGroup], objects: Mapping[str, object]
) -> None:
    """Give a new optimizer the parameters and groups that the saved one gained during training.

    An optimizer from `build_optimizer` marks its added groups. For any other, whatever the saved
    groups have beyond the present ones counts as added. A parameter that is in none of the modules
    among `objects` cannot be restored, and neither can an added group that has one.
    """
    groups = optimizer.param_groups
    names_by_group = _parameter_names(optimizer, objects)
    available = _module_parameters(objects)

    # A saved name can lack the start of its key in `available`: for an optimizer of
    # `model.head`, "weight" means "model.head.weight". The first parameter shows that prefix.
    # If the first group is empty, assume that the optimizer is for the object named "model".
    prefix = "model."
    if names_by_group[0]:
        first = groups[0]["params"][0]
        full_name = next((name for name, p in available.items() if p is first), "")
        prefix = full_name.removesuffix(names_by_group[0][0])

    added_groups = []
    if hasattr(optimizer, "initially_frozen"):  # It is from `build_optimizer`.
        # Older checkpoints have no "added". There, an added group lacks the keys of a built one.
        built_keys = saved_groups[0].keys() & {"name", "lr_mult"}
        added_groups = [g for g in saved_groups if g.get("added") or built_keys - g.keys()]
    elif names_by_group == [
        saved["params"][: len(names)]
        for names, saved in zip(names_by_group, saved_groups, strict=False)
    ]:
        # Each saved group starts with the parameters that its group has now. The rest were added.
        added_groups = saved_groups[len(groups) :]
        for group, saved in zip(groups, saved_groups, strict=False):
            for name in saved["params"][len(group["params"]) :]:
                if prefix + name in available:
                    group["params"].append(available[prefix + name])
                    group.get("param_names", []).append(name)

    for saved in added_groups:
        names = saved["params"]
        if all(prefix + name in available for name in names):
            group = saved | {"params": [available[prefix + name] for name in names]}
            if "param_names" in groups[0]:  # torch wants names in all groups or in none.
                group["param_names"] = names
            optimizer.add_param_group(group)


def _restore_settings(
    optimizer: Optimizer,
    groups: list[ParamGroup],
    names_by_group: list[list[str]],
    saved_groups: list[ParamGroup],
    rebuilt: Rebuilt | None,
) -> None:
    """Update each of `groups` with the settings of the saved group that has the same parameters.

    A group without such a match is "regrouped". That raises UserError, unless `rebuilt` allows it
    or an older checkpoint explains it. The group then takes the settings of the saved group that
    had the first of its parameters, adapted to its own `lr_mult`. If none of its parameters was
    saved, it takes those of the first saved group whose `lr_mult` is above 0.
    """
    # These find a saved group's index in those three ways. An empty group goes by its name.
    index_by_members = {
        frozenset(saved["params"]) or saved.get("name"): index
        for index, saved in enumerate(saved_groups)
    }
    index_by_parameter = {
        name: index for index, saved in enumerate(saved_groups) for name in saved["params"]
    }
    fallback_index = next((i for i, saved in enumerate(saved_groups) if saved.get("lr_mult")), None)

    # Older checkpoints differ in two ways. They have no frozen parameters, and their `layer_decay`
    # counted layers differently, so the same config now gives other groups.
    never_saved = getattr(optimizer, "initially_frozen", {}).keys() - index_by_parameter.keys()
    has_layer_decay = all(
        re.search(r"layer\d", group.get("name", "")) for group in (groups[0], saved_groups[0])
    )

    for group, names in zip(groups, names_by_group, strict=False):
        members = frozenset(names) - never_saved  # A group with none left needs no match.
        index = index_by_members.get(members or group.get("name"))
        is_regrouped = index is None
        if is_regrouped:
            is_other_layer_decay = has_layer_decay and members <= index_by_parameter.keys()
            if members and not (is_other_layer_decay or (rebuilt and rebuilt.may_regroup)):
                raise UserError(
                    f"The optimizer's group of {name_some(names, 3)} is not among the saved ones. "
                    "Build it as before, and load it together with the same modules."
                )
            related = (index_by_parameter[name] for name in names if name in index_by_parameter)
            index = next(related, fallback_index)
        if index is None:  # Nothing saved applies, so the group stays as it was built.
            continue

        current = _settings(group)
        restored = _settings(saved_groups[index])
        if is_regrouped and "lr_mult" in current:
            restored = _adapt_to_group(restored, current)
        if rebuilt:
            # It is None if `before` is unknown, or if the saved group was added during training.
            built_then = dict(enumerate(rebuilt.before or ())).get(index)
            restored |= _changed_settings(optimizer, current, restored, built_then)
        group.update(restored)


def _adapt_to_group(saved: ParamGroup, current: ParamGroup) -> ParamGroup:
    """Return another group's saved settings, with the `lr_mult`, decay and name of `current`."""
    factor = current["lr_mult"] / saved["lr_mult"] if saved.get("lr_mult") else 1
    # Every learning rate scales with `lr_mult`: "lr", "initial_lr", "unscaled_lr" and the like.
    rates = {key: lr * factor for key, lr in saved.items() if lr and re.search(r"(^|_)lr$", key)}
    kept = {key: current[key] for key in current.keys() & {"name", "lr_mult", "weight_decay"}}
    return saved | rates | kept


def _changed_settings(
    optimizer: Optimizer, built_now: ParamGroup, saved: ParamGroup, built_then: ParamGroup | None
) -> ParamGroup:
    """Return the settings of a group that the user has changed since the saved one was built.

    It compares the group as built now with the group as built then. A comparison with `saved` would
    also find what training has changed: Prodigy adapts its step size, and a hook may set the lr.

    Args:
        optimizer: The optimizer that has the group.
        built_now: The group's settings as it was built this time.
        saved: Its settings at the time of the save.
        built_then: Its settings as it was built for the saved training, if these are known.
    """
    if built_then is None:
        # Guess it. Assume that a setting which a user can choose was built as it was saved, and
        # that any other was built as it is now.
        arguments, _ = parameters(type(optimizer))
        choosable = {*arguments, "name", "lr_mult", "initial_lr"}
        built_then = built_now | {key: saved[key] for key in saved.keys() & choosable}
    # Values are compared by `repr`, since one can be a tensor.
    changed = {
        key: value
        for key, value in built_now.items()
        if key not in saved or repr(value) != repr(built_then.get(key))
    }
    # Under a scheduler, the lr keeps its place in the schedule and scales with the initial lr.
    if saved.get("initial_lr") and built_now.get("initial_lr"):
        for key in saved.keys() & {"lr", "unscaled_lr"}:
            changed[key] = saved[key] * (built_now["initial_lr"] / saved["initial_lr"])
    return changed


def _inherit_changed_settings(
    added: ParamGroup, saved_first: ParamGroup, first: ParamGroup
) -> None:
    """Let a group that was added during training follow a setting that changes on resume.

    Such a group comes from the checkpoint, so a new `betas` in the config would not reach it. Where
    it had the same value as the first group at the save, it takes that group's new value.
    """
    for key in (added.keys() & saved_first.keys()) - {"params", "name"}:
        if repr(added[key]) == repr(saved_first[key]):
            added[key] = first[key]


def _match_parameter_strides(optimizer: Optimizer) -> None:
    """Give the moments of each non-contiguous parameter, such as a channels-last one, its strides.

    Checkpoints store tensors contiguous. Fused kernels walk a parameter and its moments side by
    side in memory without checking their strides, so they would silently compute wrong updates.
    """
    for parameter in parameters_of(optimizer):
        if parameter.is_contiguous():
            continue
        entry = optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
