"""What a run records of itself: its summary, and how it was launched."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from safetensors import SafetensorError

from trainlib.checkpoint import store
from trainlib.config.fields import to_yaml
from trainlib.config.schema import Source
from trainlib.distributed.processes import world_size
from trainlib.recipe.code import SourceFile
from trainlib.recipe.recipe import Recipe

Record = dict[str, Any]  # JSON that a run has stored: a summary, or a checkpoint's metadata.

_IN_EVERY_SUMMARY = {"status", "step", "metrics", "best", "settings"}
# A launcher's variables that change how a step is computed, and that no setting stands for.
VARIABLES = (
    "ACCELERATE_USE_CPU",
    "ACCELERATE_USE_FSDP",
    "FSDP_VERSION",
    "FSDP_TRANSFORMER_CLS_TO_WRAP",
)


def read_summary(folder: Path) -> Record:
    """Return a run's summary.json, or {} if that is missing, damaged or another program's."""
    try:
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
        store.check_version(summary.get("format_version", 0), folder)
    except (OSError, ValueError, TypeError):
        return {}
    return summary if summary.keys() >= _IN_EVERY_SUMMARY else {}


def read_record(folder: Path) -> Record:
    """Return a run's summary, or else as much of it as its newest readable checkpoint has."""
    if summary := read_summary(folder):
        return summary
    for step, checkpoint in reversed(store.by_step(folder / "checkpoints").items()):
        with suppress(OSError, ValueError, KeyError, SafetensorError):
            if stored := store.run_metadata(checkpoint):
                return stored | {"status": "last saved", "step": step, "metrics": {}}
    return {}


def damaged_weights(folder: Path, summary: Record) -> dict[str, str]:
    """Return what is wrong with each weights file of a finished run."""
    checksums = summary.get("files", {}) if summary.get("status") == "finished" else {}
    faults = {}
    for name, expected in checksums.items():
        if fault := store.mismatch(store.inside(folder, name), expected):
            faults[name] = fault
    return faults


def current_job() -> str | None:
    """Return the id that stays the same when Slurm or torchrun restarts this command."""
    return os.environ.get("SLURM_JOB_ID", os.environ.get("TORCHELASTIC_RUN_ID"))


def is_restart_of(record: Record) -> bool:
    """Return whether Slurm or torchrun has restarted the job that launched this run."""
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    return any(count != "0" for count in counts) and record.get("job", "") == current_job()


def provenance(source: Source) -> Record:
    """Return the versions, the git commit and the command of this launch."""
    versions = {"python": sys.version.split()[0]}
    for package in ("trainlib", "torch", "accelerate", "datasets", "safetensors", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    script = source.script or Path("train.py")
    commit = None
    with suppress(OSError, subprocess.SubprocessError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        done = subprocess.run(git, cwd=script.parent, capture_output=True, text=True, timeout=10)
        commit = done.stdout.strip() or None
    command = shlex.join([script.name, *source.arguments])
    return {"versions": versions, "commit": commit, "command": command}


class Launch(TypedDict):
    """One start of a run's command, with all that is needed to repeat its steps."""

    step: int  # It made the steps after this one, until the next launch began.
    script: str | None
    directory: str | None  # The working directory.
    processes: int
    threads: int | None
    environment: dict[str, str]  # Those of `VARIABLES` that were set.
    code: dict[str, str]  # The digest of each source file, by its key in `Code`.
    files: NotRequired[dict[str, list[str]]]  # For each stored one, its module and its path.
    folder: NotRequired[str]  # Where the run was then.
    device: NotRequired[str]
    auto_precision: NotRequired[bool]
    config: str  # As YAML, which unlike JSON can hold an infinity.


def list_launches(
    checkpoint: Path | None,
    config: dict[str, Any],
    source: Source,
    recipe: Recipe,
    code_files: dict[str, SourceFile],
) -> list[Launch]:
    """Return the launches that led to the checkpoint, and this one unless it repeats the last."""
    step = recipe.progress.step
    stored = store.run_metadata(checkpoint).get("launches", []) if checkpoint else []
    earlier = before_step(stored, step)
    settings = {key: value for key, value in config.items() if key not in ("output_dir", "resume")}
    launch = Launch(
        step=step,
        script=None if source.script is None else str(source.script.absolute()),
        directory=str(Path.cwd()),
        processes=world_size(),
        threads=torch.get_num_threads(),
        environment={name: os.environ[name] for name in VARIABLES if name in os.environ},
        code=dict(recipe.code.digests),
        files={key: [file.name, _shortened(file.path)] for key, file in code_files.items()},
        folder=str(Path(config["output_dir"]).resolve()),
        device=device_name(recipe.accelerator.device),
        auto_precision=source.auto_precision,
        config=to_yaml(settings),
    )
    if earlier and {**earlier[-1], "step": step} == launch:
        return earlier
    return [*earlier, launch]


def device_name(device: torch.device) -> str:
    """Return a GPU's model, or the type of any other device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _shortened(path: Path) -> str:
    """Return the path from the working directory, if it lies below that, and else as it is."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def before_step(launches: list[Launch], step: float) -> list[Launch]:
    """Return the launches that had a part in the weights as they are after this step."""
    return [launch for launch in launches if launch["step"] < step]
