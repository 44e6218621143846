"""The state that a recipe declares with `build_state`."""

import logging
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from trainlib.checkpoint.declared import declared_objects
from trainlib.checkpoint.encoding import decode, split_state
from trainlib.checkpoint.state import load_verified
from trainlib.checkpoint.store import by_step, find_checkpoint
from trainlib.errors import UserError
from trainlib.loop.model_state import ModelState
from trainlib.seeding import CPU, derive_seed, keeping_generators, seed_generators

log = logging.getLogger("trainlib")

_NAME = "build_state"  # Its name in checkpoints.


class State:
    """Calls `build_state` once, and puts the result into `context` for the recipe's functions.

    With a `function` of None, its methods do nothing.

    Attributes:
        run: In the modes eval and predict, the folder of the run whose weights they use.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None,
        context: dict[str, Any],
        seed: int,
        accelerator: Accelerator,
    ) -> None:
        self._function = function
        self._context = context
        self._seed = seed
        self._accelerator = accelerator
        self._objects: dict[str, Any] = {}
        self.run: Path | None = None

    def build(self, model: nn.Module) -> dict[str, Any]:
        """Build the state, unless that is done, and return the objects that save it, by name.

        Training calls this when it first needs the state, which is after `init_from`.
        """
        if self._function and not self._objects:
            device = self._accelerator.device
            with keeping_generators(device):
                seed_generators(derive_seed(self._seed, "state"), device)
                state = self._context["state"] = self._function(model)
            if not isinstance(state, MutableMapping):
                raise UserError(f"build_state must return a dict, not {type(state).__name__}.")
            self._objects = declared_objects({_NAME: state}, device)
        return self._objects

    def load(self, model: nn.Module) -> None:
        """Build the state as it was at the weights' step, or else in `run`'s newest checkpoint."""
        if not self.build(model) or self.run is None:
            return
        at_step = by_step(self.run / "checkpoints").get(self._context["progress"].step)
        checkpoint = find_checkpoint(at_step or self.run)
        if checkpoint is None:
            log.warning(f"{self.run} has no checkpoint, so the state is as build_state returns it.")
            return
        log.info(f"The state of build_state is that of {checkpoint}.")
        with keeping_generators(CPU):
            load_verified(checkpoint, self._objects, None)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the block does to the state, as when one of our checks calls the loss."""
        if not self._objects:
            yield
            return
        values = self._objects[_NAME].inner
        before = decode(*split_state(values.state_dict(), _NAME))
        modules = nn.ModuleList(v for v in self._objects.values() if isinstance(v, nn.Module))
        with ModelState(modules) as snapshot:
            yield
            snapshot.restore()
        values.load_state_dict(before)
