"""Several optimizers that act as one."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from trainlib.distributed.unwrapping import parameters_of, unwrap_optimizer
from trainlib.errors import UserError
from trainlib.optim.groups import ParamGroup
from trainlib.optim.half_weights import refuse_fp16_weights


class Optimizers(Optimizer, Mapping[str, Optimizer]):
    """A mapping of name to optimizer that is an optimizer itself, with all of their groups.

    So one schedule, one gradient norm and one loss scale cover them all.
    """

    # Compare and hash by identity as an optimizer does, and not by content as a mapping does.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(self, members: Mapping[Any, Optimizer]) -> None:
        self._members: dict[str, Optimizer] = {}
        for name, member in members.items():
            if not isinstance(member, Optimizer) or not re.fullmatch(r"[\w-]+", str(name)):
                raise UserError(
                    "Several optimizers need names of letters, digits, _ and -, each for a torch "
                    f"optimizer. {name!r} is for a {type(member).__name__}."
                )
            member = unwrap_optimizer(member)
            refuse_fp16_weights(member)
            self._members[str(name)] = member
        # Optimizer.__init__ would make groups of its own. This sets up only the step hooks.
        self.__setstate__({"defaults": {}})

    def __getstate__(self) -> dict[str, object]:
        return {"defaults": {}, "_members": self._members}

    def __getitem__(self, name: str) -> Optimizer:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def param_groups(self) -> list[ParamGroup]:  # type: ignore[override]
        return [group for member in self.values() for group in member.param_groups]

    @property
    def state(self) -> ChainMap[Tensor, object]:  # type: ignore[override]
        # Plain dicts, since the first member's defaultdict would answer for every parameter.
        return ChainMap(*(dict(member.state) for member in self.values()))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.values():
            if set_to_none:
                member.zero_grad()  # Some optimizers of other packages take no argument.
            else:
                member.zero_grad(set_to_none=False)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Step each member in turn. `closure` is called once, before them all."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._check_can_step_together()
        for member in self.values():
            member.step()
        return loss

    def _check_can_step_together(self) -> None:
        """Raise if a member needs its own closure, or if two would update the same parameter."""
        fix = "Step them one by one, in the recipe's own train_step."
        owners: dict[int, str] = {}
        for name, member in self.items():
            if isinstance(member, LBFGS):
                raise UserError(f"The optimizer '{name}' needs a closure to itself. {fix}")
            for parameter in parameters_of(member):
                owner = owners.setdefault(id(parameter), name)
                if owner != name and parameter.grad is not None:
                    raise UserError(f"The optimizers '{owner}' and '{name}' share weights. {fix}")

    def add_param_group(self, param_group: ParamGroup) -> None:
        choices = " or ".join(f"optimizer[{name!r}]" for name in self)
        raise UserError(f"There are several optimizers. Call add_param_group on {choices}.")

    def state_dict(self) -> dict[str, Any]:
        return {name: member.state_dict() for name, member in self.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, member in self.items():
            member.load_state_dict(state_dict[name])


def as_one_optimizer(given: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]) -> Optimizer:
    """Return an optimizer, or a list or a mapping of them, as one without Accelerate's wrapper."""
    plain: Optimizer | Mapping[Any, Optimizer] = unwrap_optimizer(given)
    if isinstance(given, list | tuple):
        plain = dict(enumerate(given))
    if not isinstance(plain, Mapping):
        return plain
    if len(plain) == 1:  # By itself, the one member can have a closure.
        return as_one_optimizer(*plain.values())
    return plain if isinstance(plain, Optimizer) else Optimizers(plain)
