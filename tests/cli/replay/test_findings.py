"""What a replay finds in a step."""

import json
import math
import shutil
from pathlib import Path

import pytest
from PIL import Image
from torch.nn import functional as F

from tests import toy
from tests.cli.replay.replaying import EVERY_STEP, PLAIN, POISON, failed_run, planted, replay
from tests.recipes.images.photos import class_folders
from tests.support import (
    RELEASED_SCRIPT,
    ROOT,
    assert_equal,
    column,
    main,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

pytestmark = pytest.mark.slow


def test_a_poisoned_sample_comes_first_though_batchnorm_spreads_it(capsys):
    message = failed_run(write_recipe(POISON))
    step = summary("run")["diverged_at"]
    assert message.startswith(f"Step {step}:")
    assert message.endswith(f"trainlib replay run --step {step}")
    report = replay(draw=True)
    first, *others = report["samples"]
    assert report["step"] == step and report["logged_figures"]["met"]
    assert (first["index"], first["name"], first["loss"]) == (77, "n°77", None)
    losses = [sample["loss"] for sample in others]
    assert len(losses) == 15 and losses == sorted(losses, reverse=True)
    assert report["first_nonfinite"]["what"] == "input"
    assert weights("found", "batch")["x"][first["row"], 2].isnan()
    assert "n°77" in Path("found/report.json").read_text("utf-8")
    assert report["first_nonfinite"]["text"] in capsys.readouterr().out


MISSING_TARGETS = """
del on_epoch_before, on_epoch_after
def build_data():
    y = torch.randn(16, 3)
    y[:, 0], y[5], y[9, 1] = torch.nan, torch.nan, 1e30
    return {"train": torch.utils.data.TensorDataset(torch.randn(16, 2), y)}
def build_model(): return nn.Linear(2, 3)
def count_items(batch): return batch[1].isfinite().sum()
def compute_loss(model, batch):
    known = batch[1].isfinite()
    return (model(batch[0])[known] - batch[1][known]).square().mean()
"""


def test_a_nan_that_marks_a_missing_value_is_not_blamed():
    failed_run(write_recipe(MISSING_TARGETS), "--train.batch_size 16 --train.micro_batch_size 16")
    report = replay()
    faults = {sample["index"]: sample["fault"] for sample in report["samples"] if "fault" in sample}
    assert faults == {9: "its loss is inf"} and report["samples"][0]["index"] == 9
    assert report["first_nonfinite"]["what"] == "loss"


def test_a_mislabelled_image_is_found_by_its_file():
    class_folders("photos/train", 16), class_folders("photos/val", 1)
    shutil.move("photos/train/bus/test_3.png", "photos/train/train/really a büs.png")
    options = "--data.path photos --model.width 4 --optimizer.lr 0.01 --train.batch_size 16"
    length = "--train.epochs 5 --log.every 2 --output_dir run"
    main("--recipe", ROOT / "recipes/images", options, length)
    report = replay()
    first, second = report["samples"][:2]
    assert first["file"].endswith("really a büs.png") and first["loss"] > 3 * second["loss"]
    assert report["logged_figures"]["exact"] and report["first_nonfinite"] is None
    assert weights("found", "batch")["image"].shape == (16, 3, 8, 8)


def with_layer(forward):
    return f"""
class Odd(nn.Module):
    def forward(self, x):
        return {forward} if self.training and self.progress.step == 4 else x

def build_model(progress):
    Odd.progress = progress
    middle = nn.Sequential(nn.ReLU(inplace=True), Odd())
    return nn.Sequential(nn.Linear(6, 8), middle, nn.Linear(8, 3))
"""


@pytest.mark.parametrize("options", ["", "--train.compile aot_eager"])
def test_an_overflowing_layer_is_named(options):
    failed_run(write_recipe(with_layer("(x * 1e4).exp()")), options)
    report = replay()
    found = report["first_nonfinite"]
    assert (report["step"], found["what"], found["module"]) == (5, "output", "1.1")
    assert report["logged_figures"]["exact"]


def test_a_layer_whose_gradient_alone_is_not_finite_is_named():
    failed_run(write_recipe(with_layer("x.sqrt() + (x * 0).sqrt()")))
    found = replay()["first_nonfinite"]
    assert (found["what"], found["module"]) == ("gradient", "1.1") and "Sqrt" in found["text"]


def test_an_update_that_overflows_is_named():
    failed_run("--checkpoint.every 1 --optimizer.lr 1e39")
    assert summary("run")["diverged"] and summary("run")["diverged_at"] is None
    report = replay()
    assert (report["step"], report["first_nonfinite"]["what"]) == (1, "update")


def test_a_huge_sample_that_spoils_batchnorm_steps_before_the_next_save_is_found():
    message = failed_run(write_recipe(planted("points.x[77] = 1e30")))
    assert "1.running_var" in message and message.endswith("trainlib replay run")
    report = replay()
    assert report["step"] < 13 and report["samples"][0]["index"] == 77
    assert report["first_nonfinite"]["module"] == "1" and report["logged_figures"]["exact"]


def test_a_transformers_model_is_replayed_with_each_samples_tokens():
    Path("text.txt").write_text("".join(f"Line {n} has {n * n} words.\n" for n in range(300)))
    options = "--data.path text.txt --data.length 16 --train.batch_size 4 --train.max_steps 2"
    main("--recipe", ROOT / "recipes/language", options, "--log.every 1 --output_dir run")
    report = replay("--step 2")
    assert report["logged_figures"]["exact"] and report["error"] is None
    assert [sample["items"] for sample in report["samples"]] == [16] * 4


def test_each_network_of_a_gan_shows_the_gradient_of_its_own_update():
    options = "--train.max_steps 3 --output_dir run"
    main("--recipe", ROOT / "examples/gan_recipe.py", options)
    report = replay("--step 3")
    generator = [row["grad_norm"] for row in report["layers"] if "generator" in row["name"]]
    assert math.hypot(*generator) == pytest.approx(report["grad_norm"], rel=1e-5)
    assert report["logged_figures"]["exact"] and report["samples"][0]["index"] is None


def test_a_sample_that_raises_is_found_in_the_step_that_the_run_died_of():
    with pytest.raises(IndexError):
        train("run", write_recipe(planted("points.y[77] = 9")))
    report = replay()
    assert report["samples"][0]["index"] == 77 and "Target 9" in report["samples"][0]["fault"]
    assert ["fault" in sample for sample in report["samples"]].count(True) == 1
    assert "IndexError" in report["error"] and "compute_loss" in report["traceback"]


def test_an_error_that_the_replay_does_not_meet_is_named():
    code = "def analyze(model, data, folder):\n    raise MemoryError('no room')"
    with pytest.raises(MemoryError):
        train("run", write_recipe(code), "--analyze.every 5")
    report = replay()
    assert report["step"] == 5 and report["error"] is None
    assert "no room" in report["notes"][0]


def test_a_run_that_died_in_a_validation_gets_its_last_step():
    code = "def on_eval_before():\n    raise KeyError('lost')"
    with pytest.raises(KeyError):
        train("run", write_recipe(code))
    report = replay()
    assert report["step"] == 13 and "lost" in report["error"]


def test_losses_gradients_and_updates_are_those_of_plain_torch():
    options = "--optimizer.type SGD --optimizer.lr 0.5 --train.clip_grad_norm 0.01"
    train("run", PLAIN, EVERY_STEP, options, "--train.micro_batch_size 5 --train.max_steps 3")
    report, batch = replay("--step 3", draw=True), weights("found", "batch")
    before = weights("found", "weights-before")
    assert_equal(before, weights("run/checkpoints/step-00000002"))
    model = toy.build_model({"classes": 3}, dropout=0, norm=False)
    model.load_state_dict(before)
    losses = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
    losses.mean().backward()

    points = toy.build_data()["train"]
    for sample in report["samples"]:
        assert sample["name"] == f"n°{sample['index']}"
        assert sample["loss"] == pytest.approx(losses[sample["row"]].item(), rel=1e-5)
        noise = (batch["x"][sample["row"]] - points.x[sample["index"]]).abs().max()
        assert 0 < noise < 1
    whole = math.hypot(*(p.grad.norm() for p in model.parameters()))
    assert [layer["name"] for layer in report["layers"]] == ["0", "4"]
    for layer in report["layers"]:
        parameters = list(model[int(layer["name"])].parameters())
        gradient = math.hypot(*(p.grad.norm() for p in parameters))
        ratio = 0.5 * 0.01 * gradient / whole / math.hypot(*(p.detach().norm() for p in parameters))
        assert (layer["grad_norm"], layer["update_ratio"]) == pytest.approx((gradient, ratio), 1e-3)
    assert Image.open("found/layers.png").width > 500


def test_with_batchnorm_and_dropout_the_samples_losses_average_to_the_logged_one():
    train("run", "--log.every 1 --train.max_steps 3 --train.micro_batch_size 8")
    report = replay("--step 3")
    mean = sum(sample["loss"] for sample in report["samples"]) / 16
    assert mean == pytest.approx(column("run", "train/loss")[3], rel=1e-5) and not report["notes"]


SPIKE = """
def on_forward_before(batch, progress):
    if progress.step + 1 == 22:
        batch["x"][3] = -40 * batch["x"][3]
def build_model():
    return nn.Sequential(nn.Linear(6, 3))
"""


@pytest.mark.parametrize("every", [1, 5])
def test_the_worst_spike_is_found_also_inside_a_mean(every):
    train("run", write_recipe(SPIKE), f"--optimizer.lr 0.05 --log.every {every} --train.epochs 2")
    report = replay()
    assert (report["step"], report["samples"][0]["row"]) == (22, 3)
    assert weights("found", "batch")["x"][3].abs().max() > 20 and report["logged_figures"]["exact"]


AS_IN_FP16 = """accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=1)
    tl.start_console("""


def test_an_overflow_of_the_loss_scale_is_no_spike():
    script = RELEASED_SCRIPT.read_text().replace("cfg.train.precision", "'fp32'")
    script = script.replace("tl.start_console(", AS_IN_FP16)
    Path("fp16.py").write_text(script.replace("import trainlib", "import torch, trainlib"))
    options = "--optimizer.lr 0.05 --log.every 13 --train.epochs 2"
    train_forked("run", write_recipe(SPIKE), options, script="fp16.py")
    skipped = column("run", "train/skipped")
    assert skipped[26] > skipped[13] + 1
    assert replay()["step"] == 22
    report = replay("--step 1")
    assert report["first_nonfinite"]["what"] == "gradient" and "fp16" in report["notes"][-1]


def test_an_update_that_was_skipped_as_not_finite_is_the_worst_spike():
    train("run", write_recipe(POISON), "--train.on_nonfinite skip --train.epochs 1")
    report = replay()
    assert report["samples"][0]["index"] == 77 and report["logged_figures"]["exact"]
    assert [layer["update_norm"] for layer in report["layers"]] == [0, 0, 0]


SHAPES = {
    "tuple": (
        "lambda s: [torch.stack([e['x'] for e in s]), torch.stack([e['y'] for e in s])]",
        "batch",
    ),
    "lists": (
        "lambda s: ([e['x'] for e in s], [{'y': e['y']} for e in s])",
        "torch.stack(batch[0]), torch.stack([target['y'] for target in batch[1]])",
    ),
    "object": ("Pair", "batch.x, batch.y"),
}
OTHER_BATCH = """
del predict
class Pair:
    def __init__(self, samples):
        self.x, self.y = (torch.stack([each[key] for each in samples]) for key in "xy")
    def to(self, device):
        return self
def build_collate(split):
    return {}
def compute_loss(model, batch):
    x, y = {}
    return nn.functional.cross_entropy(model(x), y)
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_of_any_shape_is_taken_apart(shape):
    failed_run(write_recipe(POISON + OTHER_BATCH.format(*SHAPES[shape])))
    first, *others = replay()["samples"]
    assert first["index"] == 77 and first["cause"] == "input"
    assert len({sample["loss"] for sample in others}) == 15 and weights("found", "batch")


def test_counted_items_and_weighted_draws():
    code = (
        planted("points.sample_weights = (torch.arange(203) < 9).float()")
        + """
def count_items(batch):
    return (batch["y"] != 1).sum()
def compute_loss(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"], ignore_index=1)
"""
    )
    train("run", write_recipe(code), "--log.every 1 --train.max_steps 16")
    samples, labels = replay("--step 15")["samples"], toy.build_data()["train"].y
    assert all(s["index"] < 9 and s["name"] == f"n°{s['index']}" for s in samples)
    losses = [s["loss"] for s in samples if labels[s["index"]] != 1]
    assert [s["loss"] for s in samples] == losses + [None] * (16 - len(losses)) != losses
    assert sum(losses) / len(losses) == pytest.approx(column("run", "train/loss")[15], rel=1e-5)


JOINT = """
del compute_loss
def compute_features(model, batch):
    return {"z": model(batch["x"])}
def compute_joint_loss(model, features):
    return (features["z"] @ features["z"].T).logsumexp(1).mean()
"""


def test_a_joint_loss_says_so_and_gives_the_rest():
    failed_run(write_recipe(POISON + JOINT), "--train.micro_batch_size 4")
    report = replay()
    assert "joint loss" in report["notes"][0] and len(report["layers"]) == 3
    assert report["samples"][0]["index"] == 77 and report["first_nonfinite"]["what"] == "input"
    assert [sample["loss"] for sample in report["samples"]] == [None] * 16


def test_a_loss_that_couples_its_samples_gets_a_note():
    code = "def compute_loss(model, batch):\n    return model(batch['x']).logsumexp(0).mean()"
    train("run", write_recipe(code), "--train.max_steps 2")
    assert "couples its samples" in replay("--step 2")["notes"][0]


DROPPING = """
def build_collate(split):
    return lambda samples: torch.utils.data.default_collate(
        [each for each in samples if each["id"] != "n°1"]
    )
"""


def test_no_sample_gets_a_wrong_index_when_the_collate_function_drops_one():
    options = "--train.shuffle false --train.micro_batch_size 8 --train.max_steps 1"
    train("run", write_recipe(DROPPING), options)
    report = replay("--step 1")
    found = {sample["name"]: sample["index"] for sample in report["samples"]}
    assert found == {f"n°{n}": n if n >= 8 else None for n in range(16) if n != 1}
    assert "collate" in report["notes"][0]


def test_a_stream_has_no_indices_and_gives_the_rest():
    code = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        points = Points(203, 1, 0.1)
        points.x[77] = float("inf")
        return (points[index] for index in range(203))
def build_data():
    return {"train": Stream()}
"""
    failed_run(write_recipe(code), "--train.max_steps 9 --checkpoint.every 3 --log.every 1")
    report = replay()
    first = report["samples"][0]
    assert (report["step"], first["index"], first["row"], first["name"]) == (5, None, 13, "n°77")
    assert "stream" in json.dumps(report["notes"]) and report["logged_figures"]["exact"]
