import math
from pathlib import Path

import numpy as np
import pytest
import torch

import trainlib as tl
from recipes import navigation
from recipes.navigation.arena import build_arena
from recipes.navigation.leaky import LeakyRNN
from recipes.navigation.network import PlaceCells
from recipes.navigation.rate_maps import autocorrelograms, grid_scores, rate_maps
from recipes.navigation.walks import Walks, read_recorded
from tests.recipes.files import without_figures
from tests.support import main, summary

L_SHAPE = [[0, 0], [1, 0], [1, 0.5], [0.5, 0.5], [0.5, 1], [0, 1]]


@pytest.mark.parametrize(
    ("shape", "is_inside"),
    [
        ("square", lambda x, y: (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)),
        ("round", lambda x, y: (x - 0.5).hypot(y - 0.5) < 0.501),
        (L_SHAPE, lambda x, y: (x.minimum(y) >= 0) & (x.minimum(y) <= 0.5) & (x.maximum(y) <= 1)),
    ],
)
def test_walks_stay_in_the_arena_reach_its_walls_and_keep_their_speed(shape, is_inside):
    tl.seed_everything(0)
    paths = Walks(build_arena(shape, 1.0), 100, 0.1, 0.15)(200)
    assert paths.shape == (200, 101, 2) and is_inside(*paths.unbind(-1)).all()
    assert paths.min() < 0.01 and paths.max() > 0.99
    lengths = paths.diff(dim=1).norm(dim=-1)
    assert lengths[lengths > 0].mean() == pytest.approx(0.015, rel=0.05)


def test_place_cells_by_hand():
    cells = PlaceCells(build_arena("square", 1.0), 4, 0.5, None)
    cells.centres = torch.tensor([[0.0, 0], [0.5, 0], [0, 0.5], [1, 1]])
    bells = torch.tensor([1, math.exp(-0.5), math.exp(-0.5), math.exp(-4)])
    rates = cells.encode(torch.zeros(1, 2))
    torch.testing.assert_close(rates[0], bells / bells.sum())
    assert cells.decode(rates)[0].tolist() == pytest.approx([1 / 6, 1 / 6])
    cells.surround = 2.0
    hat = bells / bells.sum() - bells.sqrt() / bells.sqrt().sum()
    expected = (hat - hat.min()) / (hat - hat.min()).sum()
    torch.testing.assert_close(cells.encode(torch.zeros(1, 2))[0], expected)


def test_a_net_wired_by_hand_integrates_exactly_and_pays_its_penalties():
    info = {"corners": [[0, 0], [1, 0], [1, 1], [0, 1]], "stride": 0.1}
    model, eye = navigation.build_model(info, units=2), torch.eye(2)
    wiring = {"start.weight": eye / 2, "start.bias": torch.full((2,), 0.5)}  # Rates are (x, y).
    wiring |= {"rnn.weight_hh_l0": eye, "rnn.weight_ih_l0": eye / model.gain}
    wiring |= {"readout.weight": 2 * eye, "readout.bias": -torch.ones(2)}
    model.load_state_dict(wiring, strict=False)
    paths = torch.tensor([[[0.1, 0.1], [0.4, 0.5], [0.1, 0.2]]])
    found = navigation.compute_loss(model.eval(), paths, activity=2.0, weights=3.0)
    activity = 2 * (0.16 + 0.25 + 0.01 + 0.04) / 4
    expected = {"fit": 0, "position_error": 0, "standing_still": (0.5 + 0.1) / 2}
    expected |= {"activity": activity, "weights": 6, "loss": activity + 6}
    assert {k: v.item() for k, v in found.items()} == pytest.approx(expected, abs=1e-6)


def test_a_rate_map_is_the_mean_rate_in_each_bin():
    visits = [(torch.tensor([[0.9, 0.1]]), torch.tensor([[rate]])) for rate in (1.0, 3.0)]
    (found,) = rate_maps(visits, build_arena("square", 1.0), bins=2)
    assert found.nan_to_num(-1).tolist() == [[-1, 2], [-1, -1]]


def test_the_autocorrelogram_is_pearsons_r_of_the_overlap():
    values = torch.rand(12, 12)
    expected = np.corrcoef(values[2:, 3:].flatten(), values[:-2, :-3].flatten())[0, 1]
    assert autocorrelograms(values[None])[0, 11 + 2, 11 + 3] == pytest.approx(expected, abs=1e-5)


