"""One trial of `trainlib check`: run a training script for a few steps, and report on them."""

import ast
import inspect
import json
import logging
import os
import re
import runpy
import signal
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import trainlib
from trainlib.checkpoint import writer
from trainlib.cli.halves import compare_halves
from trainlib.data.attributes import GENERATORS, digest, dotted, walk
from trainlib.distributed.collectives import gather
from trainlib.distributed.launcher import is_main
from trainlib.distributed.unwrapping import plain_state_dict, unwrap
from trainlib.internals import ignored_by_ddp

STEPS, STEPS_PER_EPOCH = 8, 2  # Epochs are cut short, so that the hooks at their ends act.
SAVE_AT, KILL_AT = 3, 5
_NORM = re.compile("running_(mean|var)$|num_batches_tracked$")  # They steer no training step.

report: dict[str, Any] = {"steps": {}, "state": {}, "faults": {}, "validated": []}


def _loose_state(name: str, root: Any) -> Iterator[tuple[str, str]]:
    """The generators, numbers and small tensors that can be reached from a value, with digests."""
    for path, value in walk(root, depth=2, path=(name,)):
        if isinstance(value, GENERATORS):
            yield f"generator {dotted(path)}", digest(value)
        elif isinstance(value, int | float | str):
            yield f"state {dotted(path)}", repr(value)
        elif isinstance(value, list | tuple):
            yield f"state {dotted(path)}.length", str(len(value))
        elif isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) <= 1e6:
            yield f"state {dotted(path)}", digest(value)


def _snapshot(model: nn.Module, recipe: Any, loader: Any) -> dict[str, str]:
    """All that might steer training and is in no checkpoint."""
    roots = {"dataset": loader.dataset, "collate": loader.collate_fn}
    internal, saved = vars(nn.Module()), model.state_dict()
    for path, module in model.named_modules(prefix="model"):
        roots |= {f"{path}.{k}": v for k, v in vars(module).items() if k not in internal}
    roots |= {f"model.{name}": b for name, b in model.named_buffers() if name not in saved}
    for title, code in list(sys.modules.items()):
        if f"{title}.".startswith(f"{recipe.__name__}."):
            roots |= {k: v for k, v in vars(code).items() if not k.startswith("__")}
    return dict(entry for name, value in roots.items() for entry in _loose_state(name, value))


def _watch(model: nn.Module, recipe: Any, loader: Any, hooks: Any, trial: dict[str, Any]) -> None:
    report["divided"] = getattr(loader, "is_divided", False)
    report["workers"] = getattr(loader, "num_workers", 0)
    report["eval_hooks"] = [n for n in (*dir(recipe.module), *dir(model)) if n[:8] == "on_eval_"]
    initial = {name: _sample(p) for name, p in model.named_parameters() if not is_lazy(p)}
    trainable: set[str] = set()
    sums: dict[str, Any] = defaultdict(float)  # Of each parameter's gradients.

    def note_fault(record: logging.LogRecord) -> bool:
        if hasattr(record, "fault"):
            report["faults"].setdefault(record.fault, record.getMessage())
        return True

    def before_step(progress: Any) -> None:
        report["state"][progress.step] = _snapshot(model, recipe.module, loader)
        if trial.get("nudge"):
            _nudge(model)

    def after_backward() -> None:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                trainable.add(name)
            if parameter.grad is not None:
                sums[name] = sums[name] + _sample(parameter.grad)
        report.setdefault("gradient", [x for name in sorted(sums) for x in sums[name].tolist()])

    def after_step(progress: Any, batch: trainlib.GlobalBatch, accelerator: Any) -> None:
        gradients = [p.grad for p in model.parameters() if p.requires_grad]
        report["steps"][progress.step] = digest(*plain_state_dict(model).values(), *gradients)
        if trial.get("kill") and progress.step == KILL_AT:
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        if progress.step == STEPS:
            report["idle"] = sorted(trainable - sums.keys())
            moves = {n: _sample(model.get_parameter(n)) - start for n, start in initial.items()}
            report["moves"] = {name: move.tolist() for name, move in moves.items()}
            report["gradients"] = {name: total.tolist() for name, total in sums.items()}
            report["buffers"] = {
                n: digest(b) for n, b in model.named_buffers() if not _NORM.search(n)
            }
            ignored = ignored_by_ddp(model)
            shared = [p for name, p in model.named_parameters() if name not in ignored]
            report["in_step"] = len(set(gather(digest(*shared)))) == 1
            if trial.get("compare_halves"):
                report["halves"] = compare_halves(model, recipe, batch, accelerator.device)
            if is_main():
                Path(trial["report"]).write_text(json.dumps(report))
            gather(None)
            os._exit(0)  # Before the final validation, analysis and export.

    logging.getLogger("trainlib").addFilter(note_fault)
    hooks.on("step:before")(before_step)
    hooks.on("backward:after")(after_backward)
    hooks.on("step:after")(after_step)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().flatten()
    flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
    return flat[:: len(flat) // 1000 + 1].double().nan_to_num(0, 0, 0)


@torch.no_grad()
def _nudge(model: nn.Module) -> None:
    """Disturb the weights by somewhat more than rounding does, with no random draw."""
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        pattern = torch.arange(p.numel()).cos().view(p.shape).to(p)
        p.add_(p * pattern, alpha=max(1e-5, torch.finfo(p.dtype).eps))


def _shorten_epochs(loader: Any) -> None:
    if loader.steps_per_epoch is None:
        global_batches = loader.global_batches

        def first_batches(*, start: int = 0, **where: Any) -> Iterator[Any]:
            return islice(global_batches(start=start, **where), STEPS_PER_EPOCH - start)

        loader.global_batches = first_batches
    elif loader.steps_per_epoch > STEPS_PER_EPOCH:
        short = type("ShortSampler", (type(loader.sampler),), {"steps": STEPS_PER_EPOCH})
        loader.sampler, loader.steps_per_epoch = short(**vars(loader.sampler)), STEPS_PER_EPOCH


def replace(name: str, stand_in: Any) -> None:
    """Give the script this for a public name, from whichever module it imports that."""
    home = sys.modules[getattr(trainlib, name).__module__]
    vars(home)[name] = vars(trainlib)[name] = stand_in


def refuse(script: str) -> NoReturn:
    print(
        f"error: {script} has a loop of its own. This command needs a script that, like "
        "train.py, calls parse_config and Recipe, and then train_one_epoch with hooks.",
        file=sys.stderr,
        flush=True,
    )
    os._exit(2)


def refuse_other_loops(script: str) -> ExitStack:
    """Inside, training ends the trial: it has no end that we could set, and we could not watch it.

    The recipe may train something as it builds, and so may a script that calls our loop later.
    """
    guard = ExitStack()
    nodes = ast.walk(ast.parse(Path(script).read_bytes()))
    calls = {ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)}
    if {"tl.train_one_epoch", "trainlib.train_one_epoch"} & calls:
        return guard
    backward, recipe_file = torch.autograd.backward, inspect.getfile(trainlib.Recipe)

    def backward_or_refuse(*args: Any, **kwargs: Any) -> None:
        if not any(frame.filename == recipe_file for frame in traceback.extract_stack()):
            refuse(script)
        backward(*args, **kwargs)

    guard.enter_context(patch.object(torch.autograd, "backward", backward_or_refuse))
    return guard


