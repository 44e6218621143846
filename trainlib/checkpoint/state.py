"""Save and load everything that training needs to resume: `save_state` and `load_state`."""

import math
import re
from collections.abc import Callable, Mapping
from operator import call
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.state import GradientState
from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import split_state, storable
from trainlib.checkpoint.files import beside, surviving
from trainlib.checkpoint.lock import lock_folder
from trainlib.checkpoint.model_weights import (
    check_finite,
    keys_that_must_be_finite,
    load_matching_weights,
)
from trainlib.checkpoint.optimizers import (
    Rebuilt,
    flatten_optimizers,
    load_optimizer_state,
    optimizer_state,
)
from trainlib.checkpoint.shards import write_shards
from trainlib.checkpoint.store import EXTRA
from trainlib.distributed.collectives import gather, on_each, on_main
from trainlib.distributed.fsdp import is_shard, local_tensor
from trainlib.distributed.unwrapping import parameters_of, plain_state_dict
from trainlib.errors import UserError, did_you_mean
from trainlib.seeding import CPU, get_generators, set_generators
from trainlib.transfers import wait_for_copies

# The names of our own states. No object's name starts with "_", so these never clash with one.
_GENERATORS = "_generators"
_SCALER = "_scaler"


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

    # Without an accelerator this process acts alone, even if it is one of several.
    run_on_each = on_each if accelerator else call
    run_on_main = on_main if accelerator else call

    run_on_each(lambda: _check_no_accumulated_gradients(objects))
    if keep:
        run_on_main(lambda: _lock_and_check_newest(folder))
    snapshot = Snapshot(folder, objects, accelerator, extra)
    run_on_main(snapshot.write)
    if keep:
        run_on_main(lambda: store.prune(folder.parent, keep))


def _lock_and_check_newest(folder: Path) -> None:
    """Lock the parent of a new `step-N` checkpoint, and raise if it has an intact later one."""
    lock_folder(folder.parent)
    for step, other in store.by_step(folder.parent).items():
        if step > store.step_of(folder) and store.is_intact(other):
            raise UserError(
                f"Cannot save {folder}: a resume would take the later {other.name} instead. "
                "Continue from the newest checkpoint with find_checkpoint and load_state, move "
                "the later ones away, or save to another folder."
            )


def _check_no_accumulated_gradients(objects: Mapping[str, Any]) -> None:
    """Raise UserError in the middle of gradient accumulation, since gradients are not saved."""
    # Accelerate knows of an unfinished accumulation, and so does a loader from `resumable`.
    is_accumulating = not GradientState().sync_gradients or any(
        hasattr(type(value), "awaits_an_update") and value.awaits_an_update()
        for value in objects.values()
    )
    if not is_accumulating:
        return

    norm = 0.0
    for value in flatten_optimizers(objects).values():
        if isinstance(value, Optimizer):
            gradients = [p.grad for p in parameters_of(value) if p.grad is not None]
            norm += sum(float(local_tensor(gradient).abs().sum()) for gradient in gradients)
    # Gradients that are not finite belong to an update that fp16 skips, so they are no loss.
    if 0 < norm < math.inf:
        raise UserError(
            "A checkpoint would lose the gradients that have accumulated since the last update. "
            "Save right after optimizer.step(): under accumulate, if accelerator.sync_gradients."
        )


