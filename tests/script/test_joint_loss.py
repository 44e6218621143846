"""A loss over the whole batch equals a plain full-batch loop, on any layout."""

import json
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.plain import SGD, load, plain_loop, write
from tests.support import (
    FSDP,
    assert_same_run,
    column,
    edit_script,
    summary,
    train,
    train_forked,
    weights,
)

pytestmark = pytest.mark.slow

VARIANTS = Path(__file__).with_name("variants")
CONTRASTIVE = (VARIANTS / "contrastive.py").read_text()
JOINT = CONTRASTIVE + "del compute_loss\n"
PLAIN = """
def compute_loss(model, batch):
    return compute_joint_loss(model, compute_features(model, batch))["loss"]
"""


def assert_close_to(model, folder):
    torch.testing.assert_close(weights(folder), dict(model.state_dict()))


@pytest.mark.parametrize("processes", [1, 2, 3])
@pytest.mark.parametrize("micro", ["null", "3"])
def test_the_weights_and_the_validation_are_those_of_a_plain_loop(processes, micro):
    model, recipe = plain_loop(CONTRASTIVE + PLAIN, clip=1.0), load(CONTRASTIVE + PLAIN)
    options = f"--train.micro_batch_size {micro} --train.clip_grad_norm 1"
    train_forked("run", write(JOINT), SGD, options, processes=processes)
    assert_close_to(model, "run")
    batches = list(torch.utils.data.DataLoader(recipe.build_data()["val"], 16))
    loss = sum(recipe.compute_loss(model, batch).item() * len(batch[0]) for batch in batches) / 37
    assert summary("run")["metrics"]["val/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ("", {"processes": 2, **FSDP}),
        ("--train.compile aot_eager", {"processes": 2}),
    ],
    ids=["FSDP", "compiled"],
)
def test_so_they_are_in_other_ways_to_train(options, how):
    train_forked("run", write(JOINT), SGD, "--train.micro_batch_size 5", options, **how)
    assert_close_to(plain_loop(CONTRASTIVE + PLAIN), "run")


def test_micro_batches_without_items_still_give_their_negatives():
    code = JOINT + "def count_items(batch):\n    return (batch[0][:, 0] > -0.3).sum()"
    train_forked("run", write(code), SGD, "--train.micro_batch_size 2", processes=2)
    assert_close_to(plain_loop(CONTRASTIVE + PLAIN), "run")


def test_a_loss_scale_changes_nothing():
    line = "    data, progress = "
    scaler = "    accelerator.scaler = torch.amp.GradScaler('cpu', init_scale=256.0)\n"
    script = edit_script({line: scaler + line})
    train_forked("run", write(JOINT), SGD, "--train.micro_batch_size 3", script=script)
    assert_close_to(plain_loop(CONTRASTIVE + PLAIN), "run")


def test_an_edited_step_reaches_the_data_of_both_passes_and_adds_its_own_term():
    line = "            step.backward(result)"
    term = "            own = step.model['a'](data[0]).square().mean()\n"
    term += "            result['loss'] = 2 * result['loss'] + own\n"
    changes = {
        "            with step.autocast():": "            data[0].add_(1)\n            if 1:"
    }
    script = edit_script(changes | {line: term + line})
    train_forked("run", write(JOINT), SGD, "--train.micro_batch_size 3", script=script, processes=2)
    plain = PLAIN.replace("    return", "    batch[0].add_(1)\n    return 2 *").rstrip()
    assert_close_to(
        plain_loop(CONTRASTIVE + plain + " + model['a'](batch[0]).square().mean()"), "run"
    )


NOISY = """
_build, PASSES = build_model, []
def build_model():
    model = _build()
    spectral = nn.utils.parametrizations.spectral_norm(model["a"])
    model["a"] = nn.Sequential(spectral, nn.BatchNorm1d(6), nn.Dropout(0.5))
    model["head"] = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(0.1))
    return model
"""


