"""What a recipe and its settings must not combine, and what in it would be passed over."""

import logging
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainlib.config.schema import Config
from trainlib.data.batches import BatchSampler, ceil_div
from trainlib.errors import UserError
from trainlib.intervals import parse_interval
from trainlib.run.importing import own_function

log = logging.getLogger("trainlib")

# Functions that other trainers call, each with the way to do its work here.
_OPTIMIZERS = "Set `optimizer` in the config, or return a dict of them from build_optimizers(model)"
_NOT_CALLED = {
    "build_optimizer": _OPTIMIZERS,
    "configure_optimizers": _OPTIMIZERS,
    "build_scheduler": "Set `scheduler` in the config, or call set_lr from a hook",
    "build_sampler": "Give the training dataset `sample_weights`, or make it a stream",
    "build_loader": "Return datasets from build_data, and write build_collate(split)",
    "compute_joint_loss": "It takes the place of compute_loss, so remove that",
    "training_step": "Write compute_loss(model, batch), or train_step(model, batch, optimizer)",
    "validation_step": "Write compute_loss(model, batch), and predict with compute_metrics",
}


def warn_of_uncalled(
    recipe: ModuleType,
    model: nn.Module,
    recipe_files: list[Path],
    script_files: list[Path],
) -> None:
    """Name the functions that neither we, the recipe itself, nor the script will call."""
    advice = dict(_NOT_CALLED)
    if not own_function(recipe, "compute_loss"):
        del advice["compute_joint_loss"]
    code, script = (
        "".join(file.read_text(errors="replace") for file in files)
        for files in (recipe_files, script_files)
    )
    for name, way in advice.items():
        in_recipe = re.search(rf"(?<!def )(?<!tl\.)(?<!trainlib\.)\b{name}\(", code)
        in_script = re.search(rf"\b(module|model)\.{name}\b", script)
        for title, owner in (("recipe", recipe), ("model", type(model))):
            if own_function(owner, name) and not (in_recipe or in_script):
                log.warning(f"The {title}'s {name} is never called. {way}.")


def check_sync_batchnorm(model: nn.Module, sampler: BatchSampler, accelerator: Accelerator) -> None:
    processes = sampler.processes
    if processes == 1 or not any(isinstance(m, nn.SyncBatchNorm) for m in model.modules()):
        return
    is_even = sampler.micro_batches % processes == 0
    if not sampler.drop_last:
        in_last_step = ceil_div(sampler.size % sampler.batch_size, sampler.micro_batch_size)
        is_known = sampler.size > 0  # A stream's last batch is not.
        is_even = is_even and is_known and in_last_step % processes == 0
    if not is_even:
        raise UserError(
            "SyncBatchNorm needs equally many micro-batches on each process at every step, or "
            "repeated samples would count in its statistics. Set train.drop_last, and a "
            "batch_size that is a multiple of micro_batch_size times the number of processes."
        )
    if accelerator.device.type == "cpu":
        raise UserError("torch's SyncBatchNorm does not run on CPUs.")


def has_eval_hooks(recipe: ModuleType, model: nn.Module, script: Path | None) -> bool:
    """It is asked before the hooks are added, so a script's own are looked for in its text."""
    in_script = (
        script is not None
        and script.is_file()
        and bool(re.search(rb"eval(_step)?:after", script.read_bytes()))
    )
    names = "on_eval_after", "on_eval_step_after"
    return in_script or any(hasattr(owner, name) for owner in (recipe, model) for name in names)


def lengths_of(dataset: Any) -> Any:
    if (lengths := getattr(dataset, "sample_lengths", None)) is None:
        raise UserError(
            "train.group_by_length needs a training dataset with an index and `sample_lengths`, "
            "one number for each sample. Set that attribute in build_data."
        )
    return lengths


def check_stream_settings(cfg: Config) -> None:
    if cfg.train.max_steps is None:
        raise UserError("A stream has no known length. Set train.max_steps.")
    for key, interval in (("checkpoint", cfg.checkpoint.every), ("eval", cfg.eval.every)):
        if interval and parse_interval(interval)[1] == "ep" and not cfg.train.max_samples:
            log.warning(
                f"{key}.every waits for the stream's end. If that is far, give it in steps."
            )
