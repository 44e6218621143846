"""What a recipe and its settings must not combine, and what in it would be passed over."""

import ast
import re
from functools import partial
from types import ModuleType
from typing import Any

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

# Functions that other trainers call to set up the training, each with the way to do its work here.
_OPTIMIZERS = "Set optimizer.type, or return a dict of optimizers from build_optimizers(model)"
_OURS = re.compile(r"(tl|trainlib|recipe)\.\w+")
_NOT_CALLED = {
    "build_optimizer": _OPTIMIZERS,
    "configure_optimizers": _OPTIMIZERS,
    "build_scheduler": "Set `scheduler` in the config, or call set_lr from a hook",
    "build_sampler": "Give the training dataset `sample_weights`, or make it a stream",
    "build_loader": "Return datasets from build_data, and write build_collate(split)",
    "compute_joint_loss": "To use it, remove compute_loss instead",
}


def refuse_uncalled(recipe: ModuleType, model: nn.Module, cfg: Config, code: Code) -> None:
    """Stop at a function that would set up the training otherwise, and that nothing calls."""
    if not any(own_function(each, name) for each in (recipe, type(model)) for name in _NOT_CALLED):
        return
    trees = [ast.parse(file.text) for file in code.files.values()]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)]
    used = {name.rpartition(".")[2] for name in names if not _OURS.fullmatch(name)}
    unused = {name: way for name, way in _NOT_CALLED.items() if name not in used}
    if not own_function(recipe, "compute_loss"):
        unused.pop("compute_joint_loss", None)
    for name in filter(partial(own_function, recipe), unused):
        raise UserError(f"The recipe's {name} is never called, so remove it. {unused[name]}.")
    # A model's class may be someone else's, so it is enough that the user has chosen an optimizer.
    if not (cfg.source.gives("optimizer.type") or own_function(recipe, "build_optimizers")):
        for name in unused.keys() & {"build_optimizer", "configure_optimizers"}:
            if own_function(type(model), name):
                raise UserError(f"The model's {name} is never called. {_OPTIMIZERS}.")


def may_have_eval_hooks(hooks: Hooks, code: Code) -> bool:
    """Return whether the recipe's hooks include one of validation, or the script adds its own."""
    if any(hooks.has(event) for event in EVENTS if event.startswith("eval")):
        return True
    return any(re.search(rb"hooks\.(on|register)\(", file.text) for file in code.files.values())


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


def lengths_of(dataset: Any) -> Any:
    if (lengths := getattr(dataset, "sample_lengths", None)) is None:
        raise UserError(
            "train.group_by_length needs a training dataset with an index and `sample_lengths`, "
            "one number for each sample. Set that attribute in build_data."
        )
    return lengths


def plan_for_a_stream(cfg: Config, loader: Loader) -> None:
    length = cfg.train.max_steps
    if length is not None and parse_interval(length)[1] != "ep":
        loader.steps_per_epoch = None  # Its length is not needed, and may be a guess.
    if length is None and loader.steps_per_epoch is None:
        raise UserError("A stream has no known length. Set train.max_steps.")
    is_default = cfg.checkpoint.every == "1ep" and not cfg.source.gives("checkpoint.every")
    if is_default and not loader.sampler.size and not cfg.train.max_samples:
        cfg.checkpoint.every = "10min"  # The end of an epoch may never come.
