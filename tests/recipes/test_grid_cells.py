import math
import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from recipes.navigation import grid_cells
from tests.support import ROOT, main, summary


def test_walks_have_rayleigh_steps_von_mises_turns_and_stay_in_the_box():
    tl.seed_everything(0)
    moves = grid_cells.simulate_walks(4000, size=1e3, positions=10, step=0.15).diff(dim=1)
    assert moves.norm(dim=-1).mean() == pytest.approx(0.15 * math.sqrt(math.pi / 2), rel=0.02)
    kappa = torch.tensor(4 * math.pi)
    straightness = torch.cosine_similarity(moves[:, 1:], moves[:, :-1], dim=-1).mean()
    assert straightness == pytest.approx(float(torch.special.i1(kappa) / kappa.i0()), abs=0.003)
    walks = grid_cells.simulate_walks(1000, size=2.0, positions=10, step=0.15)
    assert walks.shape == (1000, 10, 2) and 0 <= walks.min() < 0.01 and 1.99 < walks.max() <= 2


def test_a_state_is_rectified_and_of_unit_length():
    model = grid_cells.build_model(units=2)
    start = {"start.4.weight": torch.zeros(2, 128), "start.4.bias": torch.tensor([5.0, -1])}
    model.load_state_dict(start | {"moves.weight": torch.eye(2)}, strict=False)
    states = model(torch.tensor([[[0.0, 0], [2, 4], [1, 4]]]))
    torch.testing.assert_close(states[0], torch.tensor([[1, 0], [0.6, 0.8], [0, 1]]))


def test_the_loss_by_hand():
    features = {
        "positions": torch.tensor([[[0.0, 0]], [[0.6, 0.8]]]),
        "states": torch.eye(2)[:, None],
    }
    found = grid_cells.compute_joint_loss(None, features)
    distance = 2 * math.exp(-1 / (2 * 1.2**2)) * (math.sqrt(2) - 1) ** 2 / 4  # Of four pairs.
    assert found["loss"].item() == pytest.approx(0.54 * distance - 0.46 * 0.5, abs=1e-6)


def test_the_share_counts_hexagonal_units_and_not_stripes_or_silent_ones():
    places = torch.rand(40_000, 1, 2) * 10

    def waves(*degrees):
        angles = torch.tensor(degrees).deg2rad()
        return (2 * places @ torch.stack([angles.cos(), angles.sin()])).cos().sum(-1)

    states = torch.stack([waves(0.0, 60, 120), waves(0.0), waves(0.0, 90), 0 * waves(0.0)], -1)
    found = grid_cells.compute_metrics({}, {"positions": places, "states": states}, {"size": 10})
    assert found["grid_share"] == 0.25


@pytest.mark.slow
def test_a_recipe_inside_a_copied_package_trains_and_loads_with_its_own_neighbours():
    shutil.copytree(ROOT / "recipes/navigation", "mine/walking")
    main(
        "--recipe mine/walking/grid_cells.py --model.units 8 --data.val_walks 8",
        "--train.max_steps 2 --train.batch_size 4 --output_dir run",
    )
    assert "val/grid_share" in summary("run")["metrics"]
    with Path("mine/walking/rate_maps.py").open("a") as file:
        file.write("raise ValueError\n")
    assert tl.load_run("run")(torch.zeros(1, 3, 2)).shape == (1, 3, 8)
