"""Join the processes' findings into a report, and show it."""

import math
from pathlib import Path
from typing import Any

from trainlib.cli.replay.samples import worst_first
from trainlib.cli.trial import Findings
from trainlib.errors import name_some
from trainlib.loop.outputs import join
from trainlib.report.console import figure

_SAMPLES_SHOWN, _LAYERS_SHOWN = 8, 12


def micro_batches(findings: list[Findings]) -> list[dict[str, Any]]:
    """Those of all processes, in the order of their samples."""
    parts = [part for each in findings for part in each["micro_batches"]]
    return sorted(parts, key=lambda part: part["number"])


def whole_batch(findings: list[Findings]) -> dict[str, Any]:
    """What has a row for each sample is joined. All else is named after its micro-batch."""
    parts = micro_batches(findings)
    batch = join([part["columns"] for part in parts])
    for number, part in enumerate(parts):
        for name, value in (part["columns"] | part["rest"]).items():
            if name not in batch:
                batch[f"micro-batch-{number}.{name}" if len(parts) > 1 else name] = value
    return batch


def mean_loss(figures: list[dict[str, float]]) -> float:
    """A step's loss, from what it has returned on each process."""
    items = sum(each["items"] for each in figures)
    return sum(each["loss"] * each["items"] for each in figures) / items


def describe_step(findings: list[Findings]) -> dict[str, Any]:
    parts = micro_batches(findings)
    samples = [sample for part in parts for sample in part["samples"]]
    samples = [sample | {"row": row} for row, sample in enumerate(samples)]
    notes = [part["note"] for part in parts if part["note"]][:1]
    if samples and samples[0]["index"] is None:
        notes.append(
            "Streamed and generated samples have no indices, so they go by their row in the batch."
        )
    figures = [each["figures"] for each in findings if each["figures"]]
    return {
        "loss": mean_loss(figures) if figures else None,
        "grad_norm": figures[0]["grad_norm"] if figures else None,
        "first_nonfinite": _first_nonfinite(findings, samples),
        "samples": sorted(samples, key=worst_first),
        "layers": findings[0]["layers"],
        "notes": notes,
    }


def _first_nonfinite(
    findings: list[Findings], samples: list[dict[str, Any]]
) -> dict[str, Any] | None:
    """Only for a step that is not finite, since a sound one may have infinite masks."""
    if all(each["is_finite"] for each in findings):
        return None
    faults: list[dict[str, Any]] = [
        each["faults"][phase]
        for phase in ("forward", "loss", "backward")
        for each in findings
        if phase in each["faults"]
    ]
    parts = [name for part in micro_batches(findings) for name in part["nonfinite_parts"]]
    is_a_modules_own = bool(faults) and faults[0]["what"] == "output"
    # With BatchNorm or a NaN in a second input, a module's own fault can follow from a sample's.
    spoilt = [sample.get("fault", "").startswith("its input") for sample in samples]
    if parts and (not is_a_modules_own or (any(spoilt) and not all(spoilt))):
        text = f"The input already is not finite: the batch's {name_some(dict.fromkeys(parts))}."
        return {"what": "input", "module": None, "text": text}
    if faults:
        return faults[0]
    layers = findings[0]["layers"]
    if not all(math.isfinite(each["figures"].get("loss", 0)) for each in findings):
        text = "The loss is not finite, though the model's output is."
        return {"what": "loss", "module": None, "text": text}
    if not all(math.isfinite(each["figures"].get("grad_norm", 0)) for each in findings) and layers:
        name = max(layers, key=lambda layer: _size(layer["grad_norm"]))["name"]
        text = f"The gradient's norm is not finite. Its largest part is that of module {name}."
        return {"what": "gradient", "module": name, "text": text}
    names = list(dict.fromkeys(name for each in findings for name in each["overflowed"]))
    text = f"After the step, these are not finite: {name_some(names)}."
    return {
        "what": "update",
        "module": names[0].rpartition(".")[0] if names else None,
        "text": text,
    }


def _size(value: float | None) -> float:
    return math.inf if value is not None and math.isnan(value) else value or 0.0


def show_report(report: dict[str, Any], folder: Path) -> None:
    lines = [report["logged_figures"]["text"], "", f"Step {report['step']}:"]
    if report["loss"] is not None:
        lines[-1] += f" loss {figure(report['loss'])}, gradient norm {figure(report['grad_norm'])}."
    if report["first_nonfinite"]:
        lines.append(report["first_nonfinite"]["text"])
    elif report["loss"] is not None:
        lines[-1] += " All is finite."
    if report["error"]:
        lines.append(f"The replay ends with {report['error']}")
    lines += report["notes"]

    samples, layers = report["samples"], report["layers"]
    shown = samples[:_SAMPLES_SHOWN]
    has_order = any(sample["loss"] is not None or "fault" in sample for sample in samples)
    lines += [
        "",
        f"The {'worst' if has_order else 'first'} {len(shown)} of {len(samples)} samples:",
    ]
    lines += _table(shown, ["index", "row", "loss", "items", "file", "name", "fault"])
    if len(layers) > _LAYERS_SHOWN:
        lines += ["", f"The {_LAYERS_SHOWN} of {len(layers)} layers with the largest gradients:"]
        layers = sorted(layers, key=lambda layer: -_size(layer["grad_norm"]))[:_LAYERS_SHOWN]
    elif layers:
        lines += ["", "The layers:"]
    lines += _table(layers, ["name", "grad_norm", "weight_norm", "update_ratio"])
    lines += ["", f"In {folder}: {', '.join(report['files'])}."]
    if report["command"]:
        lines += ["To go on from before this step, and leave it out:", f"  {report['command']}"]
    print("\n".join(lines).encode(errors="backslashreplace").decode())


def _table(rows: list[dict[str, Any]], keys: list[str]) -> list[str]:
    """Columns that are empty are left out."""
    keys = [key for key in keys if any(row.get(key) is not None for row in rows)]
    cells = [keys, *([_cell(key, row.get(key)) for key in keys] for row in rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _cell(key: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:g}" if key == "items" else figure(value)
    text = "" if value is None else " ".join(str(value).split())
    return text if len(text) <= 80 or key == "file" else text[:77] + "..."
