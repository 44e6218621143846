"""KITTI's layouts and scores, on made-up drives whose numbers can be worked out by hand."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainlib as tl
from recipes import depth
from recipes.depth import geometry, losses, metrics, networks
from tests.gpu.test_simulated import on_gpu, waits_by_stage
from tests.recipes.files import hashes, moved_copy, watch_opens, without_figures
from tests.support import assert_equal, main, summary, weights, words

DRIVE, OTHER = "2011_09_26/2011_09_26_drive_0001_sync", "2011_09_28/2011_09_28_drive_0002_sync"
TINY = "--recipe recipes/depth --data.size [32,32] --model.width 4 --train.batch_size 2"
# The scanner's x, y and z point forward, left and up. This point is seen at u = 60, v = 30.
POINT = [10.0, -1.0, -1.0, 0.0]


def write(file, content):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(file).write_text(content)
    elif str(file).endswith(".bin"):
        np.array(content, np.float32).tofile(file)
    else:
        Image.fromarray(content).save(file)
    return str(file)


def projection(place):
    return f"100 0 50 {-100 * place} 0 100 20 0 0 0 1 0"


def raw(drive=DRIVE, frames=range(6), size=(40, 100)):
    """A frame's pixels are its number, plus 100 for the right camera."""
    date = Path("raw", drive).parent
    lines = ["calib_time: 09-Jan-2012 13:57:47", "R_rect_00: 1 0 0 0 1 0 0 0 1"]
    for camera, place in ((2, 0.0), (3, 0.5)):
        lines += [
            f"P_rect_0{camera}: {projection(place)}",
            f"S_rect_0{camera}: {size[1]} {size[0]}",
        ]
        for number in frames:
            pixels = np.full(size, number + 100 * (camera - 2), np.uint8)
            write(f"raw/{drive}/image_0{camera}/data/{number:010d}.png", pixels)
            write(f"raw/{drive}/velodyne_points/data/{number:010d}.bin", [POINT])
    write(date / "calib_cam_to_cam.txt", "\n".join(lines))
    write(date / "calib_velo_to_cam.txt", "R: 0 -1 0 0 0 -1 1 0 0\nT: 0 0 0\n")
    return "raw"


def odometry(frames=12):
    """The car faces along the world's x, and drives 2 m a frame."""
    for camera in (0, 1):
        for number in range(frames):
            pixels = np.full((40, 100), number, np.uint8)
            write(f"odometry/sequences/06/image_{camera}/{number:06d}.png", pixels)
    write("odometry/sequences/06/calib.txt", f"P0: {projection(0)}\nP1: {projection(0.5)}\n")
    rows = [f"0 0 1 {2 * number} 0 1 0 0 -1 0 0 0\n" for number in range(frames)]
    write("odometry/poses/06.txt", "".join(rows))
    return "odometry"


def listed(*lines, path="raw", mode="train", **options):
    file = write("list.txt", "\n".join(lines))
    return depth.build_data(mode, path, gap=1, train_list=file, val_list=file, **options)


def values(images):
    return (255 * images[..., 0, 0, 0]).round().tolist()


def test_a_line_gives_its_frame_its_neighbours_and_the_other_camera():
    raw()
    left, right = listed(f"{DRIVE} 2 l", f"{DRIVE} 0000000005 r", stereo=True)["train"]
    assert [values(left[name]) for name in ("image", "neighbours", "partner")] == [2, [1, 3], 102]
    assert [values(right[name]) for name in ("image", "neighbours", "partner")] == [
        105,
        [104] * 2,
        5,
    ]
    assert (left["baseline"], right["baseline"]) == (0.5, -0.5)
    assert (left["is_later"].tolist(), right["is_later"].tolist()) == ([False, True], [False] * 2)
    assert left["camera"].tolist() == pytest.approx([1, 2.5, 0.505, 0.5125])
    assert "depth" not in left


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_split_file_from_windows_is_read(encoding):
    text = f"{DRIVE} 1 L\r\n\r\n {DRIVE.replace('/', chr(92))}\t2\tr \r\n{DRIVE}/ 3\r\n"
    Path("list.txt").write_bytes(text.encode(encoding))
    train = depth.build_data("train", raw(), train_list="list.txt")["train"]
    assert [values(view["image"]) for view in train] == [1, 102, 3]


