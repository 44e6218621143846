"""Checks for faults that nothing else foresaw. They run at log rows and saves, not at each step."""

import logging
import math
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from trainlib.data.nested import leaves
from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import is_shard
from trainlib.distributed.processes import world_size
from trainlib.distributed.unwrapping import address, optimizers_in, plain_name, unwrap
from trainlib.errors import RunError, UserError, name_some
from trainlib.internals.modules import ignored_by_ddp
from trainlib.loop.hooks import Hooks, wrap_hooks
from trainlib.recipe.attributes import name_of
from trainlib.recipe.changes import Changes
from trainlib.run.resume import GO_ON_ANYWAY

log = logging.getLogger("trainlib")


class Guards:
    """Watches the objects that a run saves. Give `note_step` each optimizer that steps."""

    def __init__(
        self,
        objects: Mapping[str, Any],
        changes: Changes,
        extra: Mapping[str, Any],
        *,
        must_be_exact: bool = False,
    ) -> None:
        self._objects, self._changes, self._must_be_exact = objects, changes, must_be_exact
        self._extra = extra
        self._models = [unwrap(thing) for thing in objects.values() if isinstance(thing, nn.Module)]
        self._saved = [each for thing in objects.values() for each in optimizers_in(thing).values()]
        self._has_stepped = False
        self._first_steps: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._groups_checked: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._accounted_for: set[int] = set()  # The ids of parameters that need no more search.
        self._at_first = self._measure()

    def watch(self, hooks: Hooks) -> None:
        """Save what the user's hooks change, and see that a resume brings it all back."""
        wrap_hooks(hooks, self._changes.noting_hook)
        hooks.on("run:before")(self._changes.settle)
        if self._must_be_exact:
            hooks.on("run:before")(self._check_start)
        if self._must_be_exact and self._changes.lacking:
            hooks.on("step:after")(self._check_lacking)
            hooks.on("run:after")(self._check_lacking)
        else:
            self._changes.lacking.clear()

    def _check_start(self) -> None:
        if changed := name_some(self._changed_since_the_launch(), 3):
            raise UserError(
                f"A run:before hook has changed {changed}. Such a hook runs at each launch, so let "
                f"it do that only if progress.step is 0. {GO_ON_ANYWAY}"
            )

    def _check_lacking(self) -> None:
        """A hook that sets an object at each launch, epoch or step has done so again by now."""
        if lacking := name_some(map(name_of, self._changes.lacking)):
            raise UserError(
                f"A hook had set {lacking}, which no checkpoint can hold. Set it in on_run_before "
                f"too, from `progress`. {GO_ON_ANYWAY}"
            )

    def note_step(self, optimizer: Optimizer, *_: object) -> None:
        """Check each optimizer of the run once, and again when it has gained a group."""
        groups, step = len(optimizer.param_groups), self._objects["progress"].step
        self._has_stepped = True
        if self._groups_checked.get(optimizer) == groups or isinstance(optimizer, Mapping):
            return
        # One that serves a single step, as for an adversarial example, is no state of the run.
        if optimizer in self._saved or self._first_steps.setdefault(optimizer, step) != step:
            self._groups_checked[optimizer] = groups
            self._check_is_saved(optimizer)

    def _check_is_saved(self, optimizer: Optimizer) -> None:
        """Stop if no saved object holds a tensor that the optimizer trains, or its state."""
        name = type(optimizer).__name__
        in_models = {parameter for model in self._models for parameter in model.parameters()}
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if tensor.requires_grad and tensor not in in_models and not self._is_saved(tensor):
                    raise UserError(
                        f"{name} trains a tensor of shape {tuple(tensor.shape)} that is not in the "
                        "model, so neither checkpoints nor weight files would hold it. Make it, or "
                        "the loss that owns it, an attribute of the model in build_model."
                    )
        parts = [part for each in self._saved for part in (each, *vars(each).values())]
        moments = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
        if moments and id(optimizer) not in map(id, parts) and not self._is_saved(moments[-1]):
            raise UserError(
                f"No checkpoint would hold the state of an optimizer ({name}). Return it from the "
                "recipe's build_optimizers, or add it to the state that the script saves."
            )

    def _is_saved(self, tensor: torch.Tensor) -> bool:
        # To read the states of those two, all processes would have to take part.
        names = self._objects.keys() - {"changes", "loader"}
        states = [self._extra, *(self._objects[name].state_dict() for name in names)]
        return address(tensor) in map(address, leaves(states))

    def _measure(self) -> dict[str, Any]:
        """Some figures that change with the weights and with the learning rates."""
        figures = {name: each for model in self._models for name, each in _measure(model).items()}
        return figures | self._rates()

    def _rates(self) -> dict[str, Any]:
        groups = [group for optimizer in self._saved for group in optimizer.param_groups]
        return {f"the lr of group {n}": group.get("lr") for n, group in enumerate(groups)}

    def _changed_since_the_launch(self) -> list[str]:
        now = self._measure()
        return [name for name, then in self._at_first.items() if repr(now.get(name)) != repr(then)]

    def check_trained(self) -> None:
        """Call it at the end of a run that was made in one launch."""
        weights = self._at_first.keys() - self._rates().keys()
        if self._has_stepped or not weights:
            return
        if weights.isdisjoint(self._changed_since_the_launch()):
            raise UserError(
                "No step has changed any weight. The loss must come from the model with its "
                "gradient, and a train_step of your own must call backward and step."
            )

    def check_skipped(self) -> None:
        """Stop a loop of the script's own that has trained on a step of `train.skip_steps`."""
        progress = self._objects["progress"]
        if missed := [step for step in progress.steps_to_skip if step <= progress.step]:
            raise UserError(
                f"This script has not left out step {min(missed)}. train.skip_steps needs a script "
                "that trains with train_one_epoch, and gives it the recipe's progress."
            )

    def check_orphans(self) -> None:
        suspects = {
            plain_name(name): id(parameter)
            for model in self._models
            for name, parameter in model.named_parameters()
            if parameter.grad is not None and id(parameter) not in self._accounted_for
        }
        groups = [g for one in [*self._saved, *self._first_steps] for g in one.param_groups]
        held = {id(p) for group in groups for p in group["params"]} if suspects else set()
        self._accounted_for.update(suspects.values())
        if orphans := [name for name, key in suspects.items() if key not in held]:
            log.warning(
                "These get gradients, but no optimizer holds them, so they do not train: "
                f"{name_some(orphans)}. Give them to an optimizer, or freeze them.",
                extra={"fault": "orphan"},
            )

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
