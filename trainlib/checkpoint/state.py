"""Save and load everything that a run needs to go on."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.state import GradientState
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import storable, take_apart
from trainlib.checkpoint.files import beside, surviving
from trainlib.checkpoint.lock import lock_folder
from trainlib.checkpoint.model_weights import check_finite, fit_weights, must_be_finite
from trainlib.checkpoint.optimizers import (
    Rebuilt,
    load_optimizer_state,
    optimizer_state,
    with_members,
)
from trainlib.checkpoint.shards import write_shards
from trainlib.checkpoint.store import EXTRA
from trainlib.distributed.collectives import gather, on_each, on_main
from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import optimizers_in, plain_state_dict
from trainlib.errors import UserError, did_you_mean
from trainlib.seeding import CPU, get_generators, set_generators
from trainlib.transfers import wait_for_copies

# Object names start with a letter, so these never clash with one.
_GENERATORS, _SCALER = "_generators", "_scaler"


def save_state(
    folder: str | Path,
    objects: Mapping[str, Any],
    *,
    accelerator: Accelerator | None = None,
    extra: Any = None,
    keep: int | None = None,
) -> None:
    """Save a checkpoint of these objects, the random generators and the fp16 loss scaler.

    The folder appears whole or not at all, and replaces an earlier checkpoint of that name. A
    folder with other content is refused, and so are weights that are no longer finite, and a save
    that would lose accumulated gradients.

    Args:
        folder: The checkpoint's own folder.
        objects: Anything with a `state_dict`, by name, such as `{"model": model}`.
        accelerator: With it, call this on all processes: process 0 writes, and a failure is raised
            on all. Without it, the scaler and a GPU's generator are not saved.
        extra: More to save: tensors, arrays, numbers, strings, and lists or dicts of them.
        keep: Afterwards, keep this many intact checkpoints beside it, and delete the older ones.
            Files that you added to them stay. They must be named by their steps, as in
            `checkpoints/step-500`. The save is refused if there is an intact checkpoint of a later
            step, or if another process that is still running has saved there with `keep`.
    """
    folder = Path(folder).expanduser().absolute()
    if keep is not None and (keep < 1 or not re.fullmatch(r"step-\d+", folder.name)):
        raise UserError(f"keep must be 1 or more, and needs a name like step-500: {folder.name}.")
    check = partial(_check_nothing_accumulated, objects)
    on_each(check) if accelerator else check()
    on_writer = on_main if accelerator else call
    if keep:
        on_writer(partial(_claim_series, folder))
    on_writer(Snapshot(folder, objects, accelerator, extra).write)
    if keep:
        on_writer(partial(store.prune, folder.parent, keep))


def _claim_series(folder: Path) -> None:
    """Make sure that this process alone saves beside `folder`, and that a resume would take it."""
    lock_folder(folder.parent)
    for step, other in store.by_step(folder.parent).items():
        if step > store.step_of(folder) and store.is_intact(other):
            raise UserError(
                f"Cannot save {folder}: a resume would take the later {other.name} instead. "
                "Continue from the newest checkpoint with find_checkpoint and load_state, move "
                "the later ones away, or save to another folder."
            )


def _check_nothing_accumulated(objects: Mapping[str, Any]) -> None:
    """Gradients that are not finite are those of an update that fp16 has skipped."""
    loaders = [each for each in objects.values() if hasattr(type(each), "awaits_an_update")]
    if GradientState().sync_gradients and not any(each.awaits_an_update() for each in loaders):
        return
    optimizers = [one for each in objects.values() for one in optimizers_in(each).values()]
    held = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    norm = sum(float(local_tensor(p.grad).abs().sum()) for p in held if p.grad is not None)
    if 0 < norm < math.inf:
        raise UserError(
            "A checkpoint would lose the gradients that have accumulated since the last update. "
            "Save right after optimizer.step(): under accumulate, if accelerator.sync_gradients."
        )


class Snapshot:
    """A checkpoint in memory. Make it on all processes, and `write` it on process 0.

    With `copy(name, key, tensor)`, training can go on meanwhile. Shards are written right away.
    `share` takes out the tensors that need not be written.
    """

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Any],
        accelerator: Accelerator | None,
        extra: Any,
        copy: Callable[[str, str, Tensor], Tensor] | None = None,
        share: Callable[[dict[str, dict[str, Tensor]]], store.Shared] | None = None,
    ) -> None:
        objects = with_members(objects)
        states = {name: _state_of(name, objects) for name in objects}
        # Our loaders seed them for each step, but a loop with another loader needs their states.
        generators = get_generators(accelerator.device if accelerator else CPU)
        states[_GENERATORS] = gather(generators) if accelerator else [generators]
        states[EXTRA] = {} if extra is None else extra
        if accelerator and accelerator.scaler is not None:
            states[_SCALER] = accelerator.scaler.state_dict()

        self._folder, self._trees = folder, dict[str, Any]()
        self._tensors: dict[str, dict[str, Tensor]] = {}
        shards: dict[str, Tensor] = {}
        for name, state in states.items():
            self._trees[name], tensors = take_apart(state, name)
            self._tensors[name] = {key: t for key, t in tensors.items() if not is_shard(t)}
            shards |= storable({f"{name}/{key}": t for key, t in tensors.items() if is_shard(t)})
        self._shared = store.Shared() if share is None else share(self._tensors)
        if accelerator is None or accelerator.is_main_process:  # Only there are they written.
            originals = [tensor for own in self._tensors.values() for tensor in own.values()]
            for name, own in self._tensors.items():
                if copy is None:
                    self._tensors[name] = storable(own)
                else:
                    self._tensors[name] = {key: copy(name, key, t) for key, t in own.items()}
            wait_for_copies(originals)
        self.size = sum(t.nbytes for named in self._tensors.values() for t in named.values())
        self._watched = {
            name: must_be_finite(thing)
            for name, thing in objects.items()
            if isinstance(thing, nn.Module)
        }
        self._shards = beside(folder, "shards") if shards else None
        if self._shards is not None:
            on_each(lambda: self._check(states))
            write_shards(self._shards, shards)

    def _check(self, states: Mapping[str, Any]) -> None:
        for name, keys in self._watched.items():
            check_finite(states[name], keys)

    def write(self) -> None:
        self._check(self._tensors)
        store.write_checkpoint(self._folder, self._trees, self._tensors, self._shards, self._shared)


def _state_of(name: str, objects: Mapping[str, Any]) -> Any:
    thing = objects[name]
    if not re.fullmatch(r"[^\W_][\w.-]*", name) or not hasattr(thing, "state_dict"):
        raise UserError(
            f"Cannot save '{name}': each object needs a state_dict, and a name that suits a "
            "file and starts with a letter. Plain values go in `extra`."
        )
    if isinstance(thing, nn.Module):
        return plain_state_dict(thing)
    if isinstance(thing, Optimizer):
        return optimizer_state(thing, objects)
    state = thing.state_dict()  # An EMA's has a model's keys alone, and its count as an attribute.
    return {**state, "#notes": state.notes} if hasattr(state, "notes") else state


def load_state(
    folder: str | Path, objects: Mapping[str, Any], *, accelerator: Accelerator | None = None
) -> Any:
    """Verify a checkpoint, load these objects from it, and return its `extra`.

    The random generators are restored too, if the number of processes is the same.

    Args:
        folder: A folder that `save_state` wrote, or that `find_checkpoint` found.
        objects: All or some of the objects, under the names with which they were saved.
        accelerator: With it, call this on all processes. It gets its fp16 loss scale back.
    """
    path = surviving(Path(folder).expanduser())

    def verify() -> None:
        if not store.is_checkpoint(path):
            raise UserError(f"{path} is not a checkpoint. For a run's newest, use find_checkpoint.")
        store.verify(path)

    on_main(verify) if accelerator else verify()
    return load_verified(path, objects, accelerator)


def load_verified(
    folder: Path,
    objects: Mapping[str, Any],
    accelerator: Accelerator | None,
    *,
    rebuilt: Mapping[str, Rebuilt] | None = None,
) -> Any:
    """The optimizers named in `rebuilt` keep those of their settings that have changed."""
    stored, objects = store.stored_names(folder), with_members(objects)
    for name in objects.keys() - set(stored):
        hint = did_you_mean(name, [each for each in stored if not each.startswith("_")])
        raise UserError(f"The checkpoint {folder} holds no '{name}'. {hint}")
    # Optimizers come early, so that a scheduler has the last word on the learning rate.
    for name, thing in sorted(objects.items(), key=lambda item: _load_order(item[1])):
        state = store.read_state(folder, name)
        if isinstance(thing, nn.Module):
            fit_weights(thing, state, folder, strict=True)
        elif isinstance(thing, Optimizer):
            load_optimizer_state(thing, state, objects, (rebuilt or {}).get(name))
        else:
            thing.load_state_dict(state)
    if accelerator and accelerator.scaler is not None and _SCALER in stored:
        accelerator.scaler.load_state_dict(store.read_state(folder, _SCALER))
    generators = store.read_state(folder, _GENERATORS)
    if accelerator is None and len(generators) == 1:
        set_generators(generators[0], CPU)
    elif accelerator and len(generators) == accelerator.num_processes:
        set_generators(generators[accelerator.process_index], accelerator.device)
    return store.read_state(folder, EXTRA)


def _load_order(thing: Any) -> int:
    if isinstance(thing, nn.Module):
        return 0
    return 1 if isinstance(thing, Optimizer) else 2
