"""Sort runs into groups that differ only in their seed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainlib.config.fields import show, walk
from trainlib.config.schema import Config

_DEFAULTS = {key: show(value) for key, value, _ in walk(Config()) if not isinstance(value, dict)}
_FREE = {key for key, _, rules in walk(Config()) if rules.get("free")}
_FACTS = ("info.", "samples in ", "content of ", "splits")
CODE = "the recipe's code"


@dataclass
class ComparedRun:
    folder: Path
    record: dict[str, Any]

    def __post_init__(self) -> None:
        """A run that is older than a setting had its default."""
        stored = {key: show(value) for key, value in self.record["settings"].items()}
        stored |= {key: value for key, value in _DEFAULTS.items() if key not in stored}
        del stored["output_dir"]
        self.settings = {key: value for key, value in stored.items() if not key.startswith(_FACTS)}
        self.facts = {key: value for key, value in stored.items() if key.startswith(_FACTS)}
        self.facts[CODE] = self.record.get("code", {}).get("the recipe", "-")[:8]


@dataclass
class Group:
    runs: list[ComparedRun]

    @property
    def name(self) -> str:
        more = len(self.runs) - 1
        return f"{self.runs[0].folder} +{more}" if more else str(self.runs[0].folder)

    @property
    def status(self) -> str:
        counts = Counter(run.record["status"] for run in self.runs)
        if len(self.runs) == 1:
            return str(*counts)
        return ", ".join(f"{count} {status}" for status, count in counts.most_common())

    @property
    def counted(self) -> list[ComparedRun]:
        """The finished runs, if there are any: one that was cut short would spoil their mean."""
        return [run for run in self.runs if run.record["status"] == "finished"] or self.runs

    def value(self, key: str) -> str:
        """A setting or a fact: each of its values among these runs."""
        values = {(run.settings | run.facts).get(key, "-") for run in self.runs}
        return ",".join(sorted(values, key=lambda value: (len(value), value)))


def group_by_seed(runs: list[ComparedRun]) -> list[Group]:
    """Free settings, such as `num_workers`, count only where a seed would otherwise come twice."""
    if all(run.settings["data_seed"] == run.settings["seed"] for run in runs):
        for run in runs:  # That is what the default means.
            run.settings["data_seed"] = _DEFAULTS["data_seed"]
    return _divide(runs, [_experiment, _all_but_the_seed, id])


def _all_but_the_seed(run: ComparedRun) -> frozenset[tuple[str, str]]:
    # Unless `data_seed` is set, another seed can give another split, with other facts.
    has_fixed_data = run.settings["data_seed"] != _DEFAULTS["data_seed"]
    facts = run.facts if has_fixed_data else {CODE: run.facts[CODE]}
    return frozenset(item for item in (run.settings | facts).items() if item[0] != "seed")


def _experiment(run: ComparedRun) -> frozenset[tuple[str, str]]:
    items = _all_but_the_seed(run)
    return frozenset((k, v) for k, v in items if not {k, k.rpartition(".")[0]} & _FREE)


def _divide(runs: list[ComparedRun], keys: list[Callable[[ComparedRun], Any]]) -> list[Group]:
    """By the first key, and a part that has some seed twice by the next."""
    parts: dict[Any, list[ComparedRun]] = {}
    for run in runs:
        parts.setdefault(keys[0](run), []).append(run)
    groups = []
    for part in parts.values():
        has_distinct_seeds = len({run.settings["seed"] for run in part}) == len(part)
        groups += [Group(part)] if has_distinct_seeds else _divide(part, keys[1:])
    return groups
