"""What makes a run this run: its settings, its data and its code."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from trainlib.config.environment import digest_of, flat_settings, is_secret
from trainlib.config.fields import flatten, show, to_plain, walk
from trainlib.config.schema import Config
from trainlib.errors import name_some
from trainlib.recipe.code import Code
from trainlib.recipe.importing import RECIPE, SCRIPT
from trainlib.run.fingerprint import Fingerprint
from trainlib.run.folder import as_list, is_a_path
from trainlib.run.summary import Record

# For each thing that has changed, a line for the user. The keys are those of the settings, of
# `describe_splits` and of `Fingerprint.differences`, and "code".
Differences = dict[str, str]
Settings = Mapping[str, Any]  # By their dotted keys.

_SPLITS = "splits"
_SIZE = "samples in "
_CONTENT = "content of "
_UNSET = "not set"
_NAMED_LIKE_A_PATH = re.compile(r"data\.(.*[._])?(path|dir|folder|file|root|list)s?")


def describe_splits(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the names of the splits, and the size and the `content_hash` of each that has them."""
    splits = dict(data)
    if "validation" in splits and splits["validation"] is splits.get("val"):
        del splits["validation"]
    description: dict[str, Any] = {_SPLITS: sorted(splits)}
    for name, dataset in splits.items():
        with suppress(TypeError, NotImplementedError):  # A stream may have no length.
            description[_SIZE + name] = len(dataset)
        content_hash = getattr(dataset, "content_hash", None)
        if isinstance(content_hash, str):
            description[_CONTENT + name] = content_hash
    return description


def is_of_the_data(key: str) -> bool:
    """Return whether a key is one of those of `describe_splits`."""
    return key == _SPLITS or key.startswith((_SIZE, _CONTENT))


def eval_split(cfg: Config) -> str:
    """Return `eval.split` under the name that a run records for it."""
    return "val" if cfg.eval.split == "validation" else cfg.eval.split


def changes_the_validation(cfg: Config, differences: Differences) -> bool:
    """Return whether the metrics of earlier validations no longer compare with later ones."""
    split = eval_split(cfg)
    keys = {"eval.metric", "eval.goal", "eval.split", "eval.max_samples"}
    keys |= {_SIZE + split, _CONTENT + split, f"samples of {split}"}
    if cfg.eval.metric.removeprefix("val/") != "loss":
        keys |= {key for key in differences if key.startswith("predict.")}
    return not keys.isdisjoint(differences)


@dataclass
class Identity:
    """The settings, code and data of this launch, to compare with the `Record` of a stored run."""

    settings: dict[str, Any]  # By dotted keys, with `describe_splits` and `info` among them.
    defaults: dict[str, Any]  # They stand in for settings that are newer than a stored run.
    free: set[str]  # The settings that do not affect the result.
    code: Code | None  # With None, the code is not compared.
    fingerprint: Fingerprint
    auto_precision: bool  # If that is still to be chosen, it fits any run that has asked for it.

    @classmethod
    def of(
        cls,
        cfg: Config,
        known: Settings,
        code: Code | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> Self:
        """Return the identity of a config. `known` adds to its settings, or overrides them."""
        settings = flat_settings(cfg) | {"recipe": os.path.normpath(cfg.recipe)}
        for key in ("optimizer.type", "scheduler.type"):
            settings[key] = str(settings.get(key)).lower()
        settings.update(known)
        defaults = flatten(to_plain(type(cfg)()))
        free = {key for key, _, rules in walk(cfg) if rules.get("free")}
        if cfg.steered_by_validation:
            free -= {"eval.every", "eval.at_start"}
        fingerprint = fingerprint or Fingerprint()
        is_auto = code is None and cfg.train.precision == "auto"
        return cls(_as_stored(settings), _as_stored(defaults), free, code, fingerprint, is_auto)

    def differences(self, stored: Record) -> Differences:
        """Return "key: old -> new" for each changed entry of `settings` that affects the result."""
        before = self.defaults | stored.get("settings", {})
        now = self.settings
        if stored.get("format_version", 1) < 3:  # Those formats stored an infinity as null.
            now = json.loads(re.sub(r'"(-?Infinity|NaN)"', "null", json.dumps(now)))
        if self._has_same_recipe(stored):  # Then its path does not matter.
            before["recipe"] = now["recipe"]
        if self.auto_precision and stored.get("launches", [{}])[-1].get("auto_precision"):
            before["train.precision"] = now["train.precision"]
        has_same_data = self._has_same_content_hashes(before)

        differences = {}
        for key in before | now:
            old = before.get(key, _UNSET)
            new = now.get(key, _UNSET)
            if key in self.free or key.rpartition(".")[0] in self.free or _is_same(old, new):
                continue
            # Format 1 has only the size of train, and a recipe can gain hashes later.
            if is_of_the_data(key) and (key not in before or key not in now):
                continue
            if has_same_data and _is_a_data_path(key, new):  # The data have only moved.
                continue
            if is_secret(new) and not is_secret(old):  # It may be the same secret's earlier value.
                old = "another value"
            differences[key] = f"{key}: {show(old)[:80]} -> {show(new)[:80]}"
        return differences

    def changed_settings(self, stored: Record) -> Differences:
        """Return those of the `differences` that come from the command, and not from the data."""
        return {
            key: line
            for key, line in self.differences(stored).items()
            if not is_of_the_data(key) and not key.startswith("info.")
        }

    def changed_code(self, stored: Record) -> Differences:
        """Return one difference that names the edited source files, if there are any."""
        edited = self.code and self.code.changed_since(stored.get("code", {}))
        return {"code": f"the code of {name_some(edited, 20)}"} if edited else {}

    def changed_data(self, stored: Record) -> Differences:
        """Return the samples and the files that differ, going by the fingerprints."""
        return self.fingerprint.differences(stored.get("fingerprint"))

    def is_same_command(self, stored: Record) -> bool:
        """Return whether a stored run has these settings and this code, whatever its data."""
        return not self.changed_settings(stored) and not self.changed_code(stored)

    def _has_same_recipe(self, stored: Record) -> bool:
        """Return whether the recipe and its modules have the stored run's digests."""
        digests = stored.get("code", {})
        if self.code is None or RECIPE not in digests:
            return False
        self.code.add(digests)  # The run may have imported modules that this launch has not yet.
        return all(self.code.digests.get(key) == digests[key] for key in digests if key != SCRIPT)

    def _has_same_content_hashes(self, before: Settings) -> bool:
        """Return whether every split has a `content_hash`, and the same one as before."""
        keys = [_CONTENT + split for split in self.settings.get(_SPLITS, ["train"])]
        return all(key in before and before[key] == self.settings.get(key) for key in keys)


def _as_stored(settings: Settings) -> dict[str, Any]:
    """Return the settings as they come back from JSON, where infinity is the text "Infinity"."""
    return dict(json.loads(json.dumps(settings, default=str), parse_constant=str))


def _is_same(old: object, new: object) -> bool:
    """Return whether two values of a setting are equal. Of a secret, only a digest is stored."""
    return digest_of(old) == digest_of(new) if is_secret(old) or is_secret(new) else old == new


def _is_a_data_path(key: str, value: object) -> bool:
    """Return whether a `data` setting is named like a path, and holds one."""
    if not _NAMED_LIKE_A_PATH.fullmatch(key):
        return False
    return is_secret(value) or all(map(is_a_path, as_list(value or None)))
