"""What a run says of itself: in summary.json, and without that, in its checkpoints."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trainlib.checkpoint import store
from trainlib.config.schema import Source

_ALWAYS_THERE = {"status", "step", "metrics", "best", "settings"}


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
    faults = {name: store.mismatch(folder / name, expected[name]) for name in names}
    return {name: fault for name, fault in faults.items() if fault}


def diverged_at(error: str) -> int | None:
    """The first step that was not finite, if that is what this message of the meters tells."""
    found = re.match(r"(?:Step|Giving up: all \d+ updates since step) (\d+)\b", error)
    return int(found[1]) if found else None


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
