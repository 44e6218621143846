import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainlib as tl
from recipes import depth
from recipes.depth import geometry, losses, metrics, scene
from tests.recipes.files import hashes, moved_copy, run_folder, watch_opens
from tests.support import main, summary
from trainlib.readers import recordings

CAMERA = torch.tensor([[1.0, 1.0, 0.5, 0.5]])


def motion(*pose):
    return geometry.rigid_motion(torch.tensor([[pose]], dtype=torch.float32))


def test_a_rotation_vector_is_the_exponential_of_its_cross_product():
    cross = torch.tensor([[0, -0.3, -0.7], [0.3, 0, -0.2], [0.7, 0.2, 0]])
    matrix = motion(0.2, -0.7, 0.3, 1, 2, 3)[0, 0]
    torch.testing.assert_close(matrix[:, :3], cross.matrix_exp())
    assert matrix[:, 3].tolist() == [1, 2, 3]


def test_a_step_sideways_shifts_the_image_by_focal_times_baseline_over_depth():
    source = torch.rand(1, 1, 3, 8, 16)  # 16 pixels * 0.25 m / 2 m = 2 pixels.
    grid = geometry.project(torch.full((1, 1, 8, 16), 2.0), CAMERA, motion(0, 0, 0, -0.25, 0, 0))
    torch.testing.assert_close(geometry.sample(source, grid)[..., 2:], source[..., :-2])


def test_true_depth_and_pose_redraw_a_rendered_view():
    pose = motion(0.03, -0.08, 0.02, 0.1, 0.05, -0.1)
    target, distances = scene.render(pose[0, 0], CAMERA[0], (64, 64))
    source = scene.render(torch.eye(3, 4), CAMERA[0], (64, 64))[0][None, None] / 255
    redrawn = geometry.sample(source, geometry.project(distances[None, None], CAMERA, pose))
    assert (
        (redrawn - target / 255).abs().median()
        < 0.005
        < 0.05
        < (source - target / 255).abs().median()
    )


def test_ssim_and_the_photometric_error_by_hand():
    a, b = torch.rand(2, 1, 1, 3, 3)
    x, y = a.flatten().numpy(), b.flatten().numpy()
    (vx, cov), (_, vy) = np.cov(x, y, bias=True)
    expected = (2 * x.mean() * y.mean() + 1e-4) / (x.mean() ** 2 + y.mean() ** 2 + 1e-4)
    expected *= (2 * cov + 9e-4) / (vx + vy + 9e-4)
    error = 0.85 * (1 - expected) / 2 + 0.15 * abs(x[4] - y[4])
    assert losses.ssim(a, b)[0, 0, 1, 1] == pytest.approx(expected, abs=1e-5)
    assert losses.photometric_error(a, b)[0, 1, 1] == pytest.approx(error, abs=1e-5)


def test_each_pixel_takes_its_best_source_and_a_static_pixel_gives_no_gradient():
    errors = torch.tensor([[[[0.2, 0.5]], [[0.4, 0.3]]]], requires_grad=True)
    least = losses.least_error(errors, torch.tensor([[[[0.9, 0.1]], [[0.9, 0.9]]]]))
    least.sum().backward()
    assert least.flatten().tolist() == pytest.approx([0.2, 0.1], abs=2e-5)
    assert errors.grad.flatten().tolist() == [1, 0, 0, 0]


def test_smoothness_and_the_feature_terms_by_hand():
    step = torch.tensor([[[[1.0, 3.0], [1.0, 3.0]]]])
    flat, edge = torch.zeros(1, 3, 2, 2), (step > 2).float().expand(1, 3, 2, 2)
    assert losses.smoothness(step, flat) == losses.smoothness(10 * step, flat) == 1
    assert losses.smoothness(step, edge) == pytest.approx(math.exp(-1))
    assert losses.discriminative(step, edge) == pytest.approx(-2 * math.exp(-1))
    x, y = torch.arange(4.0), torch.arange(4.0)[:, None]
    assert losses.convergent((x**2 + 3 * x * y + 5 * y)[None, None]) == 2 + 2 * 3


def test_the_scores_by_hand():
    truth = torch.tensor([[1.0, 2.0, 4.0, 0.0]])
    guess = torch.tensor([[1.5, 2.0, 2.0, 9.0]])
    expected = {
        "abs_rel": (0.5 + 0.5) / 3,
        "sq_rel": (0.25 + 1) / 3,
        "rmse": math.sqrt((0.25 + 4) / 3),
        "rmse_log": math.sqrt((math.log(1.5) ** 2 + math.log(2) ** 2) / 3),
        "delta1": 1 / 3,
        "delta2": 2 / 3,
        "delta3": 2 / 3,
        "constant": (1 + 0.5) / 3,
    }
    for scale, scaling in ((1, False), (7, True)):
        found = metrics.score(scale / guess[None, None], truth[None], median_scaling=scaling)
        assert {name: value.item() for name, value in found.items()} == pytest.approx(expected)


