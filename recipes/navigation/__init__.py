"""Path integration: a recurrent net is told its start and its velocities, and says where it is.

After Cueva and Wei 2018 (position as the output) and Sorscher et al. 2019 (place cells).
A batch is a tensor of paths (B, 1 + steps, 2), in metres.
"""

from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import GeneratedData, UserError

from .arena import Arena, build_arena
from .leaky import LeakyRNN
from .network import Coordinates, Navigator, PlaceCells
from .rate_maps import grid_scores, rate_maps
from .walks import Walks, read_recorded


def build_data(
    path: str | None = None,  # A recorded path to validate on: an .npz with `t` and `pos`.
    arena: str | int | list[list[float]] = "square",  # Or round, a number of sides, or corners.
    size: float = 1.0,  # Metres across.
    duration: float = 10.0,  # Of a walk, in seconds.
    dt: float = 0.1,
    speed: float = 0.15,  # The mean, in metres a second.
    batches: int = 500,  # In an epoch.
    val_walks: int = 1000,
) -> dict[str, Any]:
    if min(size, dt, speed, batches, val_walks) <= 0 or duration < dt:
        raise UserError("data's numbers must be above 0, and duration at least dt.")
    walks = Walks(build_arena(arena, size), round(duration / dt), dt, speed)
    train: Any = GeneratedData(walks, batches=batches)
    train.content_hash = "simulated"  # It reads no file, so `path` can move without changing it.
    val = read_recorded(Path(path), walks) if path else GeneratedData(walks, samples=val_walks)
    return {"train": train, "val": val}


def describe(data: dict[str, Any]) -> dict[str, Any]:
    walks = data["train"].generate
    return {"corners": walks.arena.corners.tolist(), "stride": walks.speed * walks.dt}


def build_model(
    info: dict[str, Any],
    cell: Literal["rnn", "gru", "lstm", "leaky"] = "rnn",
    units: int = 128,
    output: Literal["position", "place_cells"] = "position",
    place_cells: int = 256,
    place_width: float = 0.06,  # Metres.
    surround: float | None = 2.0,  # The inhibitory surround's variance, over the centre's.
    leak: float = 0.1,  # For the leaky cell: the share of its state that a step replaces,
    noise: float = 0.05,  # the noise's deviation over the input's,
    excitatory: float | None = None,  # and for Dale's law, the share of excitatory units.
) -> Navigator:
    if min(units, place_cells - 2, place_width) <= 0 or (surround is not None and surround <= 1):
        raise UserError("model needs units and place_width > 0, place_cells > 2 and surround > 1.")
    if excitatory is not None and cell != "leaky":
        raise UserError("model.excitatory needs model.cell: leaky.")
    arena = Arena(info["corners"])
    recurrent = LeakyRNN(2, units, leak, noise, excitatory) if cell == "leaky" else cell
    if output == "position":
        return Navigator(Coordinates(arena), recurrent, units, info["stride"])
    code = PlaceCells(arena, place_cells, place_width, surround)
    return Navigator(code, recurrent, units, info["stride"])


def compute_loss(
    model: Navigator, paths: Tensor, activity: float = 0.0, weights: float = 0.0
) -> dict[str, Tensor]:
    """`activity` and `weights` scale penalties on squared rates and recurrent weights."""
    start, positions = paths[:, 0], paths[:, 1:]
    outputs, rates = model(start, paths.diff(dim=1))
    terms = {"fit": model.code.loss(outputs, positions)}
    if activity:
        terms["activity"] = activity * rates.square().mean()
    if weights:
        terms["weights"] = weights * model.recurrent_weights.square().sum()
    errors = {"position_error": F.pairwise_distance(model.code.decode(outputs), positions, eps=0)}
    if not model.training:  # The baseline.
        errors["standing_still"] = F.pairwise_distance(start[:, None], positions, eps=0)
    means = {name: error.mean() for name, error in errors.items()}
    return {"loss": torch.stack(list(terms.values())).sum(), **terms, **means}


def predict(model: Navigator, paths: Tensor) -> dict[str, Tensor]:
    outputs, _ = model(paths[:, 0], paths.diff(dim=1))
    return {"true": paths[:, 1:], "decoded": model.code.decode(outputs)}


@torch.no_grad()
def analyze(model: Navigator, data: dict[str, Any], folder: Path) -> None:
    from .figures import draw_paths, draw_rate_maps  # matplotlib is slow to import.

    walks, device = data["train"].generate, model.recurrent_weights.device
    simulated, val = walks(2000), data["val"]
    shown = simulated[:4] if isinstance(val, GeneratedData) else val[:4]
    decoded = predict(model, shown.to(device))["decoded"].cpu()
    draw_paths(walks.arena, shown, decoded, folder / "paths.png")

    visits = (
        (paths[:, 1:], model(paths[:, 0].to(device), paths.diff(dim=1).to(device))[1].cpu())
        for paths in simulated.split(100)
    )
    maps = rate_maps(visits, walks.arena)
    scores = grid_scores(maps)
    groups = {"rate_maps": slice(None)}
    if isinstance(model.rnn, LeakyRNN) and (count := model.rnn.excitatory_units):
        groups = {"excitatory": slice(count), "inhibitory": slice(count, None)}
    for name, units in groups.items():
        draw_rate_maps(maps[units], scores[units], folder / f"{name}.png")
    rows = [f"{unit},{score:.4f}\n" for unit, score in enumerate(scores.tolist())]
    (folder / "grid_scores.csv").write_text("unit,grid_score\n" + "".join(rows))