def test_a_gap_in_the_frames_is_not_bridged(caplog):
    raw(frames=[0, 1, 25])
    data = listed(f"{DRIVE} 1 l", f"{DRIVE} 25 l")
    assert [values(view["neighbours"]) for view in data["train"]] == [[0, 0]]
    assert len(data["val"]) == 2 and "1 training frames have no neighbour" in caplog.text


@pytest.mark.parametrize(
    ("line", "damage", "message"),
    [
        (f"{DRIVE} 9 l", None, "list.txt, line 1: .*image_02/data has no frame 9"),
        (f"{OTHER} 1 l", None, "line 1: there is no drive 2011_09_28_drive_0002_sync"),
        (f"{DRIVE} one l", None, "line 1: expected a drive, a frame and l or r"),
        ("", None, "lists no frames"),
        (f"{DRIVE} 1 l", "2011_09_26/calib_cam_to_cam.txt", "needs a line 'P_rect_02:'"),
        (f"{DRIVE} 1 l", f"{DRIVE}/velodyne_points/data/0000000001.bin", "is not a whole scan"),
    ],
)
def test_a_mistake_is_named_before_training(line, damage, message):
    raw()
    if damage:
        write(f"raw/{damage}", "cut short")
    with pytest.raises(tl.UserError, match=message):
        listed(line)


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        (f"{DRIVE}/image_02/data/0000000001.png", {"train", "val"}),
        (f"{DRIVE}/image_02/data/0000000002.png", {"train", "val"}),
        (f"{DRIVE}/image_02/data/0000000003.png", set()),
        (f"{DRIVE}/velodyne_points/data/0000000001.bin", {"val"}),
        ("2011_09_26/calib_velo_to_cam.txt", {"val"}),
    ],
)
def test_the_hash_follows_each_file_that_is_read_though_its_size_stays(file, changed):
    path = Path(raw(), file)
    before, content = hashes(listed(f"{DRIVE} 1 l")), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    after = hashes(listed(f"{DRIVE} 1 l"))
    assert {split for split in before if after[split] != before[split]} == changed


def test_a_second_start_opens_no_image_and_the_hash_follows_the_list_not_the_place(monkeypatch):
    raw()
    opened = watch_opens(monkeypatch)
    before = hashes(listed(f"{DRIVE} 1 l", f"{DRIVE} 2 l"))
    opened.clear()
    assert hashes(listed(f"{DRIVE} 1 l", f"{DRIVE} 2 l")) == before
    assert opened.of(".txt") and not opened.of(".png")
    assert hashes(listed(f"{DRIVE} 1 l", f"{DRIVE} 2 l", path=moved_copy("raw"))) == before
    assert not set(hashes(listed(f"{DRIVE} 1 l", f"{DRIVE} 2 r")).values()) & set(before.values())


def test_a_scan_is_projected_and_the_nearest_point_wins():
    farther, behind, outside = [20, -2, -2, 0], [-10, 1, 1, 0], [1, 5, 0, 0]
    write(f"{raw()}/{DRIVE}/velodyne_points/data/0000000001.bin", [POINT, farther, behind, outside])
    left, right = (view["depth"] for view in listed(f"{DRIVE} 1 l", f"{DRIVE} 1 r")["val"])
    assert left.nonzero().tolist() == [[29, 59]] and left.max() == 10
    assert (right[29, 54], right.count_nonzero(), right.max()) == (10, 2, 20)  # 5 and 2.5 pixels.


def test_eigens_pixels_are_gargs_crop_within_80_metres():
    truth = torch.ones(375, 1242)
    truth[200, 100:102] = torch.tensor([80, 0.0009])
    kept = metrics.eigen_pixels(truth).nonzero()
    assert (kept.amin(0).tolist(), kept.amax(0).tolist()) == ([153, 44], [370, 1196])
    assert len(kept) == 218 * 1153 - 2


