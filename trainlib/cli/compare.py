"""`trainlib compare`: the settings in which runs differ, their best results, and their curves."""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from trainlib.cli.code_versions import StoredCode, print_differences
from trainlib.cli.output import drawing, format_table, use_log_scale
from trainlib.config.fields import show, walk
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.report.console import format_metric
from trainlib.report.history import read_history
from trainlib.run.identity import is_of_the_data
from trainlib.run.summary import read_record

_MAX_COLUMNS = 4  # Of settings. If more differ, they are listed below the table.
_DEFAULTS = {key: show(value) for key, value, _ in walk(Config()) if not isinstance(value, dict)}
_FREE = {key for key, _, rules in walk(Config()) if rules.get("free")}


def compare(folders: list[Path], plot: Path, *, each: bool = False, diff: bool = False) -> None:
    """Print a table of the runs, and draw their curves.

    With `each`, seeds are not grouped. With `diff`, the lines of code that differ are printed too.
    """
    names: dict[Path, Path] = {}  # A link such as runs/latest must not count as another seed.
    for folder in sorted(folders, key=Path.is_symlink):
        names.setdefault(folder.resolve(), folder)
    runs = []
    for folder in names.values():
        if record := read_record(folder):
            runs.append(ComparedRun(folder, record))
        else:
            print(f"{folder} is not a run's folder: left out.")
    if not runs:
        raise UserError("There are no runs to compare. Name their folders, as in runs/*.")
    versions: list[StoredCode] = []  # Each different one, in the order of the runs.
    for run in runs:
        if run.code.digests:  # The first release recorded none.
            if run.code not in versions:
                versions.append(run.code)
            run.settings["code"] = f"v{versions.index(run.code) + 1}"
    groups = [SeedGroup([run]) for run in runs] if each else _group_by_seed(runs)
    chosen = (run.settings["eval.metric"].removeprefix("val/") for run in runs)
    metrics = [f"val/{name}" for name in dict.fromkeys(chosen)]

    keys = _differing_keys(groups)
    _print_table(groups, keys if len(keys) <= _MAX_COLUMNS else [], metrics)
    if len(keys) > _MAX_COLUMNS:
        _print_settings(groups, keys)
    if len(groups) < len(runs):
        print("Mean ± standard deviation (count), over the finished seeds if there are any.")
    print_differences(versions, diff=diff)
    _draw_curves(groups, _legend(groups, keys), ["train/loss", *metrics], plot)
    print(f"The curves are in {plot}.")


class ComparedRun:
    """`settings` has what the user chose, the code too. `metadata` describes the data."""

    def __init__(self, folder: Path, record: dict[str, Any]) -> None:
        self.folder = folder
        self.record = record
        self.history = read_history(folder)
        self.settings: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        for key, value in record["settings"].items():
            if key.startswith("info.") or is_of_the_data(key):
                self.metadata[key] = show(value)
            else:
                self.settings[key] = show(value)
        for key, default in _DEFAULTS.items():  # A run that is older than a setting had that.
            self.settings.setdefault(key, default)
        del self.settings["output_dir"]
        self.code = StoredCode(folder, record)

    def curve(self, name: str) -> dict[int, float]:
        """Return a metric's value at each step. The log has null for what was not finite."""
        return {row["step"]: row[name] for row in self.history if row.get(name) is not None}


@dataclass
class SeedGroup:
    """Runs that differ only in their seed."""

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
        """The finished runs, if there are any: one that was cut short would bias their mean."""
        return [run for run in self.runs if run.record["status"] == "finished"] or self.runs

    def value(self, key: str) -> str:
        """Return the values that these runs have for a setting or for metadata, as one text."""
        values = {(run.settings | run.metadata).get(key, "-") for run in self.runs}
        return ",".join(sorted(values, key=lambda value: (len(value), value)))


def _group_by_seed(runs: list[ComparedRun]) -> list[SeedGroup]:
    """Group the runs that differ only in their seed.

    Free settings, such as `num_workers`, count only where a seed would otherwise come twice.
    """
    if all(run.settings["data_seed"] == run.settings["seed"] for run in runs):
        for run in runs:  # That is what the default means.
            run.settings["data_seed"] = _DEFAULTS["data_seed"]
    return _partition(runs, [_experiment, _all_but_the_seed, id])


def _all_but_the_seed(run: ComparedRun) -> frozenset[tuple[str, str]]:
    """Return the run's settings apart from its seed, and the metadata that no seed changes."""
    values = dict(run.settings)
    del values["seed"]
    # Unless `data_seed` is set, another seed can give another split, with other metadata.
    if values["data_seed"] != _DEFAULTS["data_seed"]:
        values |= run.metadata
    return frozenset(values.items())


def _experiment(run: ComparedRun) -> frozenset[tuple[str, str]]:
    """Return the same as `_all_but_the_seed`, without the free settings and their options."""
    return frozenset(
        (key, value)
        for key, value in _all_but_the_seed(run)
        if not {key, key.rpartition(".")[0]} & _FREE
    )


