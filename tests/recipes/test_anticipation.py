import json
import math
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch

import trainlib as tl
from recipes import anticipation
from recipes.anticipation.curriculum import Curriculum
from tests.recipes.files import hashes, moved_copy, without_figures
from tests.support import ROOT, assert_equal, fork, main, run_script, summary, weights, words

TABLE = (
    "video,start,end,action,split\na,5,7,007,train\na,1,4,7,train\na,8,20,7,train\nb,3,9,new,val\n"
)
TINY = "--recipe recipes/anticipation --data.videos 3 --data.observed 6 --model.width 16"
TINY += " --model.layers 1 --train.batch_size 20 --train.epochs 4 --optimizer.lr 1e-2"


def videos(table=TABLE, encoding="utf-8"):
    """A frame's two features are its number."""
    Path("data/features").mkdir(parents=True, exist_ok=True)
    for name in "ab":
        np.save(f"data/features/{name}.npy", np.arange(10.0)[:, None].repeat(2, 1))
    Path("data/segments.csv").write_bytes(table.encode(encoding))
    return "data"


def load(path, **options):
    return anticipation.build_data(
        {}, "train", path, **{"observed": 3, "gap": 1, "action": 3} | options
    )


def frames(split):
    return [sample["frames"][:, 0].tolist() for sample in split]


def test_a_sample_is_the_frames_before_its_start_and_then_its_own():
    data = load(videos())
    assert frames(data["train"]) == [[1, 2, 3, 4, 5, 6, 6], [4, 5, 6, 7, 8, 9, 9]]
    assert frames(data["val"]) == [[0, 0, 1, 2, 3, 4, 5]]
    assert data["train"].info["classes"] == {"action": ["007", "7"]}
    assert [sample["action"] for sample in (*data["train"], *data["val"])] == [0, 1, 2]
    assert frames(load("data/features", stride=1.5)["val"]) == [[0, 0, 0, 1, 3, 4, 6]]


def test_only_training_samples_are_augmented_and_never_see_further_ahead():
    np.random.seed(0)
    data = load(videos(), stretch=2)
    seen = {tuple(frames(data["train"])[1]) for _ in range(50)}
    assert {clip[2:] for clip in seen} == {(6, 7, 8, 9, 9)}
    assert {clip[0] for clip in seen} == {2, 3, 4, 5}
    data = load("data", noise=0.5, bias=2)
    added = np.array([frames(data["train"])[1] for _ in range(400)]) - [4, 5, 6, 7, 8, 9, 9]
    assert added[:, -1].std() == pytest.approx(2, rel=0.15)
    assert (added - added[:, -1:]).std(0) == pytest.approx([0.5] * 4 + [0] * 3, abs=0.07)
    assert frames(data["val"]) == [[0, 0, 1, 2, 3, 4, 5]]


