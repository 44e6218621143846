"""The objects that a custom loop's checkpoints hold, and how they are loaded."""

from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import Tensor
from torch.optim import Optimizer

from trainlib.checkpoint import store
from trainlib.checkpoint.declared import PerProcess, declared_objects
from trainlib.checkpoint.encoding import decode, split_state
from trainlib.checkpoint.optimizers import Rebuilt, flatten_optimizers, group_settings
from trainlib.checkpoint.state import load_verified
from trainlib.distributed.fsdp import shard_like
from trainlib.distributed.unwrapping import parameters_of
from trainlib.errors import UserError

Keys = tuple[Any, ...]  # The keys and indices that lead to a value in nested dicts and lists.


class LoopState:
    """The user's `state`, the loader, and the gradients that have accumulated.

    Args:
        state: As given to `resumable`.
        loader: The `ResumableLoader`.
        stepped: A live collection of the optimizers that have stepped since the last batch.
        accelerator: The `Accelerator` of this process, or a stand-in.

    Attributes:
        objects: What to save, by name.
        optimizers: The plain optimizers among them.
        as_built: The settings of the optimizers and schedulers, before training has changed any.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        loader: Any,
        stepped: Collection[Optimizer],
        accelerator: Accelerator,
    ) -> None:
        self._accelerator = accelerator
        self.objects = flatten_optimizers(declared_objects(state, accelerator.device))
        self.optimizers = {k: v for k, v in self.objects.items() if isinstance(v, Optimizer)}
        gradients = _Gradients(self.optimizers, stepped)
        own = {"loader": loader, "pending_gradients": PerProcess("gradients", gradients)}
        if taken := own.keys() & state.keys():
            raise UserError(f"resumable saves a '{taken.pop()}' itself. Leave it out or rename it.")
        self.objects |= own

        # Accelerate's wrapper has the scheduler inside. Any scheduler has its optimizer.
        inner = {name: getattr(each, "scheduler", each) for name, each in state.items()}
        self._schedulers = {
            name: each
            for name, each in inner.items()
            if hasattr(each, "optimizer")
            and hasattr(each, "step")
            and not isinstance(each, Optimizer)
        }
        settings = {
            name: _describe(each, each.state_dict()) for name, each in self._schedulers.items()
        }
        settings |= {k: _describe(v, group_settings(v)) for k, v in self.optimizers.items()}
        self.as_built = decode(*split_state(settings, "state"))  # As a checkpoint gives them back.

    def with_unsaved_scheduler(self) -> list[str]:
        """Return the optimizers that a scheduler has marked, if `state` has no scheduler at all."""
        marked = [k for k, v in self.optimizers.items() if "initial_lr" in v.param_groups[0]]
        return [] if self._schedulers else marked

    def find_changes(self, checkpoint: Path) -> list[str]:
        """Return how the script's state differs from the checkpoint's, as phrases for a message."""
        stored = store.stored_names(checkpoint)
        missing = self.objects.keys() - {*stored, "pending_gradients"}
        if "loader" in missing:
            raise UserError(f"{checkpoint} holds no 'loader'. Give resumable a folder of its own.")
        changes = [f"'{name}' is not in the checkpoint" for name in sorted(missing)]
        for (name, *keys), then, now in _differences(_stored_settings(checkpoint), self.as_built):
            setting = next(key for key in reversed(keys) if isinstance(key, str))
            changes.append(f"{name}'s {setting} was {then!r}, and is now {now!r}")
        return list(dict.fromkeys(changes))

    def load(self, checkpoint: Path, *, keep_edits: bool) -> None:
        """Load what the checkpoint has. With `keep_edits`, edited settings stay."""
        then = _stored_settings(checkpoint) if keep_edits else {}
        changes = list(_differences(then, self.as_built))
        has_other_type = {name for (name, key, *_), _, _ in changes if key == "type"}
        names = set(store.stored_names(checkpoint)) - has_other_type
        rebuilt = {
            name: Rebuilt(then[name]["settings"], may_regroup=False)
            for name in self.optimizers.keys() & then.keys()
        }
        objects = {name: each for name, each in self.objects.items() if name in names}
        load_verified(checkpoint, objects, self._accelerator, rebuilt=rebuilt)

        for (name, _, *keys), _, now in changes:
            if name in self._schedulers and name in names:
                state = self._schedulers[name].state_dict()
                reduce(getitem, keys[:-1], state)[keys[-1]] = now
                self._schedulers[name].load_state_dict(state)


def _describe(owner: object, settings: Any) -> dict[str, Any]:
    return {"type": type(owner).__name__, "settings": settings}


def _stored_settings(checkpoint: Path) -> dict[str, Any]:
    """Return the checkpoint's `as_built`, or {} if `save_state` wrote it."""
    return dict(store.run_metadata(checkpoint).get("as_built", {}))


def _differences(then: Any, now: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any, Any]]:
    """Yield each place where two nests of settings differ, with both values.

    A key that only one has is no difference: another version of torch has other settings.
    """
    if type(then) is type(now) is dict:
        for key in filter(then.__contains__, now):
            yield from _differences(then[key], now[key], (*keys, key))
    elif type(then) is type(now) is list and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from _differences(*pair, (*keys, index))
    elif repr(then) != repr(now):
        yield keys, then, now


class _Gradients:
    """The gradients of the optimizers that have not stepped since the last batch.

    In a GAN, one optimizer may step at each batch while the other accumulates.
    """

    def __init__(self, optimizers: Mapping[str, Optimizer], stepped: Collection[Optimizer]) -> None:
        self._optimizers = optimizers
        self._stepped = stepped

    def state_dict(self) -> dict[str, list[Tensor | None]]:
        return {
            name: [parameter.grad for parameter in parameters_of(optimizer)]
            for name, optimizer in self._optimizers.items()
            if optimizer not in self._stepped
        }

    def load_state_dict(self, state: dict[str, list[Tensor | None]]) -> None:
        for name in state.keys() & self._optimizers.keys():
            for parameter, saved in zip(
                parameters_of(self._optimizers[name]), state[name], strict=False
            ):
                if saved is not None:
                    parameter.grad = shard_like(saved.to(parameter.device), parameter)
