"""What makes a run this run: its settings, its data and its code."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainlib.config.environment import digest_of, flat_settings, is_secret
from trainlib.config.fields import flatten, show, to_plain, walk
from trainlib.config.schema import Config
from trainlib.errors import name_some
from trainlib.recipe.code import Code
from trainlib.recipe.importing import RECIPE, SCRIPT
from trainlib.run.fingerprint import Fingerprint
from trainlib.run.folder import is_a_path

_SPLITS, _SIZE, _CONTENT = "splits", "samples in ", "content of "
_UNSET = "not set"
_NAMES_A_PLACE = re.compile(r"data\.(.*[._])?(path|dir|folder|file|root|list)s?")


def facts_of_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """The names of the splits, and the size and the `content_hash` of each that has them."""
    splits = dict(data)
    if "validation" in splits and splits["validation"] is splits.get("val"):
        del splits["validation"]
    facts: dict[str, Any] = {_SPLITS: sorted(splits)}
    for name, dataset in splits.items():
        with suppress(TypeError, NotImplementedError):  # A stream, or a chain of them.
            facts[_SIZE + name] = len(dataset)
        if isinstance(content := getattr(dataset, "content_hash", None), str):
            facts[_CONTENT + name] = content
    return facts


def is_of_the_data(key: str) -> bool:
    """Whether it is among the keys of `facts_of_data`."""
    return key == _SPLITS or key.startswith((_SIZE, _CONTENT))


def changes_the_validation(cfg: Config, changes: Mapping[str, str]) -> bool:
    """Whether the figures of earlier validations no longer compare with later ones."""
    split = "val" if cfg.eval.split == "validation" else cfg.eval.split
    keys = {"eval.metric", "eval.goal", "eval.split", "eval.max_samples"}
    keys |= {_SIZE + split, _CONTENT + split, f"samples of {split}"}
    return not keys.isdisjoint(changes)


def _storable(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so that becomes the text "Infinity"."""
    return dict(json.loads(json.dumps(settings, default=str), parse_constant=str))


def _describe(key: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    old, new = before.get(key, _UNSET), now.get(key, _UNSET)
    if is_secret(new) and not is_secret(old):  # It may be the same secret's earlier value.
        old = "another value"
    return f"{key}: {show(old)[:80]} -> {show(new)[:80]}"


def _is_same(old: Any, new: Any) -> bool:
    return digest_of(old) == digest_of(new) if is_secret(old) or is_secret(new) else old == new


def _different_keys(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Those whose value is another in the stored run's settings, or that only one side has."""
    before = stored.get("settings", {})
    if stored.get("format_version", 1) < 3:  # Those stored an infinity as null.
        now = json.loads(re.sub(r'"(-?Infinity|NaN)"', "null", json.dumps(now)))
    keys = {**before, **now}
    return [key for key in keys if not _is_same(before.get(key, _UNSET), now.get(key, _UNSET))]


@dataclass
class Identity:
    """It is stored in the summary and in every checkpoint."""

    settings: dict[str, Any]  # Flat, with facts about the data among them.
    defaults: dict[str, Any]  # For settings that are newer than a stored run.
    free: set[str]
    code: Code | None
    fingerprint: Fingerprint

    @classmethod
    def of(
        cls,
        cfg: Config,
        facts: Mapping[str, Any],
        code: Code | None = None,
        fingerprint: Fingerprint | None = None,
    ) -> "Identity":
        settings = flat_settings(cfg) | {"recipe": os.path.normpath(cfg.recipe)}
        for key in ("optimizer.type", "scheduler.type"):
            settings[key] = str(settings.get(key)).lower()
        free = {key for key, _, rules in walk(cfg) if rules.get("free")}
        if cfg.steered_by_validation:
            free -= {"eval.every", "eval.at_start"}
        defaults = flatten(to_plain(type(cfg)()))
        settings = _storable(settings | dict(facts))
        return cls(settings, _storable(defaults), free, code, fingerprint or Fingerprint())

    def differences(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """Return "key: old -> new" for each setting or fact about the data that has changed."""
        before = self.defaults | stored.get("settings", {})
        if self._has_the_recipe_of(stored):  # The same code, under whatever path.
            before["recipe"] = self.settings["recipe"]
        differing = [
            key
            for key in _different_keys({**stored, "settings": before}, self.settings)
            if not self._is_free(key) and self._can_compare(key, before)
        ]
        if self._has_the_content_of(before):  # The same data, under whatever path.
            differing = [key for key in differing if not self._names_a_place(key)]
        return {key: _describe(key, before, self.settings) for key in differing}

    def changed_settings(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """Return the `differences` that come from the command, and not from the data."""
        changes = self.differences(stored)
        return {k: v for k, v in changes.items() if not is_of_the_data(k) and k[:5] != "info."}

    def is_same_command(self, stored: Mapping[str, Any]) -> bool:
        """Return whether a stored run has these settings and this code, whatever its data."""
        return not self.changed_settings(stored) and not self.changed_code(stored)

    def _has_the_recipe_of(self, stored: Mapping[str, Any]) -> bool:
        then = stored.get("code", {})
        if self.code is None or RECIPE not in then:
            return False
        self.code.add(then)
        return all(self.code.digests.get(key) == then[key] for key in then if key != SCRIPT)

    def _is_free(self, key: str) -> bool:
        return key in self.free or key.rpartition(".")[0] in self.free

    def _names_a_place(self, key: str) -> bool:
        value = self.settings.get(key)
        values = value if isinstance(value, list) and value else [value]
        return bool(_NAMES_A_PLACE.fullmatch(key)) and (
            is_secret(value) or all(map(is_a_path, values))
        )

    def _can_compare(self, key: str, before: Mapping[str, Any]) -> bool:
        """The first release noted only the size of train, and a recipe can gain hashes later."""
        return not is_of_the_data(key) or (key in before and key in self.settings)

    def _has_the_content_of(self, before: Mapping[str, Any]) -> bool:
        keys = [_CONTENT + split for split in self.settings.get(_SPLITS, ["train"])]
        return all(key in before and before[key] == self.settings.get(key) for key in keys)

    def changed_code(self, stored: Mapping[str, Any]) -> dict[str, str]:
        edited = self.code and self.code.changed_since(stored.get("code", {}))
        return {"code": f"the code of {name_some(edited, 20)}"} if edited else {}

    def changed_data(self, stored: Mapping[str, Any]) -> dict[str, str]:
        return self.fingerprint.differences(stored.get("fingerprint"))
