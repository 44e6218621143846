"""`trainlib compare`: the settings in which runs differ, their best results, and their curves."""

import warnings
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import writing
from trainlib.config.fields import show
from trainlib.errors import UserError
from trainlib.run.console import figure
from trainlib.run.history import read_history
from trainlib.run.summary import read_record


def compare(folders: list[Path], picture: Path) -> None:
    runs = {}
    for folder in folders:
        if summary := read_record(folder):
            runs[folder] = summary
        else:
            print(f"{folder} is not a run's folder: left out.")
    if not runs:
        raise UserError("There are no runs to compare.")
    settings = [summary["settings"] for summary in runs.values()]
    keys = dict.fromkeys(key for each in settings for key in each if key != "output_dir")
    differing = [key for key in keys if len({show(each.get(key)) for each in settings}) > 1]
    metrics = list(dict.fromkeys(map(_metric, runs.values())))

    rows = [["run", "status", *differing, *(f"best {name}" for name in metrics), "at step"]]
    for folder, summary in runs.items():
        best = summary["best"] or {"metrics": {}, "step": "-"}
        cells = [show(summary["settings"].get(key, "-"))[:40] for key in differing]
        cells += [figure(best["metrics"][m]) if m in best["metrics"] else "-" for m in metrics]
        rows.append([str(folder), summary["status"], *cells, str(best["step"])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    _draw(list(runs), ["train/loss", *metrics], picture)
    print(f"The curves are in {picture}.")


def _metric(summary: dict[str, Any]) -> str:
    return "val/" + str(summary["settings"]["eval.metric"]).removeprefix("val/")


def _draw(folders: list[Path], names: list[str], picture: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"font.size": 8, "text.parse_math": False}):  # A "$" in a name is text.
        plot = Figure(figsize=(3.6 * len(names), 3 + 0.08 * len(folders)), layout="constrained")
        panels, histories = plot.subplots(1, len(names)), list(map(read_history, folders))
        for axes, name in zip(panels, names, strict=True):
            for number, history in enumerate(histories):
                rows = [row for row in history if row.get(name) is not None]
                style = ("-", "--", ":")[number // 10 % 3] + "." * (len(rows) < 30)
                axes.plot([r["step"] for r in rows], [r[name] for r in rows], style)
            axes.set(xlabel="step", ylabel=name)
        labels = list(map(str, folders))
        plot.legend(panels[0].lines, labels, loc="outside lower center", ncols=2, frameon=False)
        if picture.suffix[1:].lower() not in plot.canvas.get_supported_filetypes():
            raise UserError(f"--plot must name a picture, such as curves.png, not {picture}.")
        with writing(picture), warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "Glyph .* missing from")  # It comes for each letter.
            picture.parent.mkdir(parents=True, exist_ok=True)
            plot.savefig(picture, dpi=150)
    of_font = ("Glyph ", "Matplotlib currently does not support")
    others = [each.message for each in caught if not str(each.message).startswith(of_font)]
    for message in others:
        warnings.warn(message, stacklevel=2)
    if len(others) < len(caught):
        print(
            "The plot's font lacks letters of these names, and shows boxes for them. Name a font "
            "that has them in a file called matplotlibrc, in the current folder: for Chinese, "
            "'font.family: DejaVu Sans, Noto Sans CJK SC'."
        )
