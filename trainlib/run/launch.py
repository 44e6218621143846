"""Start a run, and keep it from changing the process that it happens in."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator

from trainlib.config.schema import Config
from trainlib.distributed import launcher
from trainlib.distributed.accelerator import build_accelerator
from trainlib.garbage import collecting_seldom, freeing_memory
from trainlib.internals.accelerate import accelerate_states
from trainlib.internals.dynamo import put_off_importing_dynamo
from trainlib.recipe.importing import hiding_earlier_recipes
from trainlib.recipe.notebook import excusing_own_changes
from trainlib.recipe.recipe import Recipe
from trainlib.report.console import start_console
from trainlib.run.as_trained import as_trained
from trainlib.run.choosing import output_folder, precision_of_the_run, run_of_the_weights
from trainlib.seeding import CPU, LAST, keeping_generators


def launch(work: Callable[[Any, Recipe, Accelerator], Any], cfg: Config) -> Any:
    """Build the accelerator, import the recipe, and return `work(cfg, recipe, accelerator)`.

    It all happens as if in a new process, so one process can launch many runs.

    Args:
        work: A function that makes one run.
        cfg: The settings.
    """
    with as_in_a_new_process(cfg):
        accelerator = build_accelerator(
            precision=cfg.train.precision,
            deterministic=cfg.train.deterministic,
            threads=cfg.train.threads,
            timeout=cfg.train.timeout,
            ddp=cfg.train.ddp,
        )
        start_console(cfg.log.level)
        put_off_importing_dynamo()
        return work(cfg, _import_recipe(cfg, accelerator), accelerator)


@collecting_seldom()
def _import_recipe(cfg: Config, accelerator: Accelerator) -> Recipe:
    return Recipe(cfg, accelerator)


def _accessors(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Return the functions that read and write an attribute."""
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _read_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_determinism(flags: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(flags[0], warn_only=flags[1])


# How to read and write each of the process's settings that trainlib or a recipe is likely to set.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_num_threads, torch.set_num_threads),
    (_read_determinism, _write_determinism),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    _accessors(torch.backends.cudnn, "benchmark"),
    _accessors(torch.backends.cudnn, "deterministic"),
    _accessors(torch.backends.cudnn, "allow_tf32"),
    (LAST.copy, LAST.update),  # The seed of the last `seed_everything`.
]


def _put_back(read: Callable[[], Any], write: Callable[[Any], Any], found: Any) -> None:
    """Restore a setting, but only if it has changed: writing some of them has side effects."""
    with suppress(RuntimeError):
        if read() != found:
            write(found)


def _device_in_use() -> torch.device:
    """Return the GPU if the process uses it already, and else the CPU, to take no GPU memory."""
    device = torch.accelerator.current_accelerator(check_available=True) or CPU
    is_in_use = getattr(torch.get_device_module(device), "is_initialized", lambda: True)
    return device if is_in_use() else CPU


@contextmanager
def keeping_the_process() -> Iterator[None]:
    """After the block, restore torch's settings, the generators, the loggers and the imports."""
    with ExitStack() as undo:
        for read, write in _SETTINGS:
            with suppress(RuntimeError):  # torch cannot read TF32's flags if its two APIs disagree.
                undo.callback(_put_back, read, write, read())
        for logger in (logging.getLogger(), logging.getLogger("trainlib")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            undo.callback(setattr, logger, "handlers", list(logger.handlers))
        undo.enter_context(keeping_generators(_device_in_use()))
        undo.enter_context(hiding_earlier_recipes())
        undo.enter_context(excusing_own_changes())
        yield


@contextmanager
def as_in_a_new_process(cfg: Config) -> Iterator[None]:
    """Hide earlier runs from the one in this block, and undo what it does to the process.

    In the modes eval and predict, also apply the settings, code and paths of the stored run.
    """
    with freeing_memory(), keeping_the_process(), ExitStack() as undo:
        launcher.STARTED = time.monotonic()  # A time limit counts from here.
        if cfg.mode != "train":
            folder = output_folder(cfg)
            cfg.output_dir = str(folder)
            undo.enter_context(as_trained(cfg, run_of_the_weights(cfg) or folder))
        if cfg.train.precision == "auto":
            cfg.train.precision = precision_of_the_run(cfg)
            cfg.source.auto_precision = True
        for state in accelerate_states():  # They would hold every run to the first one's precision.
            undo.callback(state.update, dict(state))
            undo.callback(state.clear)
            state.clear()
        if cfg.train.compile:  # After eight graphs of one function, torch would stop compiling it.
            undo.callback(torch.compiler.reset)
        yield
