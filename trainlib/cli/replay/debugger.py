"""`--pdb`: stop inside the recipe's loss."""

import inspect
import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from filelock import FileLock

from trainlib.cli.replay.batches import Seen
from trainlib.distributed.launcher import rank
from trainlib.errors import name_some
from trainlib.recipe.importing import own_function


class _Debugger(pdb.Pdb):
    """Processes share one terminal, so they take turns. Quitting lets the step go on to its end."""

    def __init__(self, turn: FileLock) -> None:
        super().__init__(nosigint=True)
        self.turn, self.has_quit = turn, False

    def set_continue(self) -> None:
        super().set_continue()
        if not self.breaks:
            self.turn.release(force=True)

    def set_quit(self) -> None:
        self.has_quit = True
        self.clear_all_breaks()
        self.set_continue()

    def do_quit(self, _: str) -> bool:
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit  # type: ignore[assignment]


def _loss_code(recipe: Any) -> set[CodeType]:
    """That of the loss, and of a step of the recipe's own that does not call the loss."""
    found = {}
    for name in ("compute_loss", "compute_features", "compute_joint_loss", "train_step"):
        function: Any = inspect.unwrap(own_function(recipe.module, name))
        function = getattr(function, "func", function)  # Inside a partial.
        if hasattr(function, "__code__"):
            found[name] = function.__code__
    if "train_step" in found and "compute_loss" in found["train_step"].co_names:
        del found["train_step"]
    return set(found.values())


@contextmanager
def stopping_in_the_loss(recipe: Any, seen: dict[int, Seen], folder: Path) -> Iterator[None]:
    """Inside, pdb stops at each call of the loss. Compiled code has no lines to stop at."""
    codes, debugger = _loss_code(recipe), _Debugger(FileLock(folder / "terminal.lock"))

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event != "call" or frame.f_code not in codes or debugger.has_quit:
            return
        debugger.turn.acquire()
        if (micro := seen.get(torch.initial_seed())) and micro.indices:
            print(f"Process {rank()} has the samples {name_some(micro.indices, 32)}.", flush=True)
        debugger.set_trace(frame)

    with torch.compiler.set_stance("force_eager"):
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            debugger.set_quit()