def test_an_lmdb_repeats_the_frame_before_a_missing_one():
    with lmdb.open("db") as database, database.begin(write=True) as transaction:
        for video, numbers in {"P1_1": [1, 2, 3, 5, 6], "P1_10": [1, 2, 9], "P1": [1]}.items():
            for number in numbers:
                value = np.full(2, number, np.float32).tobytes()
                transaction.put(f"{video}_frame_{number:010d}.jpg".encode(), value)
    header = "video_id,start_frame,stop_frame,verb,verb_class,noun,noun_class\n"
    Path("train.csv").write_text(header + "P1_1,5,30,take,0,cup,13\nP1_1,2,4,take,0,pan,5\n")
    Path("val.csv").write_text(header + "P1_10,3,9,grab,0,mug,13\n")
    data = load("db", segments="train.csv", val_segments="val.csv")
    assert frames(data["train"]) == [[1, 2, 3, 3, 5, 6, 6]]
    assert frames(data["val"]) == [[1, 1, 1, 2, 2, 2, 2]]
    assert data["val"].info["classes"] == {"action": ["0 13"], "verb": ["0"], "noun": ["13"]}
    main(
        "--recipe recipes/anticipation --data.path db --data.segments train.csv --data.gap 1",
        "--data.val_segments val.csv --train.num_workers 1 --train.epochs 1 --output_dir run",
    )
    assert summary("run")["metrics"]["val/noun_top1"] == 1


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        (TABLE.replace(",", ";").replace("\n", "\r\n") + ";;;;\r\n", "utf-8-sig"),
        (TABLE.replace(",", "\t").replace("video", "Video").replace("val", "Validation"), "utf-16"),
        ("\n" + TABLE.replace(",", ", ").replace(" 5,", ' "5.0",'), "utf-8"),
        ("sep=,\nSegments, by video\n\n" + TABLE.replace(",20,", ",2.0e+01,"), "utf-8"),
    ],
)
def test_a_table_is_read_as_people_save_it(table, encoding):
    expected = hashes(load(videos()))
    assert hashes(load(moved_copy(videos(table, encoding)))) == expected
    assert hashes(load(videos(TABLE.replace("8,20", "9,20"))))["train"] != expected["train"]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("start,", "begin,", "no 'start' among"),
        ("a,5,7", "a,5.5,7", "line 2: the start must be a frame's number"),
        ("a,5,7", "a,5,5", "line 2: the end .5. must come after"),
        ("a,8,20", "a,10,20", "line 4: it starts at frame 10, but the features of a end at 9"),
        ("b,3", "c,3", "line 5: data.path has no video 'c'"),
        ("007", "", "line 2: it gives no action"),
        ("007", "NA", "line 2: it gives no action"),
        ("9,new,val", "9,new", "line 5: .*split.*''"),
        ("007,train", "007,trian", "line 2: .*'trian'"),
        ("007,train", "007,tr", "line 2: .*'tr'"),
        ("007,train", "Cut,train\na,5,7,cut,train\na,6,7,cut,train", "line 2: 'Cut' .*'cut'"),
        ("007", '"cut', "line 2: .*quote"),
        ("007,train\na,1,4,7", '"cut,train\na,1,4,mix"', "line 2: .*quote"),
        ("007", "cut, then mix", "line 2 has more cells"),
    ],
)
def test_a_mistake_in_the_table_is_named(before, after, message):
    with pytest.raises(tl.UserError, match=message):
        load(videos(TABLE.replace(before, after)))


def test_a_table_may_have_notes_of_several_lines_and_splits_of_its_own():
    rows = 'a,5,7,"cut, mix",train,"first, slowly\nthen fast"\nb,3,9,None,unseen\n'
    data = load(videos("video,start,end,action,split,note\n" + rows))
    found = {name: [each.labels["action"] for each in data[name].segments] for name in data}
    assert found == {"train": ["cut, mix"], "unseen": ["None"]}


def test_hidden_frames_never_reach_the_model():
    info = load(videos())["train"].info
    model, clip = anticipation.build_model(info).eval(), torch.rand(1, 7, 2)
    expected = model(clip, model.visible(1))
    clip[:, 3:] = math.nan
    assert_equal(model(clip, model.visible(1)), expected)
    assert model.visible(1, torch.tensor([[True]])).tolist() == [[True] * 4 + [False] * 3]


def test_the_loss_by_hand():
    counts = {"action": [1, 3], "verb": [4], "noun": [2, 2]}
    info = {"features": 1, "observed": 1, "gap": 1, "action": 2, "samples": 4, "counts": counts}
    model = anticipation.build_model(info)
    for parameter in model.parameters():
        parameter.data.zero_()
    model.redraw.bias.data += 1  # So each of the two action frames adds log(3) / 2 to class 1.
    model.classifiers["action"].weight.data[1] = math.log(3) / 2
    batch = dict.fromkeys(["action", "verb", "noun", "index"], torch.tensor([0]))
    batch["frames"] = torch.tensor([[[9.0], [2], [3], [4]]])

    action = 2 * (0.9 * math.log(4) + 0.1 * math.log(4 / 3))  # The rarer class has the weight 2.
    classes = 0.5 * action + 0.25 * math.log(2)
    hidden = anticipation.compute_loss(model.eval(), batch, info)
    assert hidden["loss"].item() == pytest.approx(classes + (1 + 4 + 9) / 3)
    assert (hidden["top1"], hidden["top5"]) == (0, 1)
    shown = anticipation.compute_loss(model.train(), batch, info)  # At first the gap is visible.
    assert shown["loss"].item() == pytest.approx(classes + (4 + 9) / 2)
    assert shown["error"].tolist() == [9]


