"""Parameters that join an optimizer during the run."""

import gc
import logging
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from trainlib.distributed.unwrapping import plain_name
from trainlib.errors import UserError, name_some
from trainlib.optim.param_groups import Group

log = logging.getLogger("trainlib")

_RATES = ("lr", "initial_lr", "scheduled_lr")


def held_by_any_optimizer() -> set[int]:
    """The ids of the parameters of all optimizers in this process. It is slow, so ask rarely."""
    gc.collect()
    optimizers = [thing for thing in gc.get_objects() if issubclass(type(thing), Optimizer)]
    groups = [group for each in optimizers for group in vars(each).get("param_groups", ())]
    return {id(parameter) for group in groups for parameter in group["params"]}


class Latecomers:
    """Lets an optimizer from `build_optimizer` behave like one over `model.parameters()`.

    It holds only what trains, and holds it by name. So it gets `adopt_thawed`, which takes in
    what has been thawed since, and an `add_param_group` that needs no names.
    """

    def __init__(self, optimizer: Optimizer, model: nn.Module, groups: list[Group]) -> None:
        self._optimizer, self._model = optimizer, model
        self._frozen = [(name, p, group) for group in groups for name, p in group.frozen]
        self._built_with = {id(p) for group in groups for _, p in group.trainable}
        self._add_named_group = optimizer.add_param_group
        vars(optimizer)["add_param_group"] = self.add_param_group
        if self._frozen:
            vars(optimizer)["adopt_thawed"] = self.adopt_thawed
            optimizer.register_step_pre_hook(lambda *_: self.adopt_thawed())  # For any other loop.

    def adopt_thawed(self) -> None:
        """Put each thawed parameter in the group that the rules give it, unless it has one."""
        if not (thawed := [entry for entry in self._frozen if entry[1].requires_grad]):
            return
        self._frozen = [entry for entry in self._frozen if not entry[1].requires_grad]
        taken = held_by_any_optimizer()
        if not (joining := [entry for entry in thawed if id(entry[1]) not in taken]):
            return
        names = name_some(name for name, _, _ in joining)
        if isinstance(self._optimizer, LBFGS):
            raise UserError(
                f"LBFGS cannot take in what was thawed after it was built: {names}. Build the "
                "model with those trainable, and freeze them in on_run_before."
            )
        log.info(f"These have been thawed, and train from now on: {names}")
        for name, parameter, planned in joining:
            group = self._find_group(planned) or self._start_group(planned)
            group["params"].append(parameter)
            group.setdefault("param_names", []).append(name)

    def _find_group(self, planned: Group) -> dict[str, Any] | None:
        return next(
            (g for g in self._optimizer.param_groups if g.get("name") == planned.name), None
        )

    def _start_group(self, planned: Group) -> dict[str, Any]:
        """As far along the schedule as the others are, and with what they have learnt."""
        groups = self._optimizer.param_groups
        other = next((group for group in groups if group.get("lr_mult")), groups[0])
        group = other | {"weight_decay": self._optimizer.defaults.get("weight_decay", 0)}
        group |= planned.settings | {"params": [], "param_names": [], "name": planned.name}
        for key in _RATES:
            if other.get(key) is not None and other.get("lr_mult"):
                group[key] = other[key] / other["lr_mult"] * group["lr_mult"]
        groups.append(group)
        return group

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's, for parameters with or without names, also if they have been adopted."""
        given = param_group["params"]
        names = {id(p): plain_name(name) for name, p in self._model.named_parameters()}
        groups = self._optimizer.param_groups
        named = []
        for index, entry in enumerate([given] if isinstance(given, Tensor) else given):
            own_name, parameter = entry if isinstance(entry, tuple) else (index, entry)
            named.append((names.get(id(parameter), f"#{len(groups)}.{own_name}"), parameter))
        late = {id(parameter) for _, parameter in named} - self._built_with
        if late and any(late == set(map(id, g["params"])) and "lr_mult" not in g for g in groups):
            return  # A resume has brought this very group back.
        for group in groups:
            for index in reversed(range(len(group["params"]))):
                if id(group["params"][index]) in late:
                    del group["params"][index], group["param_names"][index]
        for group in groups:
            group.setdefault("param_names", [])  # torch gives an empty group none.
        self._add_named_group(param_group | {"params": named})