class Snapshot:
    """A checkpoint in memory. Create it on all processes, then call `write` on process 0.

    FSDP shards are the exception: each process writes its own right away, to a temporary folder.

    Args:
        folder, objects, accelerator, extra: As for `save_state`.
        copy: `copy(state_name, key, tensor)` returns a contiguous copy on the CPU. With it,
            training can continue before `write` is done. Without it, the snapshot may share memory
            with the live tensors.
        share: `share(tensors)` gets the tensors by state name and key, and edits them in place. It
            removes duplicates and what an earlier checkpoint holds, and may move tensors to a new
            state. It returns where to find them instead. See sharing.py.
        edit: `edit(states)` gets the states by name on all processes, and may replace them.

    Attributes:
        size: The number of bytes in the tensors that `write` has to write.
    """

    def __init__(
        self,
        folder: Path,
        objects: Mapping[str, Any],
        accelerator: Accelerator | None,
        extra: Any,
        copy: Callable[[str, str, Tensor], Tensor] | None = None,
        share: Callable[[dict[str, dict[str, Tensor]]], store.Shared] | None = None,
        edit: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        objects = flatten_optimizers(objects)
        states = {name: _state_of(name, objects) for name in objects}
        if edit:
            edit(states)
        # Our loaders seed the generators at each step, but any other loader needs their states.
        generators = get_generators(accelerator.device if accelerator else CPU)
        states[_GENERATORS] = gather(generators) if accelerator else [generators]
        states[EXTRA] = {} if extra is None else extra
        if accelerator and accelerator.scaler:
            states[_SCALER] = accelerator.scaler.state_dict()

        # Split each state into a JSON tree, its ordinary tensors, and its FSDP shards.
        self._trees: dict[str, Any] = {}
        tensors: dict[str, dict[str, Tensor]] = {}
        shards: dict[str, Tensor] = {}
        for name, state in states.items():
            self._trees[name], found = split_state(state, name)
            tensors[name] = {key: t for key, t in found.items() if not is_shard(t)}
            shards |= storable({f"{name}/{key}": t for key, t in found.items() if is_shard(t)})
        self._shared = share(tensors) if share else store.Shared()

        if accelerator is None or accelerator.is_main_process:  # No other process writes them.
            originals: list[Tensor] = []
            for name, live in tensors.items():
                originals += live.values()
                if copy:
                    tensors[name] = {key: copy(name, key, t) for key, t in live.items()}
                else:
                    tensors[name] = storable(live)
            wait_for_copies(originals)  # Copies from their GPUs may still be under way.

        self.size = sum(t.nbytes for by_key in tensors.values() for t in by_key.values())
        self._folder = folder
        self._tensors = tensors
        self._keys_to_check = {
            name: keys_that_must_be_finite(value)
            for name, value in objects.items()
            if isinstance(value, nn.Module)
        }
        self._shards = beside(folder, "shards") if shards else None
        if self._shards:
            on_each(lambda: self._check_finite(states))
            write_shards(self._shards, shards)

    def write(self) -> None:
        """Write the checkpoint's folder, or raise `Diverged` if the weights are not finite."""
        self._check_finite(self._tensors)
        store.write_checkpoint(self._folder, self._trees, self._tensors, self._shards, self._shared)

    def _check_finite(self, states: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, keys in self._keys_to_check.items():
            check_finite(states[name], keys)


def _state_of(name: str, objects: Mapping[str, Any]) -> Any:
    """Return the state to save for `objects[name]`, or raise UserError if it cannot be saved."""
    value = objects[name]
    if not re.fullmatch(r"[^\W_][\w.-]*", name) or not hasattr(value, "state_dict"):
        raise UserError(
            f"Cannot save '{name}': each object needs a state_dict, and a name that suits a "
            "file and starts with a letter. Plain values go in `extra`."
        )
    if isinstance(value, nn.Module):
        return plain_state_dict(value)
    if isinstance(value, Optimizer):
        return optimizer_state(value, objects)
    return state_with_notes(value)


def state_with_notes(value: Any) -> Any:
    """Return an object's `state_dict`, with all that a `ModelEma` keeps beside it.

    `ModelEma.state_dict` has only the model's keys, so that a model can load it. The rest of the
    EMA's state, such as its number of updates, is in the attribute `notes` of that dict.
    """
    state = value.state_dict()
    if hasattr(state, "notes"):
        return {**state, "#notes": state.notes}
    return state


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

    if accelerator:
        on_main(verify)
    else:
        verify()
    return load_verified(path, objects, accelerator)


def load_verified(
    folder: Path,
    objects: Mapping[str, Any],
    accelerator: Accelerator | None,
    *,
    rebuilt: Mapping[str, Rebuilt] | None = None,
) -> Any:
    """Load these objects from a checkpoint that is already verified, and return its `extra`.

    An optimizer normally gets all its saved settings back, such as `lr` and `betas`. One that is
    named in `rebuilt` keeps those that the user has changed since the saved training began.
    """
    objects = flatten_optimizers(objects)
    stored = store.stored_names(folder)
    for name in objects:
        if name not in stored:
            hint = did_you_mean(name, [other for other in stored if not other.startswith("_")])
            raise UserError(f"The checkpoint {folder} holds no '{name}'. {hint}")

    for name, value in sorted(objects.items(), key=lambda item: _load_order(item[1])):
        state = store.read_state(folder, name)
        if isinstance(value, nn.Module):
            load_matching_weights(value, state, folder, strict=True)
        elif isinstance(value, Optimizer):
            load_optimizer_state(value, state, objects, (rebuilt or {}).get(name))
        else:
            value.load_state_dict(state)

    if accelerator and accelerator.scaler and _SCALER in stored:
        accelerator.scaler.load_state_dict(store.read_state(folder, _SCALER))
    generators = store.read_state(folder, _GENERATORS)  # One entry for each process that saved.
    if accelerator is None and len(generators) == 1:
        set_generators(generators[0], CPU)
    elif accelerator and len(generators) == accelerator.num_processes:
        set_generators(generators[accelerator.process_index], accelerator.device)
    return store.read_state(folder, EXTRA)


def _load_order(value: object) -> int:
    """Return a sort key that puts modules first, then optimizers, then everything else.

    So a scheduler is loaded after its optimizer, and its learning rate is the one that stays.
    """
    if isinstance(value, nn.Module):
        return 0
    return 1 if isinstance(value, Optimizer) else 2
