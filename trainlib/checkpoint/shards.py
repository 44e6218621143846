"""Tensors that FSDP has spread over the processes: each process writes its own part."""

import warnings
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainlib.checkpoint.files import remove, sync, writing
from trainlib.distributed.collectives import host_group, on_each, on_main
from trainlib.distributed.processes import rank


def write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Call it on all processes. It returns once all parts are on the disk."""
    dcp = import_module("torch.distributed.checkpoint")  # Slow, so only when it is needed.
    storage = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)

    def write() -> None:
        with writing(folder):
            try:
                dcp.save(tensors, storage_writer=storage, process_group=host_group())
            except dcp.CheckpointException as failure:
                raise next(iter(failure.failures.values()))[0] from None
            for file in folder.glob(f"shard-{rank() + 1:05d}-*"):
                sync(file)

    on_main(writing(folder)(lambda: remove(folder)))  # What a kill has left.
    on_each(write)


def read_shards(folder: Path, name: str) -> dict[str, Tensor]:
    """One object's tensors, whole, however many processes wrote them. It needs no other process."""
    if not folder.is_dir():
        return {}
    dcp = import_module("torch.distributed.checkpoint")
    storage = dcp.HuggingFaceStorageReader(str(folder))
    stored: dict[str, Any] = storage.read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(facts.size, dtype=facts.properties.dtype)
        for key, facts in stored.items()
        if key.startswith(f"{name}/")
    }
    if not tensors:
        return {}
    with warnings.catch_warnings(action="ignore"):  # That it loads in a single process.
        dcp.load(tensors, storage_reader=storage, no_dist=True)
    return {key.removeprefix(f"{name}/"): tensor for key, tensor in tensors.items()}
