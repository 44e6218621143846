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

_ALWAYS_THERE = {"status", "step", "metrics", "best", "settings"}
# A launcher's variables that change how a step is computed, and that no setting stands for.
VARIABLES = (
    "ACCELERATE_USE_CPU",
    "ACCELERATE_USE_FSDP",
    "FSDP_VERSION",
    "FSDP_TRANSFORMER_CLS_TO_WRAP",
)


def read_summary(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or if it is damaged or someone else's."""
    try:
        summary = dict(json.loads((folder / "summary.json").read_bytes()))
        store.check_version(summary.get("format_version", 0), folder)
    except (OSError, ValueError, TypeError):
        return {}
    return summary if summary.keys() >= _ALWAYS_THERE else {}


def read_record(folder: Path) -> dict[str, Any]:
    """The summary, or else as much of it as the newest readable checkpoint has."""
    if summary := read_summary(folder):
        return summary
    for step, checkpoint in reversed(store.by_step(folder / "checkpoints").items()):
        with suppress(OSError, ValueError, KeyError, SafetensorError):
            if facts := store.run_facts(checkpoint):
                return facts | {"status": "last saved", "step": step, "metrics": {}}
    return {}


def weight_faults(folder: Path, summary: dict[str, Any], only: str = "") -> dict[str, str]:
    """How each weights file of a finished run differs from what was written."""
    expected = summary.get("files", {}) if summary.get("status") == "finished" else {}
    names = [name for name in expected if only in ("", name)]
    faults = {name: store.mismatch(store.inside(folder, name), expected[name]) for name in names}
    return {name: fault for name, fault in faults.items() if fault}


def current_job() -> str | None:
    """What stays the same when Slurm or torchrun starts this command again by itself."""
    names = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")
    return next((os.environ[name] for name in names if name in os.environ), None)


def is_restart_of(record: dict[str, Any]) -> bool:
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
    return any(count != "0" for count in counts) and record.get("job", "") == current_job()


def provenance(source: Source) -> dict[str, Any]:
    """What a summary says of the software and the command."""
    versions = {"python": sys.version.split()[0]}
    for package in ("trainlib", "torch", "accelerate", "datasets", "safetensors", "numpy"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit, home = None, source.script.parent if source.script else Path()
    with suppress(OSError, subprocess.SubprocessError):
        git = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(
            git, cwd=home, capture_output=True, text=True, timeout=10
        ).stdout.strip()
    command = shlex.join([source.script.name if source.script else "train.py", *source.arguments])
    facts = {"name": source.name, "versions": versions}
    return facts | {"commit": commit or None, "command": command}


class Launch(TypedDict):
    step: int  # It made the steps after this one, until the next launch began.
    script: str | None
    directory: str | None  # The working directory.
    processes: int
    threads: int | None
    environment: dict[str, str]
    code: dict[str, str]  # The digests of `Code`.
    files: NotRequired[dict[str, list[str]]]  # For each stored one, its module and its path.
    folder: NotRequired[str]  # Where the run was then.
    device: NotRequired[str]
    config: str  # As YAML, which unlike JSON can hold an infinity.


def note_launch(
    checkpoint: Path | None,
    step: int,
    config: dict[str, Any],
    script: Path | None,
    digests: dict[str, str],
    files: dict[str, SourceFile],
    device: torch.device,
) -> list[Launch]:
    """The launches that led to the checkpoint, and then this one, unless it is just as the last."""
    stored = store.run_facts(checkpoint).get("launches", []) if checkpoint else []
    earlier = before_step(stored, step)
    settings = {key: value for key, value in config.items() if key not in ("output_dir", "resume")}
    launch = Launch(
        step=step,
        script=None if script is None else str(script.absolute()),
        directory=str(Path.cwd()),
        processes=world_size(),
        threads=torch.get_num_threads(),
        environment={name: os.environ[name] for name in VARIABLES if name in os.environ},
        code=dict(digests),
        files={key: [file.name, _from_here(file.path)] for key, file in files.items()},
        folder=str(Path(config["output_dir"]).resolve()),
        device=device_name(device),
        config=to_yaml(settings),
    )
    is_repeat = bool(earlier) and {**earlier[-1], "step": step} == launch
    return earlier if is_repeat else [*earlier, launch]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def before_step(launches: list[Launch], step: int) -> list[Launch]:
    """Those that had a part in the weights as they are after that step."""
    return [launch for launch in launches if launch["step"] < step]
