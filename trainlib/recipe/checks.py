"""Refuse recipes and settings that do not go together, or that would be silently ignored."""

import ast
import re
from collections.abc import Sequence
from types import ModuleType

from accelerate import Accelerator
from torch import nn

from trainlib.config.schema import Config
from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.batches import ceil_div
from trainlib.data.loader import Loader
from trainlib.errors import UserError
from trainlib.intervals import parse_interval
from trainlib.loop.hooks import EVENTS, Hooks
from trainlib.recipe.code import Code
from trainlib.recipe.importing import own_function

_TRAINLIB_CALL = re.compile(r"(tl|trainlib|recipe)\.\w+")  # Such as `tl.build_optimizer`.
_OPTIMIZERS = "Set optimizer.type, or return your optimizers from build_optimizers(model)"
# Functions that other trainers call to set up the training, each with the way to do its work here.
_NOT_CALLED = {
    "build_optimizer": _OPTIMIZERS,
    "configure_optimizers": _OPTIMIZERS,
    "build_scheduler": "Set `scheduler` in the config, or call set_lr from a hook",
    "build_sampler": "Give the training dataset `sample_weights`, or make it a stream",
    "build_loader": "Return datasets from build_data, and write build_collate(split)",
    "compute_joint_loss": "To use it, remove compute_loss instead",
}


def refuse_uncalled(recipe: ModuleType, model: nn.Module, cfg: Config, code: Code) -> None:
    """Raise `UserError` for a function, such as `configure_optimizers`, that nothing calls."""
    for name, advice in _NOT_CALLED.items():
        if name == "compute_joint_loss" and not own_function(recipe, "compute_loss"):
            continue  # Then it is the loss.
        if own_function(recipe, name) and not _is_referred_to(name, code):
            raise UserError(f"The recipe's {name} is never called, so remove it. {advice}.")
    # A model's class may be someone else's, so it is enough that the user has chosen an optimizer.
    if cfg.source.gives("optimizer.type") or own_function(recipe, "build_optimizers"):
        return
    for name in ("build_optimizer", "configure_optimizers"):
        if own_function(type(model), name) and not _is_referred_to(name, code):
            raise UserError(f"The model's {name} is never called. {_OPTIMIZERS}.")


def _is_referred_to(name: str, code: Code) -> bool:
    """Return whether the run's code uses a function of that name, other than trainlib's own."""
    for file in code.files.values():
        for node in ast.walk(ast.parse(file.text)):
            if isinstance(node, ast.Name | ast.Attribute):
                dotted = ast.unparse(node)
                if dotted.rpartition(".")[2] == name and not _TRAINLIB_CALL.fullmatch(dotted):
                    return True
    return False


def may_have_eval_hooks(hooks: Hooks, code: Code) -> bool:
    """Return whether the recipe's hooks include one of validation, or the script adds its own."""
    if any(hooks.has(event) for event in EVENTS if event.startswith("eval")):
        return True
    return any(re.search(rb"hooks\.(on|register)\(", file.text) for file in code.files.values())


def check_sync_batchnorm(model: nn.Module, sampler: BatchSampler, accelerator: Accelerator) -> None:
    """Raise `UserError` if the model has a SyncBatchNorm that cannot work in this run."""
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


def lengths_of(dataset: object) -> Sequence[int]:
    """Return a dataset's `sample_lengths`, or raise `UserError`."""
    lengths: Sequence[int] | None = getattr(dataset, "sample_lengths", None)
    if lengths is None:
        raise UserError(
            "train.group_by_length needs a training dataset with an index and `sample_lengths`, "
            "one number for each sample. Set that attribute in build_data."
        )
    return lengths


def plan_for_a_stream(cfg: Config, loader: Loader) -> None:
    """Adapt the loader's length and the default checkpoint interval to a training stream."""
    length = cfg.train.max_steps
    if length is not None and parse_interval(length)[1] != "ep":
        loader.steps_per_epoch = None  # Its length is not needed, and may be a guess.
    if length is None and loader.steps_per_epoch is None:
        raise UserError("A stream has no known length. Set train.max_steps.")
    is_default = cfg.checkpoint.every == "1ep" and not cfg.source.gives("checkpoint.every")
    if is_default and not loader.sampler.size and not cfg.train.max_samples:
        cfg.checkpoint.every = "10min"  # The end of an epoch may never come.
