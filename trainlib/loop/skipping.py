"""`train.skip_steps`: steps that take their batch, and learn nothing from it."""

import logging
from typing import Any

from trainlib.data.batches import GlobalBatch
from trainlib.errors import UserError, name_some
from trainlib.loop.hooks import Hooks
from trainlib.loop.progress import Progress

log = logging.getLogger("trainlib")


def plan_skips(progress: Progress) -> None:
    """Call it once the run stands where it starts."""
    progress.steps_to_skip = {step for step in progress.steps_to_skip if step > progress.step}
    last = progress.total_steps
    if last and (late := sorted(step for step in progress.steps_to_skip if step > last)):
        log.info(f"train.skip_steps has {name_some(late)}, but the run ends at step {last}.")


def skip_step(
    batch: GlobalBatch,
    progress: Progress,
    hooks: Hooks,
    schedulers: list[Any],
    rates: dict[str, float],
    *,
    data_seconds: float,
) -> None:
    """The model never sees the batch, so this works alike for any step function and any layout.

    The step still counts, and the schedule moves on.
    """
    progress.advance()
    progress.steps_to_skip.remove(progress.step)
    log.info(f"Step {progress.step} is left out, as train.skip_steps says.")
    progress.meters.record(progress.step, {"items": 0}, rates)
    for scheduler in schedulers:
        scheduler.step()
    for hook in hooks.after_a_skipped_step:
        hook.call({"batch": batch, "data_seconds": data_seconds, "step_seconds": 0.0})


def check_skipped(progress: Progress) -> None:
    """Stop a loop of the script's own that has trained on such a step, before that is saved."""
    if missed := [step for step in progress.steps_to_skip if step <= progress.step]:
        raise UserError(
            f"This script has not left out step {min(missed)}. train.skip_steps needs a script "
            "that trains with train_one_epoch, and gives it the recipe's progress."
        )