def test_each_image_is_scaled_by_its_own_median_in_a_way_that_a_deterministic_gpu_allows():
    truths, depths = torch.rand(4, 3, 4) + 1, torch.rand(4, 3, 4) + 1
    truths[1, 0, 0] = truths[2, :2] = truths[3] = 0  # 12, 11, 4 and no known pixels.
    with torch.autograd.profiler.profile() as profile:
        scaled = metrics.median_scaled(depths, truths)
    assert not any("median" in event.name for event in profile.function_events)
    for found, guess, truth in zip(scaled, depths, truths, strict=True):
        expected = guess * truth[truth > 0].median() / guess[truth > 0].median()
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def picture(file, value, dtype=np.uint8):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((32, 40), value, dtype)).save(file)


def video(frames=30):
    for number in range(frames):
        picture(f"video/RGB/{number}.PNG", number)
        if number % 2 == 0:
            picture(f"video/depth/{number}.png", 1500, np.uint16)
    calibration = {"fx": 20, "fy": 16, "cx": 9.5, "cy": 15.5, "width": 40, "height": 32}
    Path("video/calib.json").write_text(json.dumps(calibration), encoding="utf-8-sig")
    Path("video/RGB/._0.png").write_text("junk")
    return "video"


def test_no_held_out_frame_or_true_depth_reaches_training():
    data = depth.build_data("train", video(), block=4, gap=2)
    seen = torch.cat([torch.cat([v["image"][None], v["neighbours"]]) for v in data["train"]])
    assert set((255 * seen).round().unique().tolist()) == set(range(30)) - {8, 9, 10, 11, 28, 29}
    assert "depth" not in data["train"][0]
    assert [Path(view["file"]).stem for view in data["val"]] == ["8", "10", "28"]
    assert data["val"][0]["camera"].tolist() == [0.5, 0.5, 0.25, 0.5]
    assert data["val"][0]["depth"].unique().tolist() == pytest.approx([1.5])


def test_numbered_scenes_stay_together_and_disparity_becomes_depth():
    for name in ("Aloe", "Baby1", "Baby2", "Cloth1", "Cloth2", "Dolls"):
        for file in ("left.jpg", "right.jpg", "disp_left.png"):
            picture(f"pairs/{name}/{file}", 6)
    val = depth.build_data("train", "pairs", video=False, stereo=True, disparity_scale=3)["val"]
    assert [Path(view["file"]).parent.name for view in val] == ["Cloth1", "Cloth2"]
    assert val[0]["depth"].unique().tolist() == pytest.approx([40 * 0.1 / 2])
    with pytest.raises(tl.UserError, match="Aloe has a single frame"):
        depth.build_data("train", "pairs")


def test_after_a_zoom_each_pixel_still_lies_on_its_ray():
    rays = geometry.pixel_rays(CAMERA, 40, 60)[0]
    tl.seed_everything(0)
    parts, camera = depth.views.zoom_in({"image": rays}, CAMERA[0], 2.0)
    assert camera[:2].tolist() == [2, 2]
    expected = geometry.pixel_rays(camera[None], 40, 60)[0]
    torch.testing.assert_close(parts["image"][:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1])


def test_a_tint_changes_only_what_the_depth_net_sees_and_only_in_training():
    video(14)
    plain, tinted = (depth.build_data("train", "video", block=4, tint=t) for t in (0, 0.4))
    view, held_out = tinted["train"][5], tinted["val"][0]
    assert view["image"].equal(plain["train"][5]["image"])
    assert 0 < ((view["input"] - view["image"]).abs() / (view["image"] + 1e-6)).max() <= 0.4
    assert held_out["input"].equal(held_out["image"])


def test_true_depth_redraws_the_stereo_partner_also_when_flipped():
    views = depth.build_data("train", video=False, stereo=True)["val"]
    truth, model = views[0]["depth"], depth.build_model({"video": False}, "train")
    views.flip, signs = True, set()
    tl.seed_everything(0)
    for _ in range(8):
        batch = torch.utils.data.default_collate([views[0]])
        signs.add(is_flipped := bool(batch["baseline"] < 0))
        sources, motions = depth.source_views(model, batch)
        distances = (truth.flip(-1) if is_flipped else truth)[None, None]
        redrawn = geometry.sample(sources, geometry.project(distances, batch["camera"], motions))
        assert (redrawn - batch["image"]).abs().median() < 0.005
    assert signs == {False, True}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("video/calib.json").unlink(), "needs a calib.json"),
        (lambda: Path("video/calib.json").write_text('{"fx": 1}'), "does not give 'fy'"),
        (lambda: Path("video/RGB/3.PNG").write_text("?"), "3.PNG is not an image"),
    ],
)
def test_bad_data_is_named_before_training(damage, message):
    video(), damage()
    with pytest.raises(tl.UserError, match=message):
        depth.build_data("train", "video", block=4)


