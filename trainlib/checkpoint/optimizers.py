"""Optimizer state by parameter name, so that it does not depend on the order of the groups."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.errors import UserError, name_some
from trainlib.sharding import is_shard, shard_like
from trainlib.wrapping import plain_name, unwrap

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
        groups.append(
            {k: v for k, v in group.items() if k not in _NOT_SETTINGS} | {"params": names}
        )
    by_name = {by_index.get(index, index): entry for index, entry in state["state"].items()}
    return {**state, "state": by_name, "param_groups": groups}


def load_optimizer_state(
    optimizer: Optimizer, saved: dict[str, Any], objects: Mapping[str, Any], *, settings: bool
) -> None:
    """With `settings`, the groups get back their lr and the like, and must be the saved groups."""
    saved_groups = {frozenset(group["params"]): group for group in saved["param_groups"]}
    groups = optimizer.state_dict()["param_groups"]
    by_name: dict[str, int] = {}
    for group, names in zip(groups, _names(optimizer, objects), strict=True):
        by_name.update(zip(names, group["params"], strict=True))
        if settings:
            if (before := saved_groups.get(frozenset(names))) is None:
                raise UserError(
                    f"The optimizer's group of {name_some(names, 3)} is not among the saved ones. "
                    "Build it as before, and load it together with the same modules."
                )
            group.update({key: value for key, value in before.items() if key not in _NOT_SETTINGS})
    gone = {name for group in saved_groups for name in group} - by_name.keys()
    state = {by_name.get(n, n): entry for n, entry in saved["state"].items() if n not in gone}
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        if is_shard(parameter) and index in state:
            state[index] = {key: shard_like(v, parameter) for key, v in state[index].items()}
    optimizer.load_state_dict({**saved, "state": state, "param_groups": groups})

    # Fused kernels walk a parameter and its moments side by side in memory, without checking.
    for parameter in parameters:
        entry = {} if parameter.is_contiguous() else optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                entry[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
