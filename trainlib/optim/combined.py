"""Several optimizers that act as one, and the rule that only one steps each parameter."""

import re
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainlib.distributed.unwrapping import unwrap_optimizer
from trainlib.errors import UserError, name_some
from trainlib.internals.optimizers import post_step_hooks
from trainlib.optim.half_weights import refuse_fp16_weights

_stepped: WeakSet[Optimizer] = WeakSet()


class Optimizers(Optimizer, Mapping[str, Optimizer]):
    """A mapping of name to optimizer that is an optimizer itself, with all of their groups.

    So one schedule, one gradient norm and one loss scale cover them all.
    """

    __eq__, __hash__ = object.__eq__, object.__hash__  # Not a mapping's, which go by content.

    def __init__(self, members: Mapping[str, Optimizer]) -> None:
        for name, member in members.items():
            if not isinstance(member, Optimizer) or not re.fullmatch(r"[\w-]+", str(name)):
                raise UserError(
                    "Several optimizers need names of letters, digits, _ and -, each for a torch "
                    f"optimizer. {name!r} is for a {type(member).__name__}."
                )
            refuse_fp16_weights(unwrap_optimizer(member))
        plain = {str(name): unwrap_optimizer(member) for name, member in members.items()}
        # Optimizer.__init__ would make groups of its own. This sets up only the step hooks.
        self.__setstate__({"defaults": {}, "_members": plain})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": {}, "_members": self._members}

    _members: dict[str, Optimizer]

    def __getitem__(self, name: str) -> Optimizer:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.values() for group in member.param_groups]

    @property
    def state(self) -> ChainMap[Any, Any]:  # type: ignore[override]
        return ChainMap(*(dict(member.state) for member in self.values()))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.values():
            member.zero_grad() if set_to_none else member.zero_grad(set_to_none=False)

    def step(self, closure: Any = None) -> Any:
        """Step each in turn. `closure` is called once, before them all."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._refuse_conflicts()
        for member in self.values():
            member.step()
        return loss

    def _refuse_conflicts(self) -> None:
        owners: dict[int, str] = {}
        cure = "Step them one by one, in a train_step of the recipe's own."
        for name, member in self.items():
            if isinstance(member, LBFGS):
                raise UserError(f"The optimizer '{name}' needs a closure to itself. {cure}")
            for parameter in _with_gradients(member):
                if (other := owners.setdefault(id(parameter), name)) != name:
                    raise UserError(f"The optimizers '{other}' and '{name}' share weights. {cure}")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        choices = " or ".join(f"optimizer[{name!r}]" for name in self)
        raise UserError(f"There are several optimizers. Call add_param_group on {choices}.")

    def state_dict(self) -> dict[str, Any]:
        return {name: member.state_dict() for name, member in self.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, member in self.items():
            member.load_state_dict(state_dict[name])


def as_one_optimizer(given: Any) -> Optimizer:
    """An optimizer for one, or for a list or a mapping of them."""
    optimizer: Optimizer
    given = unwrap_optimizer(given)
    if isinstance(given, list | tuple):
        given = {str(index): member for index, member in enumerate(given)}
    if not isinstance(given, Mapping):
        optimizer = given
    elif len(given) == 1:  # By itself, it can have a closure.
        optimizer = as_one_optimizer(*given.values())
    else:
        optimizer = given if isinstance(given, Optimizer) else Optimizers(given)
    return optimizer


def watch_frozen(optimizer: Optimizer, frozen: Mapping[str, torch.Tensor]) -> None:
    """Note what was frozen when `build_optimizer` took it in. Its user may not expect it there."""
    vars(optimizer)["frozen_at_first"] = frozen
    if frozen and _check_thawed not in post_step_hooks.values():
        register_optimizer_step_post_hook(_check_thawed)


def _check_thawed(optimizer: Optimizer, *_: object) -> None:
    _stepped.add(optimizer)
    frozen = getattr(optimizer, "frozen_at_first", {})
    if not (thawed := [name for name, parameter in frozen.items() if parameter.requires_grad]):
        return
    if isinstance(optimizer, LBFGS):
        raise UserError(
            f"LBFGS cannot take in what was thawed after it was built: {name_some(thawed)}. Build "
            "the model with those trainable, and freeze them in on_run_before."
        )
    own_group = id(optimizer.param_groups[0])  # A wrapper has the very same groups.
    others = [each for each in _stepped if own_group not in map(id, each.param_groups)]
    steps = Counter(id(p) for each in (optimizer, *others) for p in _with_gradients(each))
    if twice := [name for name in thawed if steps[id(frozen[name])] > 1]:
        raise UserError(
            f"These are stepped twice: {name_some(twice)}. build_optimizer holds frozen parameters "
            "too. Give them other settings with its add_param_group and not with a second "
            "optimizer, or build it for only a part of the model."
        )


def _with_gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
