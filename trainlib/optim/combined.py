"""Several optimizers that act as one."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from trainlib.distributed.unwrapping import unwrap_optimizer
from trainlib.errors import UserError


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
        plain = {str(name): unwrap_optimizer(member) for name, member in members.items()}
        # Optimizer.__init__ would make groups of its own. This sets up only the step hooks.
        self.__setstate__({"defaults": {}, "_members": plain, "_has_stepped": False})

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": {}, "_members": self._members, "_has_stepped": False}

    _members: dict[str, Optimizer]
    _has_stepped: bool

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
        if not self._has_stepped:
            self._refuse_conflicts()
            self._has_stepped = True
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for member in self.values():
            member.step()
        return loss

    def _refuse_conflicts(self) -> None:
        owners: dict[int, str] = {}
        cure = "Step them one by one, in a train_step of the recipe's own."
        for name, member in self.items():
            if isinstance(member, torch.optim.LBFGS):
                raise UserError(f"The optimizer '{name}' needs a closure to itself. {cure}")
            for parameter in (p for group in member.param_groups for p in group["params"]):
                if (other := owners.setdefault(id(parameter), name)) != name:
                    raise UserError(f"The optimizers '{other}' and '{name}' share weights. {cure}")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        choices = " or ".join(f"optimizer[{name!r}]" for name in self)
        raise UserError(f"There are several optimizers. Call add_param_group on {choices}.")

    def adopt_thawed(self) -> None:
        for member in self.values():
            if hasattr(member, "adopt_thawed"):
                member.adopt_thawed()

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