def test_only_a_hexagonal_pattern_gets_a_high_grid_score():
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 24)] * 2, indexing="ij")

    def waves(*degrees):
        return sum((18 * (x * math.cos(a) + y * math.sin(a))).cos() for a in np.radians(degrees))

    maps = torch.stack([waves(10, 70, 130), waves(10, 100), x, 0 * x])
    hexagonal, *others = grid_scores(maps).tolist()
    assert hexagonal > 1 and max(others) < 0.1


def test_a_recording_is_resampled_and_cut_and_other_units_are_refused():
    t, walks = np.arange(0, 2.55, 0.02), Walks(build_arena("square", 1.0), 10, 0.1, 0.15)
    positions = np.stack([t / 4, 0 * t + 0.5], 1)
    positions[5] = np.nan
    np.savez("rat.npz", t=t + 7, pos=positions), np.savez("cm.npz", t=t, pos=100 * positions)
    expected = torch.stack([torch.arange(0, 11), torch.arange(10, 21)]) / 40
    torch.testing.assert_close(read_recorded(Path("rat.npz"), walks)[..., 0], expected)
    with pytest.raises(tl.UserError, match="leaves the arena"):
        read_recorded(Path("cm.npz"), walks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--model.cell gru --data.arena 6",
        "--model.cell lstm --model.output place_cells --data.arena round --train.precision bf16",
    ],
)
def test_other_cells_codes_and_arenas_learn_the_start_at_least(options):
    main(
        without_figures("recipes/navigation"),
        "--model.units 32 --data.duration 0.5 --train.max_steps 150",
        "--optimizer.lr 1e-2 --train.batch_size 32 --output_dir run",
        options,
    )
    assert summary("run")["metrics"]["val/position_error"] < 0.2  # Guessing the middle: 0.33.


def test_a_recording_is_known_by_its_content():
    def content_hash(file, place):
        np.savez(file, t=np.arange(20.0), pos=np.full((20, 2), place))
        return navigation.build_data(file)["val"].content_hash

    assert content_hash("a.npz", 0.5) == content_hash("b.npz", 0.5) != content_hash("b.npz", 0.6)


def test_the_leaky_cell_by_hand():
    cell = LeakyRNN(1, 2, leak=0.1, noise=0.05, excitatory=0.5).eval()
    wiring = {"weights": torch.tensor([[7.0, 2], [-3, 7]]), "input.weight": torch.ones(2, 1)}
    cell.load_state_dict(wiring | {"input.bias": torch.zeros(2)})
    assert cell.connections().tolist() == [[0, -2], [3, 0]]
    rates, _ = cell(torch.tensor([[[1.0], [-30]]]), torch.tensor([[[1.0, 2]]]))
    first = [0.9 * 1 + 0.1 * (-2 * 2 + 1), 0.9 * 2 + 0.1 * (3 * 1 + 1)]
    assert rates[0].tolist() == [pytest.approx(first), [0, 0]]


def test_the_noise_is_a_twentieth_of_the_inputs_deviation():
    tl.seed_everything(0)
    data = navigation.build_data(size=100.0)
    model = navigation.build_model(navigation.describe(data), cell="leaky", units=4, leak=1.0)
    inputs = data["train"].generate(500).diff(dim=1) * model.gain
    assert inputs.std() == pytest.approx(1, abs=0.03)
    torch.nn.init.constant_(model.rnn.input.bias, 9)  # Far above ReLU's bend.
    still = torch.zeros(5000, 1, 2), torch.zeros(1, 5000, 4)
    assert model.rnn(*still)[0].std().item() == pytest.approx(0.05, rel=0.03)
    assert model.rnn.eval()(*still)[0].std() == 0


@pytest.mark.slow
def test_dales_law_holds_after_training_and_each_kind_has_its_picture():
    main(
        "--recipe recipes/navigation --model.cell leaky --model.excitatory 0.8 --model.units 20",
        "--data.duration 0.5 --train.max_steps 150 --optimizer.lr 1e-2 --output_dir run",
    )
    assert summary("run")["metrics"]["val/position_error"] < 0.2  # Guessing the middle: 0.33.
    weights = tl.load_run("run").recurrent_weights
    assert (weights[:, :16] >= 0).all() and (weights[:, 16:] <= 0).all()
    assert (weights != 0).sum() == 20 * 19 and not weights.diagonal().any()
    drawn = {file.name for file in Path("run/analysis/step-00000150").iterdir()}
    assert {"excitatory.png", "inhibitory.png"} < drawn