def test_draws_and_buffers_are_those_of_one_pass_for_each_micro_batch():
    """Against a single graph over the same micro-batches, with the same seeds."""
    whole = """
from trainlib.seeding import derive_seed, seed_generators
def train_step(model, batch, optimizer, progress):
    seed, first = derive_seed(derive_seed(0, "train"), "train"), 4 * progress.step
    parts = []
    for number, part in enumerate(zip(batch[0].split(4), batch[1].split(4))):
        seed_generators(derive_seed(seed, "forward/0", first + number))
        parts.append(compute_features(model, part))
    seed_generators(derive_seed(seed, "joint/0", first))
    optimizer.zero_grad()
    features = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    compute_joint_loss(model, features)["loss"].backward()
    optimizer.step()
    return {}
"""
    train_forked("whole", write(JOINT + NOISY + whole), SGD)
    train_forked("run", write(JOINT + NOISY), SGD, "--train.micro_batch_size 4")
    torch.testing.assert_close(weights("run"), weights("whole"), atol=1e-4, rtol=1e-4)
    counts = [weights("run")[f"{name}.num_batches_tracked"] for name in ("a.1", "head.0")]
    assert counts == [3 * 13, 3 * 4]


def test_a_killed_run_resumes_exactly():
    options = [write(JOINT + NOISY), "--train.micro_batch_size 4"]
    train_forked("run", *options, processes=2, fault="SIGKILL step 6")
    for folder in ("run", "whole"):
        train_forked(folder, *options, processes=2)
    assert_same_run("run", "whole")


@pytest.mark.parametrize(
    ("processes", "micro", "expected"),
    [(1, 16, [True]), (2, 8, [True]), (2, 4, [False, False, True, True])],
)
def test_there_is_a_second_pass_only_for_several_micro_batches(processes, micro, expected):
    code = """
_features, SEEN = compute_features, []
def compute_features(model, batch):
    if model.training: SEEN.append(torch.is_grad_enabled())
    return _features(model, batch)
def on_step_before(): SEEN.clear()  # The check at the start has made passes of its own.
def on_run_after(): __import__("json").dump(SEEN, open("seen", "w"))
"""
    options = f"--train.micro_batch_size {micro} --train.max_steps 1"
    train_forked("run", write(JOINT + code), options, processes=processes)
    assert json.loads(Path("seen").read_text()) == expected


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("del compute_joint_loss", r"has no compute_joint_loss\(model, features\)"),
        ("def compute_features(model, batch): return batch[0]", "must return a mapping"),
        ("def compute_features(model, batch): return {'t': model.scale}", "'t' must have an entry"),
        (
            "def compute_features(model, batch): return {'a': batch[0] @ batch[0].T}",
            "'a' must have the same shape",
        ),
        (
            "_f, G = compute_features, torch.Generator()\ndef compute_features(model, batch):\n"
            "    return _f(model, [x + torch.randn(x.shape, generator=G) for x in batch])",
            "came out differently",
        ),
    ],
)
def test_mistakes_are_named(code, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write(JOINT + code), "--train.micro_batch_size 5")


CENTRE = """
_build = build_model
def build_model():
    model = _build()
    model.register_buffer("centre", torch.zeros(1))
    return model

def compute_loss(model, batch):
    y = model(batch[0])
    return {"loss": (y - model.centre - batch[1]).square().mean(), "y": y, "other": torch.ones(99)}

def on_step_after(model, outputs, log):
    weights = torch.linspace(0, 1, len(outputs["y"]))[:, None]  # The order counts.
    model.centre.lerp_((weights * outputs["y"]).mean(0), 0.5)
    log({"centre": model.centre}, samples=len(outputs["y"]))
"""