def run_script(script: str, arguments: list[str]) -> None:
    """As `python script arguments` would, but in this process."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def main(trial: dict[str, Any]) -> None:
    """Run the script, with the trial's settings laid over its own and a watch on its steps."""
    parse_config, train_one_epoch = trainlib.parse_config, trainlib.train_one_epoch
    evaluate, recipe_class = trainlib.evaluate, trainlib.Recipe
    recipes: list[Any] = []
    guard, is_watched = refuse_other_loops(trial["script"]), False

    def parse_for_trial(*args: Any, **kwargs: Any) -> Any:
        cfg = parse_config(*args, **kwargs)
        cfg.mode, cfg.resume, cfg.output_dir = "train", "auto", trial["folder"]
        cfg.train.max_steps, cfg.train.time_limit, cfg.train.deterministic = 10**6, None, True
        cfg.train.num_workers, cfg.train.threads = trial["workers"], trial["threads"]
        if trial.get("halve"):
            half = -(-cfg.train.batch_size // 2)
            cfg.train.micro_batch_size = min(cfg.train.micro_batch_size or half, half)
        cfg.eval.every, cfg.eval.metric, cfg.eval.patience = 2, "loss", None
        if trial.get("validate_less") and not cfg.steered_by_validation:
            cfg.eval.every, cfg.eval.at_start = 3, False  # The first falls inside an epoch.
        cfg.train.skip_steps = []
        cfg.log.level = "warning"  # The run's own guards report through warnings.
        cfg.checkpoint.every, cfg.checkpoint.at_start = SAVE_AT, False
        cfg.analyze.every, cfg.analyze.at_start, cfg.log.trackers = None, False, []
        return cfg

    def note_recipe(*args: Any) -> Any:
        recipes.append(recipe := recipe_class(*args))
        build_loader = recipe.build_loader

        def build_short_loader(*args: Any, training: bool = False, **kwargs: Any) -> Any:
            loader = build_loader(*args, training=training, **kwargs)
            if training:
                _shorten_epochs(loader)
            return loader

        vars(recipe)["build_loader"] = build_short_loader
        return recipe

    def evaluate_briefly(*args: Any, **kwargs: Any) -> Any:
        report["validated"].append(len(report["steps"]))
        kwargs.update(max_batches=2, compute_metrics=None)
        return {"loss": 0.0} | evaluate(*args, **kwargs)  # A validation may have no loss.

    def train_watched(model: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_watched
        if not is_watched:
            if not recipes or kwargs.get("hooks") is None:
                refuse(trial["script"])
            guard.close()
            _watch(unwrap(model), recipes[-1], loader, kwargs["hooks"], trial)
            is_watched = True
        return train_one_epoch(model, loader, *args, **kwargs)

    replace("parse_config", parse_for_trial)
    replace("Recipe", note_recipe)
    replace("evaluate", evaluate_briefly)
    replace("train_one_epoch", train_watched)
    writer.SMALL = sys.maxsize  # So that the kill never comes before the save is on the disk.
    run_script(trial["script"], trial["arguments"])


if __name__ == "__main__":
    main(json.loads(os.environ["TRAINLIB_TRIAL"]))
