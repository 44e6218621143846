"""train.py gives the result of a plain loop, however the run is split or watched."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import trainlib as tl
from tests import toy
from tests.support import (
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    history,
    main,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

PLAIN = "--data.noise 0 --model.dropout 0 --model.norm false"
COSINE = "--scheduler.type cosine --optimizer.lr 0.02"


def test_a_run_equals_a_plain_torch_loop():
    recipe = write_recipe("del on_epoch_before, on_epoch_after")
    options = (
        "--train.shuffle false --train.clip_grad_norm 0.5 --train.ema_decay 0.9 --data.noise 0"
    )
    train(
        "run",
        recipe,
        COSINE,
        options,
        "--model.dropout 0 --checkpoint.at_start --checkpoint.keep null",
    )

    model, data = toy.build_model({"classes": 3}, dropout=0), toy.build_data()["train"]
    model.load_state_dict(weights("run/checkpoints/step-00000000"))
    average = {
        name: value.clone()
        for name, value in model.state_dict().items()
        if value.is_floating_point()
    }
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step, indices in enumerate(torch.arange(203).split(16) * 3):
        optimizer.param_groups[0]["lr"] = 0.02 * ((1 + math.cos(math.pi * (step / 39))) / 2)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(data.x[indices]), data.y[indices]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        for name in average:
            average[name].lerp_(model.state_dict()[name], (1 - 0.9) / (1 - 0.9 ** (step + 1)))
    assert_equal(weights("run/checkpoints/step-00000039"), dict(model.state_dict()))
    assert_equal(weights("run"), model.state_dict() | average)

    model.load_state_dict(weights("run"))
    val = toy.build_data()["val"]
    accuracy = (model.eval()(val.x).argmax(1) == val.y).float().mean().item()
    assert summary("run")["metrics"]["val/accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "option"),
    [(2, ""), (3, ""), (1, "--train.micro_batch_size 4"), (2, "--train.micro_batch_size 5")],
)
def test_any_split_of_the_batch_gives_the_same_weights_and_rates(processes, option):
    train("one", PLAIN, COSINE, "--log.every 1")
    train_forked("split", PLAIN, COSINE, "--log.every 1", option, processes=processes)
    torch.testing.assert_close(weights("split"), weights("one"))
    assert column("split", "lr") == column("one", "lr") and len(column("one", "lr")) == 39
    for name in ("train/loss", "train_epoch/accuracy", "val/loss"):
        assert column("split", name) == pytest.approx(column("one", name), abs=1e-5)


@pytest.mark.slow
def test_with_micro_batch_size_set_processes_agree_on_random_draws_even_across_a_resume():
    options = "--train.micro_batch_size 4 --model.norm false"
    train("one", options)
    train_forked("mixed", options, "--checkpoint.every 1", fault="SIGKILL train 70")
    _, output = train_forked("mixed", options, processes=2)
    assert "Resuming at step 17" in output and output.count("status") == 1
    torch.testing.assert_close(weights("mixed"), weights("one"))


@pytest.mark.parametrize(
    "option",
    [
        "--train.num_workers 2",
        "--log.every 1 --log.timing --log.profile",
        "--eval.every 2 --eval.batch_size 5",
        "--checkpoint.every 3",
        "--analyze.every 4 --analyze.at_start",
    ],
)
def test_watching_a_run_does_not_change_it(option):
    recipe = write_recipe(
        "def analyze(model, data, folder):\n    model(torch.randn(5, 6)).sum().backward()\n"
    )
    train("usual", recipe, "--train.ema_decay 0.9")
    assert_equal(weights(train("other", recipe, "--train.ema_decay 0.9", option)), weights("usual"))


@pytest.mark.slow
def test_compiling_gives_the_same_run():
    torch.testing.assert_close(
        weights(train("compiled", "--train.compile aot_eager")), weights(train("eager"))
    )
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"]


def test_bf16_trains_and_differs_from_fp32():
    half, full = (
        summary(train(p, f"--train.precision {p}"))["metrics"]["val/loss"] for p in ("bf16", "fp32")
    )
    assert half != full and half == pytest.approx(full, abs=0.02)


def test_fp16_scales_skips_and_resumes_exactly(monkeypatch):
    build = tl.build_accelerator

    def as_on_a_gpu(**options):
        accelerator = build(**options | {"precision": "fp32"})
        accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=6)
        return accelerator

    monkeypatch.setattr("trainlib.run.launch.build_accelerator", as_on_a_gpu)
    train("whole", "--train.precision fp16")
    assert column("whole", "train/skipped")[39] > column("whole", "train/skipped")[13] > 0
    train("parts", "--train.precision fp16 --resume whole/checkpoints/step-00000013")
    assert_same_run("parts", "whole")


def test_config_yaml_repeats_the_run():
    train("run", COSINE, "--seed 4")
    main("--config run/config.yaml --output_dir again")
    assert_same_run("again", "run")
    assert history(train("other", COSINE, "--seed 5")) != history("run")


def test_three_functions_with_generated_data_and_no_validation_train_and_resume(capsys):
    Path("my task.py").write_text(
        "import torch, trainlib\n"
        "def build_data(): return {'train': trainlib.GeneratedData(lambda n: "
        "torch.randn(n, 1), batches=5)}\n"
        "def build_model(): return torch.nn.Linear(1, 1)\n"
        "def compute_loss(model, batch): return (model(batch) - 2 * batch) ** 2\n"
    )
    options = ("--recipe", Path("my task.py"), "--optimizer.lr 0.1")
    main(*options)
    assert summary("runs/my task")["step"] == 50 and "not validating" in capsys.readouterr().out
    assert weights("runs/my task")["weight"].item() == pytest.approx(2, abs=0.2)
    main(*options, "--output_dir rest --resume", Path("runs/my task/checkpoints/step-00000040"))
    assert_equal(weights("rest"), weights("runs/my task"))


def test_the_step_decay_config_has_di_engines_schedule():
    settings = yaml.safe_load((ROOT / "configs/step_decay.yaml").read_text())
    Path("toy.json").write_text(
        json.dumps({key: settings[key] for key in ("optimizer", "scheduler")})
    )
    train("run", "--config toy.json --train.epochs 10")
    rates = [column("run", "lr")[13 * epoch] for epoch in range(1, 11)]
    assert rates == pytest.approx([0.01] * 2 + [0.1] * 2 + [0.01] * 4 + [0.001] * 2)


def test_workers_see_the_progress_of_the_batch_that_they_make():
    recipe = write_recipe(
        "def build_collate(split, progress):\n"
        "    def collate(samples):\n"
        "        batch = torch.utils.data.default_collate(samples)\n"
        "        return batch | {'x': batch['x'] + 0.1 * progress.epoch + 0.01 * progress.step}\n"
        "    return collate\n"
    )
    assert_same_run(train("helped", recipe, "--train.num_workers 2"), train("alone", recipe))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_a_run_compiled_by_inductor_resumes_exactly():
    loss = "def compute_loss(model, b): return nn.functional.cross_entropy(model(b['x']), b['y'])"
    options = f"{write_recipe(loss)} --train.compile true --train.epochs 2"
    torch.compiler.reset()
    train("whole", options)
    torch.compiler.reset()  # As in a new process, which has not yet seen the short last batch.
    assert_same_run(train("rest", options, "--resume whole/checkpoints/step-00000013"), "whole")