def test_official_maps_take_the_scans_place_and_frames_without_one_are_left_out(caplog):
    folder = f"maps/val/{Path(DRIVE).name}/proj_depth/groundtruth/image_02"
    raw(), write(f"{folder}/0000000002.png", np.full((40, 100), 640, np.uint16))
    (view,) = listed(f"{DRIVE} 1 l", f"{DRIVE} 2 l", depth_path="maps")["val"]
    assert view["depth"].unique().tolist() == [0, 2.5] and "1 validation frames" in caplog.text
    with pytest.raises(tl.UserError, match="holds no depth map"):
        listed(f"{DRIVE} 1 l", depth_path="maps")


@pytest.mark.parametrize("scaled", [True, False])
def test_each_image_is_scored_at_its_own_size_as_a_plain_script_would(scaled):
    disparity, sizes = 0.005 + torch.rand(2, 1, 6, 9) / 20, [(20, 31), (18, 33)]
    truths, expected = torch.zeros(2, 20, 33), []
    for own, truth, size in zip(disparity, truths, sizes, strict=True):
        truth[: size[0], : size[1]] = 70 * torch.rand(size) * (torch.rand(size) < 0.05)
        guess = 1 / torch.nn.functional.interpolate(own[None], size, mode="bilinear")[0, 0].numpy()
        true = truth[: size[0], : size[1]].numpy()
        guess, true = guess[true > 0], true[true > 0]
        guess = (guess * (np.median(true) / np.median(guess) if scaled else 1)).clip(1e-3, 80)
        expected.append([np.mean(abs(each - true) / true) for each in (guess, np.median(true))])
    found = metrics.score_kitti(disparity, truths, torch.tensor(sizes), median_scaling=scaled)
    assert [found["abs_rel"], found["constant"]] == pytest.approx(np.mean(expected, 0), rel=1e-4)


def test_flip_post_processing_by_hand():
    blended = networks.blend_mirrored(torch.zeros(41), torch.ones(41))  # Columns are 2.5% apart.
    assert blended.tolist() == pytest.approx(
        [1] * 3 + [0.75] + [0.5] * 33 + [0.25] + [0] * 3, abs=1e-5
    )
    model = depth.build_model({"video": False}, "train", width=4, mirror=True).eval()
    image = torch.rand(1, 3, 32, 32)
    straight, mirrored = (model.disparities(each)[0] for each in (image, image.flip(-1)))
    torch.testing.assert_close(straight, mirrored.flip(-1))


def test_curvature_by_hand():
    x, flat = torch.arange(4.0).expand(1, 1, 4, 4), torch.zeros(1, 3, 4, 4)
    assert losses.curvature(1 + x + x.mT, flat) == 0
    assert losses.curvature(x**2, flat) == pytest.approx(2 / 3.5)
    assert losses.curvature(x * x.mT, flat) == pytest.approx(2 * 1 / 2.25)


def test_a_path_is_chained_from_the_motions_of_points():
    # The camera goes 1 m forward and turns right, and then goes 2 m forward.
    first = geometry.reversed_pose(torch.tensor([0, math.pi / 2, 0, 0, 0, 1]))
    path = geometry.camera_path(torch.stack([first, torch.tensor([0.0, 0, 0, 0, 0, -2])])[None])
    torch.testing.assert_close(path[0], torch.tensor([[0.0, 0, 0], [0, 0, 1], [2, 0, 1]]))


def test_the_trajectory_error_by_hand():
    truth = torch.tensor([[[0.0, 0, 0], [3, 0, 4]]])
    found = metrics.score_path(truth / 7, truth)
    expected = {"pose_error": 0, "standing_still": 5 / 2, "straight_ahead": 3 / 2}
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        expected, abs=1e-6
    )


def test_the_ordered_pose_net_undoes_the_motion_for_an_earlier_frame():
    net, (a, b) = (
        networks.OrderedPoseNet("test_resnet", False, 9.0).eval(),
        torch.rand(2, 1, 3, 64, 64),
    )
    there = geometry.rigid_motion(net(a, b[:, None], torch.tensor([[True]])))[0, 0]
    back = geometry.rigid_motion(net(b, a[:, None], torch.tensor([[False]])))[0, 0]
    assert there[:, 3].abs().max() > 0.01
    torch.testing.assert_close(back[:, :3] @ there[:, 3], -back[:, 3])


