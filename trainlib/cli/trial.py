"""Run a training script in a scratch folder, under a watcher. check, lr and replay all do that."""

import inspect
import multiprocessing
import os
import runpy
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

import trainlib
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import end_with_parent, rank
from trainlib.distributed.unwrapping import optimizers_in, unwrap
from trainlib.errors import RunError, UserError
from trainlib.loop.epoch import train_one_epoch
from trainlib.loop.hooks import Hooks
from trainlib.loop.step import train_step
from trainlib.modules import redirect, redirects
from trainlib.recipe.recipe import Recipe
from trainlib.recipe.watcher import WATCHER
from trainlib.report.console import tolerating_closed_terminal

Findings = dict[str, Any]  # What a watcher has seen on one process.

# The trials are forks of a server that has imported these, which saves each of them seconds.
PRELOADED = ["trainlib.run.run", "trainlib.cli.trial", "torch._dynamo"]
_OTHER_LOOP = (
    "The script has a custom training loop. This command needs a script that, like train.py, calls "
    "parse_config and Recipe, and then train_one_epoch with hooks."
)
_polling = threading.Lock()  # Of two threads that ask for an exit status, only one would get it.


@dataclass
class Trial:
    """One launch of the script."""

    watcher: "Watcher"
    script: Path
    arguments: list[str]
    folder: Path  # It gets the run, and each process's findings and errors.
    processes: int = 1
    directory: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    import_from: list[Path] = field(default_factory=list)
    is_quiet: bool = False
    is_fork: bool = True  # Forks are alike in what a new interpreter draws: the order of a set.

    def run(self) -> list[Findings]:
        """Return each process's findings. If there are none, raise the script's own error."""
        self.folder.mkdir(exist_ok=True)
        statuses = self._run_processes()
        files = [self.folder / f"findings-{number}.pt" for number in range(self.processes)]
        if all(file.exists() for file in files):
            return [torch.load(file, weights_only=True) for file in files]
        status = next(filter(None, statuses), 0)
        if status == 0:
            raise UserError(_OTHER_LOOP)
        errors = self.folder / f"errors-{statuses.index(status)}.txt"
        output = errors.read_text(errors="replace").strip()
        if status == 2:  # The status of a UserError.
            raise UserError(output.rpartition("error: ")[2])
        raise RunError(f"{self.script} ended with status {status}.\n{output}".strip())

    def _run_processes(self) -> list[int | None]:
        """Run the processes until all have ended or one has failed, and return their statuses.

        torchrun would end all as soon as one has left.
        """
        multiprocessing.set_forkserver_preload(PRELOADED)
        method = "forkserver" if self.is_fork and sys.platform == "linux" else "spawn"
        context: Any = multiprocessing.get_context(method)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        children = [
            context.Process(target=self._run_script, args=(number, port))
            for number in range(self.processes)
        ]
        with ExitStack() as afterwards:
            for child in children:
                with _polling:
                    child.start()
                afterwards.callback(child.kill)
            while True:
                with _polling:
                    statuses = [child.exitcode for child in children]
                if None not in statuses or any(statuses):
                    return statuses
                time.sleep(0.02)

    def _run_script(self, number: int, port: int) -> None:
        """Run the script as `python script arguments` would, in a child process of this rank."""
        end_with_parent()
        multiprocessing.set_start_method(None, force=True)  # For the loader's workers.
        os.environ.clear()
        os.environ.update(self.environment, WANDB_MODE="disabled")
        if self.processes > 1:
            os.environ.update(
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=str(port),
                WORLD_SIZE=str(self.processes),
                LOCAL_WORLD_SIZE=str(self.processes),
                RANK=str(number),
                LOCAL_RANK=str(number),
            )
        with (self.folder / f"errors-{number}.txt").open("wb") as errors:
            for descriptor in (1, 2) if self.is_quiet else (2,):
                os.dup2(errors.fileno(), descriptor)
        sys.stdin = os.fdopen(0, closefd=False)  # For pdb.
        sys.dont_write_bytecode = True
        os.chdir(self.directory)
        sys.argv = [str(self.script), *self.arguments, "--mode", "train"]
        sys.path.insert(0, str(self.script.resolve().parent))
        sys.path += map(str, self.import_from)
        self.watcher.folder = self.folder
        redirect(redirects())
        WATCHER.set(self.watcher)
        vars(trainlib)["train_one_epoch"] = self.watcher.train_one_epoch  # For the script to call.
        register_optimizer_step_pre_hook(self.watcher.refuse_other_loop)
        with tolerating_closed_terminal():  # The command may be piped to `head`.
            runpy.run_path(str(self.script), run_name="__main__")