def test_the_error_is_taken_four_frames_past_the_last_visible_one():
    visible = torch.tensor([[1, 1, 0, 0, 0, 0, 0, 0], [1, 1, 0, 1, 0, 0, 0, 0]]).bool()
    assert anticipation.error_ahead(torch.arange(8).expand(2, 8), visible, 4).tolist() == [5, 7]


def test_the_easiness_follows_the_clipped_ratio_of_errors():
    course, index = Curriculum(5, 2000), torch.arange(4)
    for errors in ([1.0, 1, 1, 1], [0.5, 0.98, 2, math.nan], [0.25, 0.98, 1.98, 0.97]):
        course.update({"index": index, "error": torch.tensor(errors)})
    assert course.easiness.tolist() == pytest.approx([0.95**2, 0.98, 0.99, 0.97, 1])
    course.easiness[0] = 0.3
    course.roll()
    assert course.shown(torch.tensor([0, 4])).float().mean(1).tolist() == pytest.approx(
        [0.3, 1], abs=0.03
    )


def test_recall_is_a_mean_over_the_classes_that_occur():
    outputs = {"label": torch.tensor([0, 0, 0, 7]), "best": torch.tensor([[0], [0], [1], [1]])}
    assert anticipation.compute_metrics({}, outputs)["recall5"] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_the_easiness_survives_a_stop_and_is_the_same_on_any_number_of_processes():
    tiny = f"{TINY} {without_figures('recipes/anticipation')}"
    main(tiny, "--checkpoint.every 3 --output_dir one")
    easiness = weights("one")["curriculum.easiness"]
    assert easiness.min() < 0.9 and len(easiness.unique()) > 5
    main(tiny, "--resume one/checkpoints/step-00000003 --output_dir rest")
    assert_equal(weights("rest"), weights("one"))
    options = words(tiny, "--output_dir three")  # They get unequal parts of a batch.
    statuses, output, _ = fork(run_script, ROOT / "train.py", *options, processes=3)
    assert statuses == [0, 0, 0], output
    torch.testing.assert_close(weights("three")["curriculum.easiness"], easiness, rtol=0, atol=1e-3)
    main(tiny, "--init_from one --train.epochs 1 --train.skip_steps 2 --output_dir anew")
    assert weights("anew")["curriculum.easiness"].unique().tolist() == [1]


@pytest.mark.slow
def test_it_starts_from_a_frame_order_run_and_predicts_unlabelled_segments():
    main(
        f"--recipe recipes/frame_order --data.path {videos()}/features --data.stride 1",
        "--train.max_steps 2 --output_dir order",
    )
    main(
        "--recipe recipes/anticipation --data.path data --data.gap 1 --init_from order",
        "--optimizer.lr 0 --train.epochs 1 --output_dir run",
    )
    transformer = {k: v for k, v in weights("order").items() if k not in ("positions", "log_scale")}
    assert_equal({key: weights("run")[key] for key in transformer}, transformer)
    assert not weights("run")["position_codes"].any()
    Path("new.csv").write_text("video,start,end\na,4,5\nb,6,7\n")
    main("--mode predict --output_dir run --data.segments new.csv")
    rows = map(json.loads, Path("run/predictions-val.jsonl").read_text().splitlines())
    found = [(row["video"], row["start"], sorted(row["action"])) for row in rows]
    assert found == [("a", 4, ["007", "7"]), ("b", 6, ["007", "7"])]


@pytest.mark.slow
def test_it_learns_the_simulated_cooks_habits():
    main(TINY, "--data.videos 20 --data.gap 1 --train.epochs 8 --output_dir run")
    found = summary("run")["metrics"]
    assert found["val/top1"] > 0.5 > 2 * found["val/commonest_top1"]
