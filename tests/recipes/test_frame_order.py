import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainlib as tl
from recipes import frame_order
from tests.recipes.files import hashes, moved_copy, run_folder, watch_opens
from tests.support import main, summary
from trainlib.readers.videos import find_videos, read_videos


def test_shuffling_the_frames_only_shuffles_the_outputs():
    model = frame_order.build_model({"features": 5, "frames": 6})
    frames, order = torch.randn(2, 6, 5), torch.randperm(6)
    torch.testing.assert_close(model(frames[:, order]), model(frames)[:, order])
    assert model(frames).abs().max() <= model.log_scale.exp()  # They are cosines.
    assert model(frames).std(1).min() > 0.01


def test_the_loss_by_hand():
    bell = torch.tensor([math.exp(-((j / 2) ** 2)) for j in range(3)])
    positions = torch.tensor([[0, 2, 1]])
    targets = frame_order.soft_targets(positions, sigma=2.0)[0]
    torch.testing.assert_close(targets[:2], torch.stack([bell, bell.flip(0)]) / bell.sum())
    guess = torch.tensor([0.5, 0.25, 0.25])
    batch = {"frames": guess.log().expand(1, 3, 3), "position": positions}
    loss = frame_order.compute_loss(lambda frames: frames, batch, sigma=2.0)["loss"]
    assert loss == pytest.approx(-(targets * guess.log()).sum() / 3)


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([2.2, 0.1, 2.9, 1.5], (1, 1, 1)),
        ([2.2, 1.6, 2.9, 1.5], (5 / 6, 1 / 2, 4 / 6)),
        ([1.0, 3.0, 0.0, 2.0], (0, 0, -1)),
        ([1.0, 1.0, 1.0, 1.0], (1 / 2, 0, 0)),
    ],
)
def test_the_metrics_by_hand(scores, expected):
    found = frame_order.order_metrics(torch.tensor([scores]), torch.tensor([[2, 0, 3, 1]]))
    assert [value.item() for value in found.values()] == pytest.approx(expected)


def frames_in(clips):
    return {int(x) for i in range(len(clips)) for x in clips[i]["frames"][:, 0]}


@pytest.mark.parametrize(
    ("holdout", "held"),
    [
        (None, range(20, 40)),
        ("stretch", [*range(16, 20), *range(36, 40)]),
        ("interleaved", range(1, 40, 2)),
    ],
)
def test_no_frame_is_in_both_splits(holdout, held):
    Path("videos").mkdir()
    for name, first in (("a", 0), ("b", 20)):
        np.save(f"videos/{name}.npy", np.arange(first, first + 20)[:, None].repeat(3, 1))
    data = frame_order.build_data("videos", frames=2, stride=2, holdout=holdout)
    assert frames_in(data["val"]) == set(held)
    assert frames_in(data["train"]) == set(range(40)) - set(held)
    clip = data["train"][3]
    assert clip["frames"][clip["position"].argsort(), 0].diff().tolist() == [2]


def test_folders_of_frames_are_read_in_numeric_order_and_drawn():
    Path("video").mkdir()
    for number in range(20):
        Image.new("L", (9, 7), 10 * number).save(f"video/f{number}.PNG")
    (video,), _ = read_videos(find_videos(Path("video")), (2, 2))
    assert (np.diff(video[:, 0]) > 0).all()
    with pytest.raises(tl.UserError, match="No clip of 29 frames fits"):
        frame_order.build_data("video")
    main("--recipe recipes/frame_order --data.path video --data.frames 4 --data.stride 1")
    assert Path("runs/frame_order/analysis/step-00000010/order.png").is_file()


def test_depth_maps_beside_the_frames_are_no_video(caplog):
    for folder in ("scene/rgb", "scene/depth"):
        Path(folder).mkdir(parents=True)
        Image.new("L", (4, 4), 255 * ("rgb" in folder)).save(f"{folder}/0.png")
    (video,), _ = read_videos(find_videos(Path("scene")), (2, 2))
    assert video.min() == 1 and "scene/depth" in caplog.text
    np.save("scene/poses.npy", np.eye(3))
    with pytest.raises(tl.UserError, match="both features"):
        read_videos(find_videos(Path("scene")), (2, 2))


@pytest.mark.slow
def test_it_learns_the_direction_of_time():
    main("--recipe recipes/frame_order --data.clips 2000 --model.layers 1 --train.epochs 4")
    assert summary("runs/frame_order")["metrics"]["val/pair_accuracy"] > 0.8


def test_a_float_tiff_runs_from_black_to_white():
    Path("video").mkdir()
    for number, value in enumerate((0, 0.4, 1)):
        Image.new("F", (4, 4), value).save(f"video/{number}.tif")
    (video,), _ = read_videos(find_videos(Path("video")), (2, 2))
    assert video[:, 0].tolist() == pytest.approx([-1, -0.2, 1])


@pytest.mark.parametrize("suffix", [".png", ".npy"])
def test_the_hash_follows_the_frames_and_costs_a_second_launch_no_reading(suffix, monkeypatch):
    def write(name, shade):
        Path("videos", name).mkdir(parents=True, exist_ok=True)
        if suffix == ".npy":
            np.save(f"videos/{name}/{name}.npy", np.full((10, 3), shade))
        for number in range(10 if suffix == ".png" else 0):
            Image.new("L", (4, 4), shade).save(f"videos/{name}/{name}{number}.png")

    def launch(path="videos", **options):
        return hashes(frame_order.build_data(path, frames=2, stride=1, **options))

    opened = watch_opens(monkeypatch)
    write("a", 1), write("b", 2)
    first, stretches = launch(), launch(holdout="stretch")
    opened.clear()
    assert launch() == first and set(opened.of(suffix).values()) == {1}  # Once, to be held.
    run_folder("videos/runs/first"), Path("videos/README.md").touch()
    assert launch(moved_copy("videos")) == first
    write("b", 3)
    assert launch()["train"] == first["train"] and launch()["val"] != first["val"]
    assert set(launch(holdout="stretch").values()).isdisjoint(stretches.values())