@pytest.mark.parametrize(("processes", "micro"), [(1, 5), (3, 5), (3, "null")])
def test_state_that_follows_the_batchs_outputs_is_alike_on_any_layout(processes, micro):
    recipe = load(CENTRE)
    model, data = recipe.build_model(), recipe.build_data()["train"]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in 3 * list(torch.utils.data.DataLoader(data, 16)):
        optimizer.zero_grad()
        (result := recipe.compute_loss(model, batch))["loss"].backward()
        optimizer.step()
        recipe.on_step_after(model, {"y": result["y"].detach()}, lambda *_, **__: None)
    train_forked(
        "run", write(CENTRE), SGD, f"--train.micro_batch_size {micro}", processes=processes
    )
    assert_close_to(model, "run")
    assert list(column("run", "samples").values()) == [16, 16, 16, 8] * 3
    assert column("run", "centre")[12] == pytest.approx(model.centre.item(), rel=1e-4)


def test_the_outputs_of_a_joint_loss_are_its_features_and_its_own():
    code = "def on_step_after(outputs, batch):\n"
    code += "    assert {k: len(v) for k, v in outputs.items()} == "
    code += "dict.fromkeys(['a', 'b', 'odd', 'hits'], batch.samples)"
    train_forked("run", write(JOINT + code), "--train.micro_batch_size 3", processes=2)
    assert summary("run")["step"] == 12


def test_outputs_are_gathered_only_for_a_hook_that_names_them():
    code = CENTRE + "def on_step_after(**all):\n    assert all['outputs'] is None"
    assert summary(train("run", write(code)))["step"] == 12


@pytest.mark.parametrize("how", [{}, {"processes": 3}, {"processes": 2, **FSDP}], ids=str)
def test_a_feature_that_the_loss_leaves_out_gets_no_gradient(how):
    code = """
_build, _features = build_model, compute_features
def build_model():
    model = _build()
    model["spare"] = nn.Linear(8, 2)
    return model
def compute_features(model, batch):
    return _features(model, batch) | {"spare": model["spare"](batch[0])}
"""
    options = "--train.micro_batch_size 4 --optimizer.weight_decay 0.1"
    train_forked("run", write(JOINT + code), SGD, options, **how)

    def decaying(model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)

    assert_close_to(plain_loop(CONTRASTIVE + code + PLAIN, decaying), "run")


def with_b_as(expression):
    code = "_features = compute_features\ndef compute_features(model, batch):\n"
    code += "    features = _features(model, batch)\n"
    return code + f"    return features | {{'b': {expression}}}\n"


def test_a_list_of_features_whose_gradients_would_be_lost_is_refused():
    code = with_b_as("list(features['b']) if model.training else features['b']")
    with pytest.raises(tl.UserError, match="must be one tensor and not a list"):
        train("run", write(JOINT + code), "--train.micro_batch_size 5")


def test_a_feature_that_needs_gradients_in_only_some_micro_batches_is_refused():
    code = with_b_as("features['b'] if len(batch[0]) < 5 else features['b'].detach()")
    code += "loss_per_micro_batch = True  # So that the step meets it, and not the launch."
    with pytest.raises(tl.UserError, match="in some micro-batches"):
        train("run", write(JOINT + code), "--train.micro_batch_size 5")


def test_a_queue_that_the_loss_updates_moves_once_a_step_also_beside_fillers():
    code = """
_build, _loss = build_model, compute_joint_loss
def build_model():
    model = _build()
    model.register_buffer("queue", torch.zeros(6))
    return model
def compute_joint_loss(model, features):
    result = _loss(model, features | {"b": features["b"] * (1 + model.queue)})
    if model.training: model.queue.lerp_(features["a"].detach().mean(0), 0.5)
    return result
"""
    train_forked("run", write(JOINT + code), SGD, "--train.micro_batch_size 3", processes=2)
    assert_close_to(plain_loop(CONTRASTIVE + code + PLAIN), "run")


def test_outputs_are_in_fp32_and_include_micro_batches_without_items():
    code = "def on_step_after(outputs): assert outputs['a'].dtype == torch.float32"
    train_forked("joint", write(JOINT + code), "--train.precision bf16")
    code = CENTRE + "def count_items(batch): return len(batch[0]) * (len(batch[0]) == 5)"
    train("run", write(code), "--train.micro_batch_size 5")
    assert list(column("run", "samples").values()) == [16, 16, 16, 8] * 3
