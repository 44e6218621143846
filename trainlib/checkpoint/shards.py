"""Write and read tensors that FSDP has spread over the processes. Each writes its own part."""

import warnings
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from trainlib.checkpoint.files import remove, sync, writing
from trainlib.distributed.collectives import host_group, on_each, on_main
from trainlib.distributed.processes import rank


def write_shards(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Write this process's part of each tensor, and wait until all parts are on the disk.

    Call it on all processes. The keys of `tensors` have the form "<state name>/<key>".
    """
    dcp = import_module("torch.distributed.checkpoint")  # Slow to import, and only FSDP needs it.
    storage = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)

    @writing(folder)
    def remove_leftovers() -> None:
        remove(folder)  # A killed save may have left shards here.

    @writing(folder)
    def write_own_part() -> None:
        try:
            dcp.save(tensors, storage_writer=storage, process_group=host_group())
        except dcp.CheckpointException as wrapper:
            # It wraps each failed process's error. `writing` needs the original OSError.
            first_error, _ = next(iter(wrapper.failures.values()))
            raise first_error from None
        for file in folder.glob(f"shard-{rank() + 1:05d}-*"):
            sync(file)

    on_main(remove_leftovers)
    on_each(write_own_part)


def read_shards(folder: Path, name: str) -> dict[str, Tensor]:
    """Return the sharded tensors of the state `name`, each joined into a full tensor.

    One process can do this alone, however many wrote the shards.
    """
    if not folder.is_dir():
        return {}
    dcp = import_module("torch.distributed.checkpoint")  # Slow to import, and only FSDP needs it.
    storage = dcp.HuggingFaceStorageReader(str(folder))
    prefix = f"{name}/"
    tensors = {}
    for key, metadata in storage.read_metadata().state_dict_metadata.items():
        if key.startswith(prefix):
            tensors[key] = torch.empty(metadata.size, dtype=metadata.properties.dtype)
    if tensors:
        with warnings.catch_warnings(action="ignore"):  # It warns that it loads in one process.
            dcp.load(tensors, storage_reader=storage, no_dist=True)
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
