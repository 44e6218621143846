"""Stop a run at faults that would otherwise give a wrong result in silence.

None of the checks looks at the weights at every step, which would slow a small model.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from trainlib.data.nested import leaves
from trainlib.distributed.collectives import gather
from trainlib.distributed.fsdp import is_shard
from trainlib.distributed.processes import world_size
from trainlib.distributed.unwrapping import (
    address,
    optimizers_in,
    parameters_of,
    plain_name,
    unwrap,
)
from trainlib.errors import RunError, UserError, name_some
from trainlib.internals.modules import ignored_by_ddp
from trainlib.loop.hooks import Hooks, wrap_hooks
from trainlib.recipe.attributes import name_of
from trainlib.recipe.changes import Changes

log = logging.getLogger("trainlib")

_CONTINUE_ANYWAY = "To continue a run that differs from an uninterrupted one, add --resume latest."

WeightStats = dict[str, list[float]]  # The sum and the norm of each parameter, by its name.


class Guards:
    """Checks the models and optimizers among the objects that a run saves.

    Args:
        objects: What the run saves, by name, as it is when training starts.
        changes: Tracks what the user's hooks change outside those objects.
        extra: The other values that the run saves.
    """

    def __init__(
        self, objects: Mapping[str, Any], changes: Changes, extra: Mapping[str, Any]
    ) -> None:
        self._objects = objects
        self._changes = changes
        self._extra = extra
        self._progress = objects["progress"]
        self._models = [unwrap(each) for each in objects.values() if isinstance(each, nn.Module)]
        self._saved_optimizers: list[Optimizer] = []
        for each in objects.values():
            self._saved_optimizers += optimizers_in(each).values()
        self._weights_at_start = _weight_stats(self._models)
        self._rates_at_start = self._rates()
        self._has_stepped = False
        # For each optimizer that has stepped: when it first did, and its groups at its last check.
        self._first_step: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._checked_groups: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
        self._checked_for_optimizer: set[Tensor] = set()  # Parameters that have had a gradient.
        self._checked_step: int | None = None

    def watch(self, hooks: Hooks, *, must_be_exact: bool) -> None:
        """Track what the user's hooks change. If a resume `must_be_exact`, check that it is."""
        wrap_hooks(hooks, self._changes.track_hook)
        hooks.on("run:before")(self._changes.reapply)
        if must_be_exact:
            hooks.on("run:before")(self._check_start_hooks)
        else:
            self._changes.unrestored.clear()
        if self._changes.unrestored:
            hooks.on("step:after")(self._check_unsaved_objects)
            hooks.on("run:after")(self._check_unsaved_objects)

    def _check_start_hooks(self) -> None:
        """Raise if a "run:before" hook has changed the weights or the rates that were loaded."""
        changed = _changed(self._weights_at_start, _weight_stats(self._models))
        changed += _changed(self._rates_at_start, self._rates())
        if changed:
            raise UserError(
                f"A run:before hook has changed {name_some(changed, 3)}. Such a hook runs at each "
                f"launch, so let it do that only if progress.step is 0. {_CONTINUE_ANYWAY}"
            )

    def _check_unsaved_objects(self) -> None:
        """Raise if an object that no checkpoint could hold is still missing after a resume.

        A hook that sets it at each launch, epoch or step has done so again after the first step.
        """
        if self._changes.unrestored:
            raise UserError(
                f"A hook had set {name_some(map(name_of, self._changes.unrestored))}, which no "
                "checkpoint can hold. Set it in on_run_before too, from `progress`. "
                + _CONTINUE_ANYWAY
            )

    def watch_optimizers(self) -> RemovableHandle:
        """Check every optimizer that steps, until the returned handle is removed.

        The hook has to be a global one, since it is to find optimizers that the run was not given.
        """
        return register_optimizer_step_post_hook(self._after_optimizer_step)

    def _after_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        """Check an optimizer once, and again whenever it has gained a group."""
        self._has_stepped = True
        groups = len(optimizer.param_groups)
        # A mapping only combines optimizers, and each of those comes here by itself.
        if self._checked_groups.get(optimizer) == groups or isinstance(optimizer, Mapping):
            return
        # An optimizer that lives for one step, as for an adversarial example, need not be saved.
        # So an unknown one is checked only once it is used in a second step.
        first_step = self._first_step.setdefault(optimizer, self._progress.step)
        if optimizer in self._saved_optimizers or first_step != self._progress.step:
            self._checked_groups[optimizer] = groups
            self._check_is_saved(optimizer)

    def _check_is_saved(self, optimizer: Optimizer) -> None:
        """Raise if checkpoints would lack a tensor that the optimizer trains, or its own state."""
        name = type(optimizer).__name__
        in_models = set(nn.ModuleList(self._models).parameters())
        for tensor in parameters_of(optimizer):
            if tensor.requires_grad and tensor not in in_models and not self._is_saved(tensor):
                raise UserError(
                    f"{name} trains a tensor of shape {tuple(tensor.shape)} that is not in the "
                    "model, so neither checkpoints nor weight files would hold it. Make it, or "
                    "the loss that owns it, an attribute of the model in build_model. For a "
                    "scratch copy of the model, build the optimizer anew at each step."
                )
        for saved in self._saved_optimizers:  # It may be the base optimizer of a wrapper like SAM.
            if id(optimizer) in map(id, [saved, *vars(saved).values()]):
                return
        moments = list(filter(torch.is_tensor, leaves(list(optimizer.state.values()))))
        if moments and not self._is_saved(moments[-1]):
            raise UserError(
                f"No checkpoint would hold the state of an optimizer ({name}). Return it from the "
                "recipe's build_optimizers, or add it to the state that the script saves."
            )

    def _is_saved(self, tensor: Tensor) -> bool:
        """Return whether the tensor's memory is in the state of a saved object, or in `extra`."""
        # To read the states of those two, all processes would have to take part.
        names = self._objects.keys() - {"changes", "loader"}
        states = [self._extra, *(self._objects[name].state_dict() for name in names)]
        return address(tensor) in map(address, leaves(states))

    def _rates(self) -> dict[str, object]:
        groups = [group for each in self._saved_optimizers for group in each.param_groups]
        return {f"the lr of group {number}": group.get("lr") for number, group in enumerate(groups)}

    def check_trained(self) -> None:
        """Raise if no optimizer has stepped and no weight has changed since the launch."""
        if self._has_stepped or not self._weights_at_start:
            return
        if not _changed(self._weights_at_start, _weight_stats(self._models)):
            raise UserError(
                "No step has changed any weight. The loss must come from the model with its "
                "gradient, and a train_step of your own must call backward and step."
            )

    def check_at_log(self) -> None:
        """Run the checks that are cheap enough for every logged row."""
        if self._progress.step != self._checked_step:  # An epoch's end logs several rows.
            self._checked_step = self._progress.step
            self._warn_of_untrained_parameters()
        self.check_skip_steps()

    def check_skip_steps(self) -> None:
        """Raise if a custom training loop has trained on a step of `train.skip_steps`.

        `train_one_epoch` removes each step that it skips, so a past step that remains was trained.
        """
        missed = [step for step in self._progress.steps_to_skip if step <= self._progress.step]
        if missed:
            raise UserError(
                f"This script has not left out step {min(missed)}. train.skip_steps needs a script "
                "that trains with train_one_epoch, and gives it the recipe's progress."
            )

    def _warn_of_untrained_parameters(self) -> None:
        """Name each parameter that gets a gradient and has no optimizer, once."""
        new: dict[Tensor, str] = {}
        for model in self._models:
            for name, parameter in model.named_parameters():
                if parameter.grad is not None and parameter not in self._checked_for_optimizer:
                    new[parameter] = plain_name(name)
        if not new:
            return
        self._checked_for_optimizer.update(new)
        optimizers = [*self._saved_optimizers, *self._first_step]
        held = {parameter for each in optimizers for parameter in parameters_of(each)}
        untrained = [name for parameter, name in new.items() if parameter not in held]
        if untrained:
            log.warning(
                "These get gradients, but no optimizer holds them, so they do not train: "
                f"{name_some(untrained)}. Give them to an optimizer, or freeze them.",
                extra={"fault": "orphan"},  # `trainlib check` looks for this.
            )

    def check_replicas(self) -> None:
        """Raise if the processes' weights have drifted apart. Call it on all processes."""
        if world_size() == 1:
            return
        for model in self._models:
            first, *others = gather(_weight_stats([model]))
            for other in others:
                drifted = [name for name in first | other if _differ(first, other, name)]
                if drifted:
                    raise RunError(
                        f"The processes' weights have drifted apart: {name_some(drifted)}. "
                        "Something changes them on each process in its own way, such as a hook or "
                        "a forward pass that uses the batch or the rank. Make that change alike on "
                        "all."
                    )


