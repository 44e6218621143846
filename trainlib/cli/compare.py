"""`trainlib compare`: the settings in which runs differ, their best results, and their curves."""

import math
import shutil
import statistics
import textwrap
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trainlib.cli.compare_plot import draw_curves
from trainlib.cli.seed_groups import ComparedRun, Group, group_by_seed
from trainlib.errors import UserError
from trainlib.report.console import figure
from trainlib.run.summary import read_record

_MOST_COLUMNS = 4  # Of settings. More are listed below the table.
_LONGEST_VALUE = 40


def compare(folders: list[Path], picture: Path, *, each: bool = False) -> None:
    """With `each`, every run has a row and a curve of its own."""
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
        raise UserError("There are no runs to compare.")
    groups = [Group([run]) for run in runs] if each else group_by_seed(runs)
    chosen = (run.settings["eval.metric"].removeprefix("val/") for run in runs)
    metrics = [f"val/{name}" for name in dict.fromkeys(chosen)]
    keys = _differing(groups)

    columns = keys if len(keys) <= _MOST_COLUMNS else []
    _show_table(groups, columns, metrics)
    if keys and not columns:
        _list_settings(groups, keys)
    if len(groups) < len(runs):
        print("Mean ± standard deviation (count), over the finished seeds if there are any.")
    labels = [group.name for group in groups]
    if len(shown := [key for key in keys if key != "seed"]) == 1:
        labels = [f"{g.name}: {shown[0]} {_short(g.value(shown[0]))}" for g in groups]
    draw_curves(groups, labels, ["train/loss", *metrics], picture)
    print(f"The curves are in {picture}.")


def _differing(groups: list[Group]) -> list[str]:
    """Facts about the data and the code follow from the settings, so they are shown only where
    those do not tell the groups apart.
    """

    def varying(keys: Iterable[str]) -> list[str]:
        return [key for key in dict.fromkeys(keys) if len({g.value(key) for g in groups}) > 1]

    runs = [run for group in groups for run in group.runs]
    keys = varying(key for run in runs for key in run.settings)
    looks = [tuple(group.value(key) for key in keys if key != "seed") for group in groups]
    for look in dict.fromkeys(looks):
        alike = [group for group, own in zip(groups, looks, strict=True) if own == look]
        for key in dict.fromkeys(key for group in alike for key in group.runs[0].facts):
            if key not in keys and len({group.value(key) for group in alike} - {"-"}) > 1:
                keys.append(key)
    return keys


def _short(value: str) -> str:
    """Without its middle, since paths tend to differ at their end."""
    half = _LONGEST_VALUE // 2
    return value if len(value) <= _LONGEST_VALUE else f"{value[: half - 3]}...{value[-half:]}"


def _show_table(groups: list[Group], keys: list[str], metrics: list[str]) -> None:
    rows = [["run", "status", *keys, *(f"best {name}" for name in metrics), "at step"]]
    for group in groups:
        bests = [run.record["best"] for run in group.counted if run.record["best"]]
        results = [
            _result([best["metrics"][name] for best in bests if name in best["metrics"]], group)
            for name in metrics
        ]
        steps = sorted({best["step"] for best in bests}) or ["-"]
        at_step = f"{steps[0]} to {steps[-1]}" if len(steps) > 1 else str(steps[0])
        values = [_short(group.value(key)) for key in keys]
        rows.append([group.name, group.status, *values, *results, at_step])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _result(values: list[float | None], group: Group) -> str:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if not finite:
        return figure(values[0]) if values else "-"
    text = figure(statistics.fmean(finite))
    if len(finite) > 1:
        text += f" ± {figure(statistics.stdev(finite))}"
    return f"{text} ({len(finite)})" if len(group.runs) > 1 else text


def _list_settings(groups: list[Group], keys: list[str]) -> None:
    """Each setting's most common value once, and then how each group departs from those."""
    usual = {key: Counter(g.value(key) for g in groups).most_common(1)[0][0] for key in keys}
    lines = {"most runs": usual}
    for group in groups:
        lines[group.name] = {k: group.value(k) for k in keys if group.value(k) != usual[k]}
    indent = max(map(len, lines)) + 2
    width = max(shutil.get_terminal_size((100, 24)).columns, indent + 60)
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )
    print()
    for name, settings in lines.items():
        text = "  ".join(f"{key}={_short(value)}" for key, value in settings.items())
        wrapper.initial_indent = name.ljust(indent)
        print(wrapper.fill(text or "as most runs"))
    print()
