"""Checks for faults that nothing else foresaw. They run at log rows and saves, not at each step."""

import logging
import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import is_shard
from trainlib.distributed.launcher import world_size
from trainlib.distributed.unwrapping import optimizers_in, plain_name, unwrap
from trainlib.errors import RunError, name_some
from trainlib.internals import ignored_by_ddp
from trainlib.optim.thawing import held_by_any_optimizer

log = logging.getLogger("trainlib")


class Guards:
    """Watches the objects that a run saves. Keep `stepped` filled by `noting_optimizers`."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._models = [unwrap(thing) for thing in objects.values() if isinstance(thing, nn.Module)]
        self._saved = [each for thing in objects.values() for each in optimizers_in(thing).values()]
        self.stepped: set[ref[Optimizer]] = set()
        self._examined = WeakSet(self._saved)
        self._accounted_for: set[int] = set()  # The ids of parameters that need no more search.

    def check_optimizers(self) -> None:
        """Warn, once each, of what trains and is not saved, and of what does not train."""
        self._check_unsaved_optimizers()
        self._check_unsaved_parameters()
        self._check_orphans()

    def _check_unsaved_optimizers(self) -> None:
        alive = {optimizer for each in self.stepped if (optimizer := each()) is not None}
        self.stepped.clear()
        for optimizer in alive.difference(self._examined):
            self._examined.add(optimizer)
            if not isinstance(optimizer, Mapping) and not self._is_saved(optimizer):
                log.warning(
                    f"An optimizer ({type(optimizer).__name__}) steps but is not saved, so a "
                    "resumed run would differ. Return it from the recipe's build_optimizers, or "
                    "add it to `state` in train.py.",
                    extra={"fault": "unsaved optimizer"},
                )

    def _check_unsaved_parameters(self) -> None:
        groups = [group for optimizer in self._saved for group in optimizer.param_groups]
        new = {id(p): p for g in groups for p in g["params"] if id(p) not in self._accounted_for}
        self._accounted_for.update(new)
        in_models = {id(p) for model in self._models for p in model.parameters()} if new else set()
        if shapes := [tuple(p.shape) for key, p in new.items() if key not in in_models]:
            log.warning(
                "An optimizer trains tensors that no saved module has, so a resumed run would "
                f"differ. Make them parameters of the model. Their shapes: {name_some(shapes)}.",
                extra={"fault": "unsaved optimizer"},
            )

    def _check_orphans(self) -> None:
        suspects = {
            plain_name(name): id(parameter)
            for model in self._models
            for name, parameter in model.named_parameters()
            if parameter.grad is not None and id(parameter) not in self._accounted_for
        }
        held = held_by_any_optimizer() if suspects else set()
        self._accounted_for.update(suspects.values())
        if orphans := [name for name, key in suspects.items() if key not in held]:
            log.warning(
                "These get gradients, but no optimizer holds them, so they do not train: "
                f"{name_some(orphans)}. Give them to an optimizer, or freeze them.",
                extra={"fault": "orphan"},
            )

    def _is_saved(self, optimizer: Optimizer) -> bool:
        """Whether it works inside a saved optimizer, or its state lies in some saved object's."""
        moments = [v for s in optimizer.state.values() for v in s.values() if isinstance(v, Tensor)]
        if not moments:
            return any(part is optimizer for each in self._saved for part in vars(each).values())
        holders = [*self._saved, *self._models]
        return any(_holds(holder.state_dict(), moments[0]) for holder in holders)

    def check_replicas(self) -> None:
        """Stop if the processes' weights have drifted apart. Call it on all processes."""
        if world_size() == 1:
            return
        first, *others = gather([_measure(model) for model in self._models])
        drifted = [
            name
            for other in others
            for ours, theirs in zip(first, other, strict=True)
            for name in {**ours, **theirs}
            if name not in ours or name not in theirs or _differ(ours[name], theirs[name])
        ]
        if drifted:
            raise RunError(
                f"The processes' weights have drifted apart: {name_some(dict.fromkeys(drifted))}. "
                "Something changes them on each process in its own way, such as a hook or a "
                "forward pass that uses the batch or the rank. Make that change alike on all."
            )


def warn_of_short_average(ema: Any, total_steps: int | None) -> None:
    decay = getattr(ema, "decay", None)
    if isinstance(decay, float) and total_steps and (untrained := decay**total_steps) > 0.1:
        log.warning(
            f"With ema_decay {decay}, the average is still {untrained:.0%} the first weights after "
            f"all {total_steps:,} steps, and it is what is validated and kept. For this length, "
            f"take at most {max(1 - 5 / total_steps, 0):.6g}."
        )


def _holds(state: Any, tensor: Tensor) -> bool:
    if isinstance(state, Mapping | list | tuple):
        parts = state.values() if isinstance(state, Mapping) else state
        return any(_holds(part, tensor) for part in parts)
    return state is tensor


@torch.no_grad()
def _measure(model: nn.Module) -> dict[str, list[float]]:
    """The sum and the norm of each parameter that all processes should have alike."""
    ignored, figures = ignored_by_ddp(model), {}
    for name, parameter in model.named_parameters():
        if name not in ignored and not is_shard(parameter):
            values = torch.view_as_real(parameter) if parameter.is_complex() else parameter.float()
            figures[plain_name(name)] = torch.stack([values.sum(), values.norm()]).float()
    pairs = torch.stack(list(figures.values())).tolist() if figures else []
    return dict(zip(figures, pairs, strict=True))


def _differ(ours: list[float], theirs: list[float]) -> bool:
    """Beyond the last bits, in which different hardware may round the same update."""
    if not all(map(math.isfinite, ours)):  # A mask, or a fault that the save itself will name.
        return False
    return not math.dist(ours, theirs) <= 1e-5 * max(ours[1], abs(ours[0]) / 10)