@torch.no_grad()
def _weight_stats(models: Iterable[nn.Module]) -> WeightStats:
    """Return the sum and the norm of each parameter that all processes should have alike."""
    stats: WeightStats = {}
    for model in models:
        ignored = ignored_by_ddp(model)
        pairs = {}
        for name, parameter in model.named_parameters():
            if name not in ignored and not is_shard(parameter):
                is_complex = parameter.is_complex()
                values = torch.view_as_real(parameter) if is_complex else parameter.float()
                pairs[plain_name(name)] = torch.stack([values.sum(), values.norm()]).float()
        if pairs:  # They are stacked, so as to wait for the device only once.
            stats.update(zip(pairs, torch.stack(list(pairs.values())).tolist(), strict=True))
    return stats


def _changed(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """Return the keys whose values have changed. They are compared as text, so NaN equals NaN."""
    return [key for key in before if repr(now.get(key)) != repr(before[key])]


def _differ(ours: WeightStats, theirs: WeightStats, name: str) -> bool:
    """Return whether two processes' copies of a parameter differ by more than rounding."""
    if name not in ours or name not in theirs:
        return True
    total, norm = ours[name]
    if not math.isfinite(total + norm):  # It is a mask, or a fault that the save itself will name.
        return False
    return not math.dist(ours[name], theirs[name]) <= 1e-5 * max(norm, abs(total) / 10)
