"""Record why a run has failed, and tell the user how to continue it."""

import logging
import re
from contextlib import suppress

from trainlib.checkpoint.files import WriteError
from trainlib.checkpoint.store import by_step
from trainlib.config.schema import Config
from trainlib.data.loader import Loader
from trainlib.errors import Diverged, RunError, as_argument, hide_secrets
from trainlib.run.commands import continue_command
from trainlib.run.exits import OUT_OF_MEMORY
from trainlib.run.run_folder import RunFolder
from trainlib.run.summary import Record

log = logging.getLogger("trainlib")


def add_advice(error: Exception, cfg: Config, folder: RunFolder, loader: Loader | None) -> None:
    """Add to the error the commands that find its cause and that continue the run."""
    if isinstance(error, Diverged):
        command = f"trainlib replay {as_argument(folder.path)}"
        if error.step:
            command += f" --step {error.step}"
        error.args = (f"{error}\nTo find the sample or the layer at fault, run: {command}",)

    checkpoints = by_step(folder.path / "checkpoints")
    smaller = _halved_batches(cfg, loader) if re.search(OUT_OF_MEMORY, repr(error)) else {}
    if smaller:
        command = continue_command(cfg, folder.path, **smaller)
        error.add_note(f"To continue with the same global batch, run:\n  {command}")
    elif folder.logger and checkpoints:
        # The logger exists once the run has started. Before that, the command itself is at fault.
        command = continue_command(cfg, folder.path, resume="latest")
        error.add_note(f"Once that is fixed, to continue from the last save, run:\n  {command}")

    if not isinstance(error, WriteError):
        return
    if checkpoints:
        error.add_note(
            "Earlier checkpoints are untouched. To continue elsewhere, add: "
            f"--output_dir ANOTHER_FOLDER --resume {as_argument(folder.path)}"
        )
    else:
        error.add_note("Fix this, or choose another --output_dir, and run the command again.")


def _halved_batches(cfg: Config, loader: Loader | None) -> dict[str, str]:
    """Return the options that halve the samples of a training pass and of a validation pass."""
    sizes = {
        "train.micro_batch_size": loader.sampler.micro_batch_size if loader else 1,
        "eval.batch_size": cfg.eval.batch_size or 1,
    }
    return {key: str(size // 2) for key, size in sizes.items() if size > 1}


def record_failure(error: Exception, folder: RunFolder, *, in_job: bool) -> None:
    """Write the error to train.log and the summary. `in_job` says that no step was under way."""
    details: Record = {"error": hide_secrets(str(error))}
    if isinstance(error, Diverged):
        details |= {"diverged": True, "diverged_at": error.step}
    elif in_job:
        details["failed_in_job"] = True
    log.error(f"{type(error).__name__}: {error}", extra={"file_only": True})
    with suppress(RunError):  # The disk may be full.
        folder.write_summary("failed", **details)