class Watcher:
    """In a trial's processes, `Recipe` and `Run` call it, and it stands in for the loop."""

    folder: Path  # The trial's.
    recipe: Any = None
    run: Any = None
    # These are set once the training has begun.
    hooks: Any = None
    model: nn.Module  # Without its wrappers.
    accelerator: Accelerator

    def adjust(self, cfg: Any, recipe: Any, run: Any = None) -> None:
        """Change the settings. No script can then lead the trial into a real run's folder."""
        self.recipe = recipe
        self.run = run
        cfg.output_dir = str(self.folder / "run")
        cfg.resume = "auto"
        cfg.log.trackers = []
        cfg.log.profile = False
        cfg.train.time_limit = None
        cfg.checkpoint.every = None
        cfg.checkpoint.at_start = False
        recipe.analyze = recipe.export = None

    def train_one_epoch(
        self, model: Any, loader: Any, optimizer: Any, accelerator: Any, **options: Any
    ) -> dict[str, float]:
        """Call the library's function of this name, with the tool's loader and step function."""
        # Another progress than the run's is that of another training, such as a teacher's.
        if self.run is None or options.get("progress") is self.recipe.progress:
            hooks = options["hooks"] = options.get("hooks") or Hooks()
            if self.recipe is None or self.hooks not in (None, hooks):
                _refuse()
            if self.hooks is None:
                self.hooks = hooks
                self.model = unwrap(model)
                self.accelerator = accelerator
                hooks.shared.update(model=self.model, optimizer=optimizer)
                self.start(model, loader)
                hooks.register(self)
            loader, options["step_fn"] = self.wrap(loader, options.get("step_fn", train_step))
        return train_one_epoch(model, loader, optimizer, accelerator, **options)

    def refuse_other_loop(self, optimizer: Optimizer, *_: object) -> None:
        """Called before each optimizer's step. A script's own loop has no end that we could set.

        A recipe may train something as it builds, and a script may train a teacher in its run.
        """
        if self.hooks is not None:
            return
        if self.run is not None:
            if optimizer in self.saved_optimizers():
                _refuse()
        elif inspect.getfile(Recipe) not in {frame.filename for frame in traceback.extract_stack()}:
            _refuse()

    def saved_optimizers(self) -> list[Optimizer]:
        saved = self.run.objects.values() if self.run else ()
        return [optimizer for each in saved for optimizer in optimizers_in(each).values()]

    def start(self, model: Any, loader: Any) -> None:
        """Called before the first step. Methods like `on_step_after` then become hooks.

        One of the hooks ends the trial with `leave`.
        """

    def wrap(self, loader: Any, step_fn: Callable[..., Any]) -> tuple[Any, Any]:
        """Return the loader and the step function to train with, in place of the script's."""
        return loader, step_fn

    def fail(self, error: Exception) -> None:
        """The run is about to end with this error."""

    def leave(self, findings: Findings, *, together: bool = True) -> NoReturn:
        """Exit before the run's final validation, with its last checkpoint on the disk."""
        with suppress(RunError):
            if self.run is not None:
                self.run.writer.wait()
        torch.save(findings, self.folder / f"findings-{rank()}.pt")
        with suppress(RuntimeError):
            if together:
                gather(None)
        sys.stdout.flush()
        os._exit(0)


def _refuse() -> NoReturn:
    """Exit as a UserError does, since a custom training loop need not use `clean_exit`."""
    print(f"error: {_OTHER_LOOP}", file=sys.stderr, flush=True)
    os._exit(2)
