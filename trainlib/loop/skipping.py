"""`train.skip_steps`: steps that take their batch, and learn nothing from it."""

import logging

from trainlib.errors import UserError, name_some
from trainlib.loop.progress import Progress

log = logging.getLogger("trainlib")


def plan_skips(progress: Progress) -> None:
    """Call it once the run stands where it starts."""
    progress.steps_to_skip = {step for step in progress.steps_to_skip if step > progress.step}
    last = progress.total_steps
    if last and (late := sorted(step for step in progress.steps_to_skip if step > last)):
        log.info(f"train.skip_steps has {name_some(late)}, but the run ends at step {last}.")


def check_skipped(progress: Progress) -> None:
    """Stop a loop of the script's own that has trained on such a step, before that is saved."""
    if missed := [step for step in progress.steps_to_skip if step <= progress.step]:
        raise UserError(
            f"This script has not left out step {min(missed)}. train.skip_steps needs a script "
            "that trains with train_one_epoch, and gives it the recipe's progress."
        )
