"""Metrics that stream, further splits, validation with no loss, and what hooks log."""

import pytest
import torch

import trainlib as tl
from tests import toy
from tests.support import (
    FSDP,
    assert_equal,
    assert_same_run,
    column,
    history,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

STREAMED = """
from torchmetrics import MeanSquaredError, SumMetric
SEEN = SumMetric()
def on_eval_before(): SEEN.reset()
def on_eval_step_after(batch): SEEN.update(len(batch["y"]))
"""
IN_THE_HOOK = "def on_eval_after(metrics): metrics['seen'] = SEEN.compute()\n"
FRESH = """
def compute_metrics(means, outputs):
    count = SumMetric()
    count.update(torch.ones(len(outputs["class"])))
    return {"predicted": count.compute()} | streamed()
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize(
    "code",
    [
        IN_THE_HOOK + FRESH + "streamed = dict",
        FRESH + "streamed = lambda: {'seen': SEEN.compute()}",
        FRESH.replace("count = SumMetric()", "count.reset()")
        + "count, streamed = SumMetric(), lambda: {'seen': SEEN.compute()}",
    ],
    ids=["in the hook", "in compute_metrics", "beside one that is used again"],
)
def test_torchmetrics_count_each_sample_once_and_choose_the_best(processes, code):
    options = "--eval.batch_size 4 --eval.metric seen --eval.goal max --train.epochs 2"
    train_forked("run", write_recipe(STREAMED + code), options, processes=processes)
    assert column("run", "val/seen") == column("run", "val/predicted") == {13: 37, 26: 37}
    assert summary("run")["best"]["value"] == 37


@pytest.mark.slow
def test_a_metric_that_only_compute_metrics_feeds_does_not_wait_for_the_others():
    code = "from torchmetrics import SumMetric\n" + FRESH + "streamed = dict"
    train_forked("run", write_recipe(code), "--train.epochs 1", processes=2)
    assert summary("run")["metrics"]["val/predicted"] == 37


@pytest.mark.slow
def test_they_do_under_fsdp_too():
    options = "--eval.batch_size 4 --eval.metric seen --eval.goal max --train.epochs 1"
    train_forked("run", write_recipe(STREAMED + IN_THE_HOOK), options, processes=2, **FSDP)
    assert summary("run")["best"]["value"] == 37


SPLITS = """
_build = build_data
def build_data(): return _build() | {"test": Points(11, 3, 0.0)}
def on_eval_after(metrics, split, log):
    metrics["letters"] = len(split)
    log({f"scored/{split}": 1})
"""


def test_extra_splits_are_logged_and_pick_nothing():
    train("run", recipe := write_recipe(SPLITS), "--eval.extra_splits test,train")
    train("plain", recipe)
    assert summary("run")["best"] == summary("plain")["best"]
    assert_equal(weights("run"), weights("plain"))
    assert column("run", "train/loss") == column("plain", "train/loss")
    letters = [column("run", f"{split}/letters")[39] for split in ("val", "test", "train_eval")]
    assert letters == [3, 4, 5]

    model, points = toy.build_model({"classes": 3}).eval(), toy.Points(11, 3, 0.0)
    model.load_state_dict(weights("run"))
    loss = torch.nn.functional.cross_entropy(model(points.x), points.y)
    assert column("run", "test/loss")[39] == pytest.approx(loss.item())


def test_a_stop_between_the_splits_logs_nothing_twice():
    options = [write_recipe(SPLITS), "--eval.extra_splits test"]
    train_forked("run", *options, fault="SIGTERM val 4")
    assert summary("run")["step"] == 13
    assert_same_run(train("run", *options), train("whole", *options))
    assert sum("scored/test" in row for row in history("run")) == 3


def test_an_extra_split_that_is_not_there_is_named():
    with pytest.raises(tl.UserError, match="no 'tset' split. Did you mean 'test'"):
        train("run", write_recipe(SPLITS), "--eval.extra_splits tset")


@pytest.mark.parametrize("nothing", ["None", "{}", "[{'boxes': batch['x']}]"])
def test_a_validation_needs_no_loss(nothing):
    code = "_loss = compute_loss\ndef compute_loss(model, batch):\n"
    code += f"    return _loss(model, batch) if model.training else {nothing}\n"
    code += "def compute_metrics(means, outputs): return {'found': len(outputs['class'])}"
    with pytest.raises(tl.UserError, match="'loss' is not among the results.*found"):
        train("run", recipe := write_recipe(code))
    train("run", recipe, "--eval.metric found --eval.goal max")
    assert summary("run")["metrics"] == {"val/found": 37}


@pytest.mark.parametrize(
    ("call", "message"), [("step=1", "has its 'step' already"), ("a=[1, 2]", "'a' is not one")]
)
def test_what_cannot_be_logged_is_named(call, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write_recipe(f"def on_step_after(log): log({call})"))


def test_items_a_second_are_those_of_all_processes():
    recipe = write_recipe("def count_items(batch): return 7 * len(batch['y'])")
    _, output = train_forked("run", recipe, processes=2)
    rows = [row for row in tl.read_history("run") if "time/step" in row]
    ratios = [row["time/items_per_second"] / row["time/samples_per_second"] for row in rows]
    assert ratios == pytest.approx([7] * 10) and "items/s" in output


def test_data_seed_holds_the_split_while_the_seed_varies():
    recipe = write_recipe(
        "def build_data():\n"
        "    seed = random.randrange(10**6)\n"
        "    return {'train': Points(16, seed, 0.1), 'val': Points(8, seed + 1, 0.0)}\n"
        "def describe(data): return {'classes': 3, 'first': data['val'].x[0, 0].item()}"
    )
    options = {"a": "--seed 1", "b": "--seed 2 --data_seed 1", "c": "--seed 2"}
    a, b, c = (tl.read_info(train(name, recipe, each))["first"] for name, each in options.items())
    assert a == b != c and not torch.equal(weights("a")["0.weight"], weights("b")["0.weight"])


def test_a_streamed_metric_that_fails_while_it_is_empty_can_choose_the_best():
    code = "SEEN = []\ndef on_eval_step_after(batch): SEEN.append(batch['y'])\n"
    code += "def compute_metrics(means, outputs): return {'seen': len(torch.cat(SEEN))}"
    train("run", write_recipe(code), "--eval.metric seen --eval.goal max --train.epochs 1")
    assert summary("run")["best"]["value"] == 37
