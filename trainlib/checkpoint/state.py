"""Save and load everything that a run needs to go on."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn
from torch.optim import Optimizer

from trainlib.checkpoint import store
from trainlib.checkpoint.optimizers import load_optimizer_state, optimizer_state
from trainlib.checkpoint.weights import check_finite, fit_weights
from trainlib.errors import UserError, did_you_mean
from trainlib.files import surviving
from trainlib.processes import gather, on_main
from trainlib.seeding import CPU, get_generators, set_generators
from trainlib.wrapping import plain_state_dict

# Object names start with a letter, so these never clash with one.
EXTRA, _GENERATORS, _SCALER = "_extra", "_generators", "_scaler"


def save_state(
    folder: str | Path,
    objects: Mapping[str, Any],
    *,
    accelerator: Accelerator | None = None,
    extra: Any = None,
) -> None:
    """Save anything with a `state_dict`, the random generators, the loss scaler and `extra`.

    The folder appears whole or not at all, and replaces an earlier checkpoint of that name. With
    an accelerator, call it on all processes: process 0 writes, and a failure is raised on all.
    """
    states: dict[str, Any] = {}
    for name, thing in objects.items():
        if not re.fullmatch(r"[^\W_][\w.-]*", name) or not hasattr(thing, "state_dict"):
            raise UserError(
                f"Cannot save '{name}': each object needs a state_dict, and a name that suits a "
                "file and starts with a letter. Plain values go in `extra`."
            )
        if isinstance(thing, nn.Module):
            states[name] = plain_state_dict(thing)
        elif isinstance(thing, Optimizer):
            states[name] = optimizer_state(thing, objects)
        else:
            states[name] = thing.state_dict()
    generators = get_generators(accelerator.device if accelerator else CPU)
    states[_GENERATORS] = gather(generators) if accelerator else [generators]
    states[EXTRA] = {} if extra is None else extra
    if accelerator and accelerator.scaler is not None:
        states[_SCALER] = accelerator.scaler.state_dict()

    def write() -> None:
        for thing in objects.values():
            if isinstance(thing, nn.Module):
                check_finite(thing)
        store.write_checkpoint(Path(folder).expanduser().absolute(), states)

    on_main(write) if accelerator else write()


def load_state(
    folder: str | Path, objects: Mapping[str, Any], *, accelerator: Accelerator | None = None
) -> Any:
    """Verify a checkpoint, load these objects from it, and return its `extra`.

    The random generators are restored too, if the number of processes is the same.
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
    keep_settings: Collection[str] = (),
) -> Any:
    """The optimizers named in `keep_settings` take their moments, but keep their groups."""
    stored = store.stored_names(folder)
    for name in objects.keys() - set(stored):
        hint = did_you_mean(name, [each for each in stored if not each.startswith("_")])
        raise UserError(f"The checkpoint {folder} holds no '{name}'. {hint}")
    # Optimizers come early, so that a scheduler has the last word on the learning rate.
    for name, thing in sorted(objects.items(), key=lambda item: _load_order(item[1])):
        state = store.read_state(folder, name)
        if isinstance(thing, nn.Module):
            fit_weights(thing, state, folder, strict=True)
        elif isinstance(thing, Optimizer):
            load_optimizer_state(thing, state, objects, settings=name not in keep_settings)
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
    return 0 if isinstance(thing, nn.Module) else 1 if isinstance(thing, Optimizer) else 2