def test_odometry_gives_snippets_as_the_first_camera_sees_them():
    val = listed("6 7 l", "06 8 l", path=odometry())["val"]  # The second would run off the end.
    assert [values(view["snippet"]) for view in val] == [[7, 8, 9, 10, 11]]
    assert val[0]["path"].tolist() == [[0, 0, 2 * n] for n in range(5)]
    data = depth.build_data("train", odometry(20), gap=1, block=5)
    assert [values(view["snippet"]) for view in data["val"]] == [[10, 11, 12, 13, 14]]
    seen = {value for view in data["train"] for value in values(view["whole"])}
    assert seen == {*range(10), *range(15, 20)}


@pytest.mark.slow
@pytest.mark.parametrize(("line", "figure"), [(DRIVE, "abs_rel"), ("6", "pose_error")])
def test_training_and_scoring_do_not_wait_for_a_gpu(line, figure):
    path = raw() if line == DRIVE else odometry()
    write("list.txt", "".join(f"{line} {number} l\n" for number in range(6)))
    options = f"--data.path {path} --data.train_list list.txt --data.val_list list.txt"
    options += " --model.mirror true --train.max_steps 2 --output_dir run"
    stages = on_gpu(waits_by_stage, words(TINY, options))
    assert [waits for stage, waits in stages if stage == "eval step"] == [[], []]
    assert summary("run")["metrics"][f"val/{figure}"] >= 0


@pytest.mark.slow
def test_the_two_stages_and_online_refinement_on_drives_of_two_sizes():
    raw(), raw(OTHER, size=(38, 104)), write("train.txt", f"{DRIVE} 1 l\n{DRIVE} 2 r\n")
    write("test.txt", f"{DRIVE} 4 l\n{OTHER} 4 l\n")
    options = f"{TINY} --data.path raw --data.val_list test.txt --data.stereo true --data.gap 1"
    options += " --train.epochs 2 --data.train_list train.txt --loss.curvature 0.1 "
    options += without_figures("recipes/depth")
    main(options, "--model.autoencoder_only true --output_dir first")
    options += " --model.autoencoder_from first"
    main(options, "--output_dir second")
    main(options, "--init_from second --data.train_list test.txt --output_dir refined")
    for run in ("second", "refined"):
        assert_equal({key: weights(run)[key] for key in weights("first")}, weights("first"))
        assert summary(run)["metrics"]["val/constant"] == 0  # One point is its own median.
    assert (
        "train/reconstruction" in tl.read_history("first")[0].keys() - tl.read_history("second")[0]
    )
    head = "depth.heads.0.weight"
    assert 0 < (weights("refined")[head] - weights("second")[head]).abs().max() < 0.003
    main("--mode predict --output_dir second")
    assert Path(f"second/predictions-val/{OTHER}/image_02/data/0000000004.png.depth.npy").exists()


@pytest.mark.slow
def test_any_photos_get_a_depth_map_and_a_picture_at_their_own_size():
    main(TINY, "--train.max_steps 1 --eval.max_samples 4 --output_dir photos/run")
    sizes = {
        "left.jpg": (50, 70),
        "left.png": (9, 9),
        "images/a b.PNG": (80, 30),
        "images/é.webp": (8, 8),
    }
    for name, size in sizes.items():
        write(f"photos/{name}", np.random.randint(0, 256, (*size, 3), np.uint8))
    for path, names in (("photos", sizes), ("photos/left.jpg", ["left.jpg"]), ("photos", sizes)):
        written = main("--mode predict --output_dir photos/run --data.path", path)
        lines = Path(written["file"]).read_text().splitlines()
        rows = {row["file"].removeprefix("photos/"): row for row in map(json.loads, lines)}
        assert rows.keys() == set(names)
        for name, row in rows.items():
            assert (
                np.load(row["depth_map"]).shape
                == sizes[name]
                == Image.open(row["picture"]).size[::-1]
            )
    image = depth.build_data("predict", "photos/left.jpg", size=(32, 32))["val"][0]["image"]
    expected = 1 / tl.load_run("photos/run").depth(image[None])[0].mean().item()
    assert np.load(rows["left.jpg"]["depth_map"]).mean() == pytest.approx(expected, rel=0.02)
