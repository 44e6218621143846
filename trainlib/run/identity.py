"""What makes a run this run: its settings, its data and its code."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainlib.config.environment import digest_of, flat_settings, is_secret
from trainlib.config.fields import flatten, show, to_plain, walk
from trainlib.config.schema import Config
from trainlib.errors import name_some
from trainlib.recipe.importing import RECIPE, SCRIPT
from trainlib.recipe.recipe import Recipe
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
    recipe: Recipe
    fingerprint: Fingerprint

    @classmethod
    def of(
        cls, cfg: Config, facts: Mapping[str, Any], recipe: Recipe, fingerprint: Fingerprint
    ) -> "Identity":
        settings = flat_settings(cfg) | {"recipe": os.path.normpath(cfg.recipe)}
        for key in ("optimizer.type", "scheduler.type"):
            settings[key] = str(settings.get(key)).lower()
        free = {key for key, _, rules in walk(cfg) if rules.get("free")}
        if cfg.steered_by_validation:
            free -= {"eval.every", "eval.at_start"}
        defaults = flatten(to_plain(type(cfg)()))
        return cls(
            _storable(settings | dict(facts)), _storable(defaults), free, recipe, fingerprint
        )

    def differences(self, stored: Mapping[str, Any]) -> dict[str, str]:
        """For each setting that affects the result and differs, "key: old -> new"."""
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

    def _has_the_recipe_of(self, stored: Mapping[str, Any]) -> bool:
        then, code = stored.get("code", {}), self.recipe.code
        if "the recipe" in then:  # Runs that have no code/ have this checksum.
            return bool(then["the recipe"] == self.recipe.code_hashes()["the recipe"])
        code.add(then)
        return RECIPE in then and all(code.digests.get(k) == then[k] for k in then if k != SCRIPT)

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
        """After a launch that has failed, an edit is the cure, and does not count."""
        edited = self.edited_files(stored) if stored.get("status") != "failed" else []
        return {"code": f"the code of {name_some(edited, 20)}"} if edited else {}

    def edited_files(self, stored: Mapping[str, Any]) -> list[str]:
        return self.recipe.code.changed_since(stored.get("code", {}))

    def changed_data(self, stored: Mapping[str, Any]) -> dict[str, str]:
        return self.fingerprint.differences(stored.get("fingerprint"))


def explains_other_samples(changes: Iterable[str]) -> bool:
    """Whether one of these changed keys is reason enough for other samples."""
    reasons = ("seed", "data_seed", "data.", "recipe", "code", "file ")
    return any(key.startswith(reasons) or is_of_the_data(key) for key in changes)