def _partition(runs: list[ComparedRun], keys: list[Callable[[Any], Any]]) -> list[SeedGroup]:
    """Group by the first key. A part that has some seed twice is divided by the next key."""
    parts: dict[Any, list[ComparedRun]] = {}
    for run in runs:
        parts.setdefault(keys[0](run), []).append(run)
    groups = []
    for part in parts.values():
        has_distinct_seeds = len({run.settings["seed"] for run in part}) == len(part)
        groups += [SeedGroup(part)] if has_distinct_seeds else _partition(part, keys[1:])
    return groups


def _differing_keys(groups: list[SeedGroup]) -> list[str]:
    """Return the keys whose values differ between the groups.

    Metadata follows from the settings, so it counts only between groups with equal settings.
    """
    settings = dict.fromkeys(key for group in groups for run in group.runs for key in run.settings)
    keys = [key for key in settings if len({group.value(key) for group in groups}) > 1]
    alike: dict[tuple[str, ...], list[SeedGroup]] = {}
    for group in groups:
        alike.setdefault(tuple(group.value(key) for key in keys if key != "seed"), []).append(group)
    for twins in alike.values():
        for twin in twins:
            for key in twin.runs[0].metadata:
                if len({group.value(key) for group in twins} - {"-"}) > 1:
                    keys.append(key)
    return list(dict.fromkeys(keys))


def _print_table(groups: list[SeedGroup], keys: list[str], metrics: list[str]) -> None:
    rows = [["run", "status", *keys, *(f"best {name}" for name in metrics), "at step"]]
    for group in groups:
        bests = [run.record["best"] for run in group.counted if run.record["best"]]
        results = [_mean([best["metrics"].get(name) for best in bests], group) for name in metrics]
        steps = sorted({best["step"] for best in bests}) or ["-"]
        at_step = f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0])
        rows.append([group.name, group.status, *map(group.value, keys), *results, at_step])
    print("\n".join(format_table(rows)))


def _mean(values: list[float | None], group: SeedGroup) -> str:
    """Return the finite values' mean as text, with their deviation and count for several seeds."""
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not finite:
        return "-"
    text = format_metric(statistics.fmean(finite))
    if len(finite) > 1:
        text += f" ± {format_metric(statistics.stdev(finite))}"
    return f"{text} ({len(finite)})" if len(group.runs) > 1 else text


def _print_settings(groups: list[SeedGroup], keys: list[str]) -> None:
    """Print each setting's most common value once, and then how each group departs from those."""
    usual = {key: statistics.mode(group.value(key) for group in groups) for key in keys}
    rows = [["most runs", key, value] for key, value in usual.items()]
    for group in groups:
        rows += [[group.name, k, group.value(k)] for k in keys if group.value(k) != usual[k]]
    print("", *format_table(rows), "", sep="\n")


def _legend(groups: list[SeedGroup], differing_keys: list[str]) -> list[str]:
    """Return each group's label. In a sweep over one setting, it has that setting's value."""
    match [key for key in differing_keys if key != "seed"]:
        case [key]:
            return [f"{group.name}: {key} {group.value(key)[-40:]}" for group in groups]
    return [group.name for group in groups]


def _draw_curves(groups: list[SeedGroup], labels: list[str], names: list[str], file: Path) -> None:
    with drawing(file, 3.6 * len(names), 3 + 0.08 * len(groups)) as canvas:
        for axes, name in zip(canvas.subplots(1, len(names)), names, strict=True):
            lines = [_draw_group(axes, group, name, place) for place, group in enumerate(groups)]
            values = [y for group in groups for run in group.runs for y in run.curve(name).values()]
            if values and 0 < 100 * min(values) < max(values):  # As when one run blew up.
                use_log_scale(axes.yaxis)
            axes.set(xlabel="step", ylabel=name)
        canvas.legend(lines, labels, loc="outside lower center", ncols=2, frameon=False)


def _draw_group(axes: Axes, group: SeedGroup, name: str, place: int) -> Line2D:
    """Draw the mean as far as all counted runs reach, and thin lines for all else.

    A mean over the runs that are left would jump wherever one ends. Returns the mean's line.
    """
    style: dict[str, Any] = {
        "color": f"C{place % 10}",
        "linestyle": ("-", "--", "-.")[place // 10 % 3],
    }
    curves = [curve for run in group.counted if (curve := run.curve(name))]
    first, last = max(map(min, curves), default=0), min(map(max, curves), default=0)
    steps = sorted({step for curve in curves for step in curve if first <= step <= last})
    values = np.array([np.interp(steps, list(curve), list(curve.values())) for curve in curves])
    mean = values.mean(0) if curves else []  # `values` is (runs, steps).
    (line,) = axes.plot(steps, mean, marker="." if len(steps) < 30 else "", **style)
    if len(curves) > 1:
        spread = values.std(0, ddof=1)
        axes.fill_between(
            steps, mean - spread, mean + spread, color=style["color"], alpha=0.2, lw=0
        )
    for run in group.runs:
        curve = run.curve(name)
        start = last if run in group.counted else 0
        if max(curve, default=0) > start:
            rest = [step for step in curve if step >= start]
            axes.plot(rest, [curve[step] for step in rest], lw=0.6, marker=".", ms=2, **style)
    return line
