"""Support for parameters that are frozen when the optimizer is built, and thawed later.

`build_optimizer` holds frozen parameters too, so they train as soon as they are thawed. A user who
expects the optimizer not to hold them may add them to it, or give them to a second optimizer.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trainlib.distributed.unwrapping import plain_name
from trainlib.errors import UserError, name_some
from trainlib.optim.groups import ParamGroup
from trainlib.updates import call_after_each_step, stepped_optimizers


def add_or_move_group(optimizer: Optimizer, model: nn.Module, param_group: ParamGroup) -> None:
    """Add a group as torch's `add_param_group` does, and take its parameters from their old groups.

    torch would refuse a parameter that the optimizer holds already, or one that has no name.
    """
    given = param_group["params"]
    if isinstance(given, Tensor):
        given = [given]
    # An ordered set of the parameters, which may come as (name, parameter) pairs.
    moving = dict.fromkeys(item[1] if isinstance(item, tuple) else item for item in given)

    groups = optimizer.param_groups
    for group in groups:
        if group.get("added") and moving.keys() == set(group["params"]):
            return  # A resume has restored this very group.
    for group in groups:
        named = zip(group.get("param_names", ()), group["params"], strict=True)
        kept = {name: parameter for name, parameter in named if parameter not in moving}
        group.update(param_names=list(kept), params=list(kept.values()))

    # A parameter from outside the model is named by its position, "#<group>.<index>".
    name_of = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    names = [name_of.get(p, f"#{len(groups)}.{index}") for index, p in enumerate(moving)]
    new_group = param_group | {"params": list(moving), "param_names": names, "added": True}
    type(optimizer).add_param_group(optimizer, new_group)


def watch_frozen(optimizer: Optimizer, frozen: Mapping[str, Tensor]) -> None:
    """Record which parameters are frozen now, and check after each step those that have thawed."""
    vars(optimizer)["initially_frozen"] = frozen  # Loading a checkpoint reads it too.
    if frozen:
        # `stepped_optimizers` returns a live set, which each optimizer joins at its first step.
        call_after_each_step(optimizer, partial(_check_thawed, frozen, stepped_optimizers()))


def _check_thawed(
    frozen: Mapping[str, Tensor], stepped: Iterable[Optimizer], optimizer: Optimizer, *_: object
) -> None:
    """Raise if a thawed parameter is not trained at all, or is updated twice in a step.

    `frozen` has the parameters that were frozen when `optimizer` was built, and `stepped` has all
    optimizers that have stepped since.
    """
    thawed = [name for name, parameter in frozen.items() if parameter.requires_grad]
    if not thawed:
        return
    if isinstance(optimizer, LBFGS):
        raise UserError(
            f"LBFGS cannot take in what was thawed after it was built: {name_some(thawed)}. Build "
            "the model with those trainable, and freeze them in on_run_before."
        )
    # By id, so that a group counts once although a wrapper shares it with the optimizer inside.
    groups = {id(group): group for each in (optimizer, *stepped) for group in each.param_groups}
    held = [parameter for group in groups.values() for parameter in group["params"]]
    updates = Counter(id(parameter) for parameter in held if parameter.grad is not None)
    twice = [name for name in thawed if updates[id(frozen[name])] > 1]
    if twice:
        raise UserError(
            f"These are stepped twice: {name_some(twice)}. build_optimizer holds frozen parameters "
            "too. Give them other settings with its add_param_group and not with a second "
            "optimizer, or build it for only a part of the model."
        )
