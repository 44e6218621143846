"""Decide, from `resume` and what is on the disk, where a run writes and where it starts."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import to_json
from trainlib.checkpoint.state import EXTRA
from trainlib.checkpoint.store import find_checkpoint, read_state
from trainlib.config.fields import flatten, show, to_plain, walk
from trainlib.config.schema import Config
from trainlib.errors import UserError, did_you_mean
from trainlib.run.folder import (
    OWN_ENTRIES,
    Busy,
    Claim,
    is_used,
    numbered,
    read_summary,
    runs_named,
)

_MODES = ("auto", "latest", "never")


@dataclass
class Identity:
    """What makes a run this run. It is stored in the summary and in every checkpoint."""

    settings: dict[str, Any]  # Flat, with facts about the data among them.
    code: dict[str, str]
    defaults: dict[str, Any]  # For settings that are newer than a stored run.
    free: set[str]

    @classmethod
    def of(cls, cfg: Config, facts: Mapping[str, Any], code: dict[str, str]) -> "Identity":
        settings = flatten(to_plain(cfg)) | {"recipe": os.path.normpath(cfg.recipe)}
        for key in ("optimizer.type", "scheduler.type"):
            settings[key] = str(settings.get(key)).lower()
        free = {key for key, _, rules in walk(cfg) if rules.get("free")}
        if cfg.steered_by_validation:
            free -= {"eval.every", "eval.at_start"}
        defaults = flatten(to_plain(type(cfg)()))
        return cls(json.loads(to_json(settings | dict(facts))), code, defaults, free)

    def differences(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """For each setting that affects the result and differs, "key: old -> new"."""
        before = self.defaults | stored.get("settings", {})
        if stored.get("code", {}).get("the recipe") == self.code["the recipe"]:
            before["recipe"] = self.settings["recipe"]  # The same code, under whatever path.
        return {
            key: f"{key}: {show(before.get(key))[:80]} -> {show(self.settings.get(key))[:80]}"
            for key in {**before, **self.settings}
            if not self._is_free(key) and before.get(key) != self.settings.get(key)
        }

    def _is_free(self, key: str) -> bool:
        return key in self.free or key.rpartition(".")[0] in self.free

    def changed_code(self, stored: Mapping[str, Any]) -> list[str]:
        return [
            name for name, sha in self.code.items() if stored.get("code", {}).get(name, sha) != sha
        ]


@dataclass
class Start:
    """Where a run starts. Nothing has been written yet."""

    folder: Path
    checkpoint: Path | None = None
    origin: str | None = None  # The folder that `resume` named, seen from `folder`.
    is_own: bool = True  # Whether the checkpoint lies in `folder`.
    finished: bool = False
    changes: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def stored_facts(checkpoint: Path) -> dict[str, Any]:
    extra = read_state(checkpoint, EXTRA)
    if not isinstance(extra, dict) or "trainlib" not in extra:
        raise UserError(
            f"{checkpoint} was not saved by train.py. For its weights, use --init_from."
        )
    return dict(extra["trainlib"])


def claim_folder(cfg: Config, identity: Identity) -> tuple[Path, Claim]:
    """`output_dir`, or else the one of runs/<name>, runs/<name>-2, ... that is meant."""
    if cfg.output_dir is not None:
        folder = Path(cfg.output_dir).expanduser()
        return folder, Claim(folder, wait=3)  # Time enough for a killed run's processes to go.
    existing = runs_named(cfg.source.name)
    for folder in existing.values():
        if _is_meant(folder, cfg, identity):
            return folder, Claim(folder, wait=3)
    for number in count(max(existing, default=0) + 1):
        if not is_used(folder := numbered(cfg.source.name, number)):
            try:
                claim = Claim(folder, wait=0)
            except Busy:
                continue
            return folder, claim
    raise AssertionError


def _is_meant(folder: Path, cfg: Config, identity: Identity) -> bool:
    if cfg.resume in ("latest", "never"):
        return cfg.resume == "latest"
    summary = read_summary(folder)
    if cfg.resume != "auto":
        if (origin := _origin(cfg, folder)) == ".":
            return True
        if summary.get("origin") != origin:
            return False
    is_outdated = summary.get("status") == "finished" and identity.changed_code(summary)
    return "settings" in summary and not identity.differences(summary) and not is_outdated


def _origin(cfg: Config, folder: Path) -> str:
    return os.path.relpath(Path(cfg.resume).expanduser().resolve(), folder.resolve())


def decide(cfg: Config, identity: Identity, folder: Path) -> Start:
    start = Start(folder)
    if cfg.resume == "never":
        source = Path(cfg.init_from or "").expanduser().resolve()
        inside = [folder.resolve() / name for name in OWN_ENTRIES]
        if cfg.init_from and (
            source == folder.resolve() or any(map(source.is_relative_to, inside))
        ):
            raise UserError(
                "--resume never would move init_from aside. Choose another --output_dir."
            )
        return start
    summary = read_summary(folder)
    origin = None if cfg.resume in _MODES else _origin(cfg, folder)
    is_same_command = summary.get("origin") == origin and not identity.differences(summary)
    if origin in (None, ".", "checkpoints") or is_same_command:
        start.origin, start.checkpoint = summary.get("origin"), find_checkpoint(folder)
        start.finished = summary.get("status") == "finished"
    if start.checkpoint is None and origin is not None and not start.finished:
        start.origin, start.checkpoint = origin, _named_checkpoint(cfg.resume)
        start.is_own = start.checkpoint.resolve().parent == (folder / "checkpoints").resolve()
    if start.checkpoint is None and not start.finished:
        if cfg.resume == "latest":
            start.notices.append(
                f"There is no checkpoint in {folder}: starting from the beginning."
            )
        return start

    stored = stored_facts(start.checkpoint) if start.checkpoint else summary
    start.changes = identity.differences(stored)
    if start.finished:  # It may have been cut short, under settings that no checkpoint has seen.
        since_the_end = identity.differences(summary)
        start.changes = start.changes | since_the_end if since_the_end else {}
    if start.changes and (start.checkpoint is None or (cfg.resume == "auto" and cfg.output_dir)):
        raise UserError(
            f"{folder} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in start.changes.values())
            + ("Continue it with the new ones: --resume latest\n" if start.checkpoint else "")
            + "Start anew, moving it aside:    --resume never\n"
            + "Leave it as it is:              --output_dir ANOTHER_FOLDER"
        )
    start.notices += [f"Changed {change}" for change in start.changes.values()]
    for name in identity.changed_code(stored):
        start.notices.append(f"Note that {name} has changed since this run was saved.")
    key = "train.micro_batch_size"
    if stored.get("settings", {}).get(key) != identity.settings[key] and not start.finished:
        start.notices.append(f"{key} has changed: random draws and batch statistics will too.")
    return start


def _named_checkpoint(resume: str) -> Path:
    path = Path(resume).expanduser()
    if path.is_file():
        raise UserError(
            f"resume takes a folder. To start from the weights in {path}, use --init_from."
        )
    if not path.exists():
        hint = did_you_mean(resume, _MODES)
        raise UserError(f"resume: there is no folder {path}. {hint}")
    if (checkpoint := find_checkpoint(path)) is None:
        raise UserError(f"resume: there is no checkpoint in {path}.")
    return checkpoint
