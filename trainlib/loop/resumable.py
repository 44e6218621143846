"""`resumable`, which makes a custom training loop resume."""

from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import GradientState
from torch.utils.data import DataLoader

from trainlib.data.fetching import is_stream
from trainlib.data.resumable import ResumableLoader, can_resume
from trainlib.distributed.collectives import gather
from trainlib.distributed.processes import rank, world_size
from trainlib.errors import UserError
from trainlib.intervals import Interval
from trainlib.loop.saving_loader import SavingLoader
from trainlib.seeding import CPU, draw_seed


def resumable(
    dataloader: DataLoader[Any],
    accelerator: Accelerator | None = None,
    *,
    folder: str | Path | None = None,
    state: Mapping[str, Any] | None = None,
    every: Interval = "10min",
    keep: int | None = 3,
    exact: bool = True,
) -> Any:
    """Return a loader whose loop resumes from the middle of an epoch, bit for bit.

    With `folder`, it loads the newest checkpoint, saves between batches and on a signal, and
    checks each resume. Without it, save the loader with `save_state`. Call it on all processes.
    See docs/library.md.

    Args:
        dataloader: A `DataLoader` of a dataset with an index.
        accelerator: With it, this replaces `accelerator.prepare(dataloader)`. Without it, the
            batches stay on the device and the process where the `DataLoader` puts them.
        folder: The folder for the checkpoints.
        state: What to save, by name: objects with a `state_dict`, and dicts of plain values,
            which are restored in place.
        every: How often to save: a number of batches (500), epochs ("2ep") or a time ("10min").
        keep: How many checkpoints to keep. None keeps all.
        exact: With False, a resume continues although it differs from an uninterrupted run.

    Returns:
        A loader that seeds the random generators for each batch. Each `for` starts a new pass,
        except that the first after a load continues the saved `epoch`, after `position` batches.
        Its `step` counts the batches of all epochs.
    """
    if is_stream(getattr(dataloader, "dataset", None)):
        raise UserError(
            "resumable needs a dataset with an index. Load an iterable one with build_loader, save "
            "that loader, and take each batch from its `micro_batches`."
        )
    if not can_resume(dataloader):
        raise UserError(
            f"resumable takes a torch DataLoader, and {type(dataloader).__name__} makes its "
            "batches in a way of its own. Move that into the dataset or the collate function."
        )
    if (folder is None) != (not state):
        raise UserError("resumable needs both `folder` and `state` to save, as in its docs.")

    seeds = gather(draw_seed(dataloader.generator))
    processes = accelerator or _as_the_script_has_it(dataloader, state or {})
    loader = ResumableLoader(dataloader, processes, seeds[0], is_as_given=accelerator is None)
    if not accelerator and loader.is_whole and len(set(seeds)) > 1:
        loader.order_number = rank()  # The script has seeded each process to shuffle differently.
    if folder is None or not state:
        return loader
    folder = Path(folder).expanduser().absolute()
    return SavingLoader(loader, processes, folder, state, every=every, keep=keep, exact=exact)


def _as_the_script_has_it(dataloader: Any, state: Mapping[str, Any]) -> Any:
    """Return what loaders and checkpoints read from an `Accelerator`, for a script that gave none.

    Making a real one would start a process group and choose a device. The script may have one
    though, and the loader and the optimizer that it has prepared then show its settings.
    """
    default_device = torch.accelerator.current_accelerator(check_available=True) or CPU
    sampler = dataloader.batch_sampler
    scalers = [each.scaler for each in state.values() if isinstance(each, AcceleratedOptimizer)]
    return SimpleNamespace(
        device=getattr(dataloader, "device", None) or default_device,
        num_processes=world_size(),
        process_index=rank() if world_size() > 1 else 0,
        is_main_process=world_size() == 1 or rank() == 0,
        split_batches=getattr(
            sampler, "split_batches", getattr(dataloader, "split_batches", False)
        ),
        even_batches=getattr(sampler, "even_batches", True),
        gradient_state=GradientState(),
        scaler=scalers[0] if scalers else None,
    )