@pytest.mark.slow
def test_video_and_stereo_together_with_a_timm_encoder_and_then_predict():
    main(
        "--recipe recipes/depth --data.stereo true --data.size [64,64] --model.encoder test_resnet",
        "--model.pretrained false --train.max_steps 2 --train.batch_size 4 --output_dir run",
        "--eval.max_samples 4",
    )
    terms = {"photometric", "smooth", "feature_metric", "reconstruction", "discriminative"}
    assert {f"train/{name}" for name in terms} < tl.read_history("run")[0].keys()
    assert summary("run")["metrics"]["val/abs_rel"] > 0
    main("--mode predict --output_dir run --data.path", video(3))
    rows = [json.loads(line) for line in Path("run/predictions-val.jsonl").read_text().splitlines()]
    assert [np.shape(row["depth"]) for row in rows] == [(64, 64)] * 3


def test_the_pose_back_is_minus_the_pose_there():
    net, (a, b) = depth.networks.PoseNet(4).eval(), torch.rand(2, 1, 3, 32, 32)
    torch.nn.init.normal_(net.head.weight)
    torch.testing.assert_close(net(a, b[:, None]), -net(b, a[:, None]))
    assert net(a, b[:, None]).abs().min() > 0


@pytest.mark.parametrize("value", ["Infinity", "NaN", "1e999", '"inf"', "true", "null"])
def test_each_number_of_a_calibration_must_be_finite(value):
    calibration = json.loads(Path(video(3), "calib.json").read_bytes())
    for key in (*calibration, "baseline", "depth_unit_m"):
        Path("video/calib.json").write_text(
            json.dumps(calibration | {key: "?"}).replace('"?"', value)
        )
        with pytest.raises(tl.UserError, match=f"calib.json, {key} must be a finite number"):
            depth.build_data("train", "video")


def test_a_float_tiff_is_a_picture_from_0_to_1_or_a_depth_as_it_is():
    video(1), Path("video/RGB/0.PNG").unlink(), Path("video/depth/0.png").unlink()
    picture("video/RGB/0.tif", 0.4, np.float32), picture("video/depth/0.tif", 1500.5, np.float32)
    assert depth.build_data("predict", "video")["val"][0]["image"].unique() == 0.4
    (recording,) = recordings.find_recordings(Path("video"))
    truth = recordings.true_depth(recording.frames[0], recording, 1)
    assert truth.unique().tolist() == pytest.approx([1.5005])


def recalibrate(**changes):
    file = Path("video/calib.json")
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("change", "changed"),
    [
        (lambda: picture("video/RGB/3.PNG", 99), {"train"}),
        (lambda: picture("video/RGB/9.PNG", 99), {"val"}),  # It has no depth, but is a neighbour.
        (lambda: picture("video/right/3.png", 99), {"train"}),
        (lambda: picture("video/depth/8.png", 99, np.uint16), {"val"}),
        (lambda: picture("video/depth/9.png", 99, np.uint16), {"val"}),
        (lambda: Path("video/depth").rename("video/disp_left"), {"val"}),
        (lambda: recalibrate(cx=3), {"train", "val"}),
        (lambda: recalibrate(baseline=3), {"train", "val"}),
        (lambda: recalibrate(depth_unit_m=3), {"val"}),
        (lambda: picture("video/depth/2.png", 99, np.uint16), set()),  # Training never reads it.
        (lambda: (run_folder("video/runs/a"), Path("video/RGB/README.md").touch()), set()),
    ],
)
def test_the_hash_covers_what_a_split_reads_wherever_it_lies(change, changed):
    shutil.copytree(Path(video(14), "RGB"), "video/right")
    for file in Path("video/right").glob("*.PNG"):
        file.rename(file.with_suffix(".png"))
    before = hashes(depth.build_data("train", "video", block=4, stereo=True))
    change()
    after = hashes(depth.build_data("train", moved_copy("video"), block=4, stereo=True))
    assert {name for name in before if before[name] != after[name]} == changed


def test_the_hash_costs_a_second_launch_no_reading(monkeypatch):
    opened = watch_opens(monkeypatch)
    first = hashes(depth.build_data("train", video(14), block=4))
    opened.clear()
    assert hashes(depth.build_data("train", "video", block=4)) == first
    # The check for broken files opens each frame, and the two depths of validation, once.
    assert opened.of(".png").total() == 14 + 2
    assert depth.build_data("predict", "video")["val"].content_hash
