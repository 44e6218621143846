"""train.py as a whole."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainlib as tl
from tests import toy
from tests.support import (
    ROOT,
    TOY,
    assert_equal,
    assert_same_run,
    column,
    history,
    main,
    snapshot,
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
            average[name].lerp_(model.state_dict()[name], 1 - 0.9)
    assert_equal(weights("run/checkpoints/step-00000039"), dict(model.state_dict()))
    assert_equal(weights("run"), model.state_dict() | average)

    model.load_state_dict(weights("run"))
    val = toy.build_data()["val"]
    accuracy = (model.eval()(val.x).argmax(1) == val.y).float().mean().item()
    assert summary("run")["metrics"]["val/accuracy"] == pytest.approx(accuracy)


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

    monkeypatch.setattr(tl, "build_accelerator", as_on_a_gpu)
    train("whole", "--train.precision fp16")
    assert column("whole", "train/skipped")[39] > column("whole", "train/skipped")[13] > 0
    train("parts", "--train.precision fp16 --resume whole/checkpoints/step-00000013")
    assert_same_run("parts", "whole")


def test_the_run_folder_and_the_console(capsys):
    train(
        "run", "--log.every 50 --checkpoint.every 5ep --optimizer.paramwise_options.bias_lr_mult 2"
    )
    shown, log = capsys.readouterr().out, Path("run/train.log").read_text()
    entries = {
        "config.yaml",
        "train.log",
        "metrics.jsonl",
        "tensorboard",
        "summary.json",
        "checkpoints",
    }
    assert {p.name for p in Path("run").glob("[!.]*")} == entries | {
        "model.safetensors",
        "best.safetensors",
    }
    assert [p.name for p in Path("run/checkpoints").iterdir()] == ["step-00000039"]
    assert column("run", "lr/bias") == {13: 2e-3, 26: 2e-3, 39: 2e-3}
    assert column("run", "epoch") == {13: 1, 26: 2, 39: 3}
    assert column("run", "train_epoch/fit") == column("run", "train/loss")
    for fact in (
        "cpu (1 thread), 1 process, fp32",
        "179 parameters",
        "bias: 3 parameters, lr 0.002",
        "16 in 1 micro-batch",
    ):
        assert fact in shown
    assert all(line in log for line in shown.splitlines()) and "\r" not in shown
    assert "BatchNorm1d(16" in log and "batch_size: 16" in log
    assert {"torch", "trainlib"} <= set(summary("run")["versions"]) and "--recipe" in summary(
        "run"
    )["command"]
    assert tl.read_info("run") == {"classes": 3}
    board = EventAccumulator("run/tensorboard").Reload()
    assert {e.step: e.value for e in board.Scalars("val/loss")} == pytest.approx(
        column("run", "val/loss")
    )


def test_config_yaml_repeats_the_run():
    train("run", COSINE, "--seed 4")
    main("--config run/config.yaml --output_dir again")
    assert_same_run("again", "run")
    assert history(train("other", COSINE, "--seed 5")) != history("run")


def test_the_log_level_quiets_the_console(capsys):
    assert summary(train("run", "--log.level warning"))["step"] == 39
    assert capsys.readouterr().out == ""


def scripted(*scores):
    """A recipe whose validations, one an epoch, score as told."""
    code = "def compute_metrics(means, outputs, progress):\n"
    code += f"    return {{'score': {scores}[progress.epoch - 1]}}\n"
    return write_recipe(code) + " --eval.metric score --eval.goal max"


def test_early_stopping_keeps_the_best_weights():
    train("run", scripted(0.2, 0.9, 0.9, 0.5, 1.0), "--train.epochs 5 --eval.patience 2")
    assert summary("run")["step"] == 52 and summary("run")["stopped_early"]
    assert (summary("run")["best"]["step"], summary("run")["best"]["value"]) == (26, 0.9)
    assert_equal(weights("run", "best"), weights("run/checkpoints/step-00000026"))
    assert_equal(weights("run"), weights("run/checkpoints/step-00000052"))


def test_the_best_survives_a_resume():
    train("run", scripted(0.9, 0.5), "--train.epochs 1")
    first = weights("run")
    train("run", scripted(0.9, 0.5), "--train.epochs 2 --resume latest")
    assert (summary("run")["best"]["value"], summary("run")["metrics"]["val/score"]) == (0.9, 0.5)
    assert_equal(weights("run", "best"), first)


def test_the_plateau_schedule_follows_the_metric():
    train("run", scripted(0.9, 0.5, 1.0), "--scheduler.type plateau --scheduler.patience 0")
    assert [column("run", "lr")[step] for step in (26, 30, 39)] == pytest.approx([1e-3, 1e-4, 1e-4])


def test_max_steps_ends_mid_epoch_with_a_validation_and_a_checkpoint():
    train("run", "--train.max_steps 17")
    assert list(column("run", "val/loss")) == [13, 17] and max(column("run", "train/loss")) == 17
    assert_equal(weights("run"), weights("run/checkpoints/step-00000017"))


def test_eval_and_predict_write_their_file_and_nothing_else():
    train("run")
    before = snapshot("run")
    main("--mode eval --output_dir run --eval.weights last")
    train_forked("run", "--mode predict --eval.batch_size 4", processes=2)
    new = {
        str(name): content
        for name, content in snapshot("run").items()
        if before.get(name) != content
    }
    assert set(new) == {"eval-val.json", "predictions-val.jsonl"}
    assert json.loads(new["eval-val.json"])["metrics"] == summary("run")["metrics"]
    rows = [json.loads(line) for line in new["predictions-val.jsonl"].splitlines()]
    assert [row["id"] for row in rows] == [f"n°{i}" for i in range(37)]
    right = sum(
        row["class"] == y for row, y in zip(rows, toy.build_data()["val"].y.tolist(), strict=True)
    )
    assert right / 37 == pytest.approx(summary("run")["best"]["metrics"]["val/accuracy"])
    assert "n°0" in new["predictions-val.jsonl"].decode()


def test_analysis_and_export_get_their_own_folders_and_the_average():
    recipe = write_recipe(
        "from PIL import Image\n"
        "def analyze(model, data, folder, progress):\n"
        "    Image.new('RGB', (4, 3)).save(folder / 'map.png')\n"
        "    torch.save((progress.step, model.state_dict()), folder / 'seen.pt')\n"
        "def export(model, folder):\n"
        "    torch.save(model.state_dict(), folder / 'weights.pt')\n"
    )
    train(
        "run",
        recipe,
        "--analyze.every 2ep --analyze.at_start --train.ema_decay 0.5 --eval.goal max",
    )
    seen = [torch.load(file) for file in sorted(Path("run/analysis").glob("*/seen.pt"))]
    assert [step for step, _ in seen] == [0, 26, 39] and summary("run")["best"]["step"] == 13
    assert_equal(dict(seen[-1][1]), weights("run"))
    assert_equal(dict(torch.load("run/export/weights.pt")), weights("run", "best"))
    assert [
        e.step for e in EventAccumulator("run/tensorboard").Reload().Images("analysis/map")
    ] == [0, 26, 39]


def test_phases_are_timed_only_on_request_and_a_trace_is_written():
    def timings(folder):
        return {
            name: value
            for row in tl.read_history(folder)
            for name, value in row.items()
            if "time/" in name
        }

    always = {"time/data", "time/step", "time/samples_per_second", "time/eval"}
    assert set(timings(train("quick"))) == always
    slow = (
        "class Slow(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: x.clone())\n"
        "    backward = staticmethod(lambda ctx, g: time.sleep(0.1 * "
        "int(os.environ['RANK'])) or g)\n"
        "def compute_loss(model, batch):\n    return Slow.apply(model(batch['x']).mean())\n"
    )
    train_forked(
        "timed", write_recipe(slow), "--log.timing --log.profile --train.max_steps 8", processes=2
    )
    found = timings("timed")
    phases = [found.pop(f"time/{name}") for name in ("sync", "forward", "backward", "optimizer")]
    assert set(found) == always and min(phases) > 0 and sum(phases) <= found["time/step"]
    assert phases[0] == max(phases)  # Process 0 waits for the other's sleep in its sync.
    events = json.loads(Path("timed/profile.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("Optimizer.step") for event in events) == 5


def test_other_trackers_get_the_same_rows():
    Path("spy.py").write_text(
        "from accelerate.tracking import GeneralTracker\nrows = []\n"
        "class Spy(GeneralTracker):\n"
        "    name, requires_logging_directory, tracker = 'spy', False, None\n"
        "    def store_init_configuration(self, values): rows.append(values)\n"
        "    def log(self, values, step): rows.append({'step': step, **values})\n"
    )
    train("run", write_recipe(""), "--log.trackers spy.Spy")
    import spy

    assert spy.rows[0]["optimizer.lr"] == 1e-3 and spy.rows[1:] == tl.read_history("run")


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


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--data.sise 5", "", "'data.sise'. Did you mean 'size'"),
        ("--model.widht 5", "", "'model.widht'. Did you mean 'width'"),
        ("--loss.alpa 1", "def compute_loss(model, batch, alpha=1): ...", "Did you mean 'alpha'"),
        ("--loss.alpha x", "def compute_loss(model, batch, alpha=1): ...", "loss.alpha must be a"),
        ("--optimizer.weight_decy 1", "", "Did you mean 'weight_decay'"),
        ("--scheduler.warmpu 1", "", "Did you mean 'warmup'"),
        ("--scheduler.total_steps 5", "", "scheduler.total_steps"),
        ("--optimizer.model 5", "", "optimizer.model"),
        ("--model.width wide", "", "model.width must be a whole number"),
        ("--data.size 0", "", "'train' split is empty"),
        ("--data.val_size 0", "", "'val' split is empty"),
        ("--eval.metric acuracy", "", "Did you mean 'accuracy'"),
        ("--eval.split test", "", "no 'test' split"),
        (
            "--eval.patience 2",
            "def build_data(): return {'train': Points(9, 0, 0)}",
            "no 'val' split",
        ),
        ("--train.precision fp16", "", "fp16 is not supported on cpu"),
        ("--train.compile fast", "", "Unknown compile backend"),
        ("--log.trackers wanb", "", "Did you mean 'wandb'"),
        ("--log.trackers clearml", "", "clearml is not installed"),
        ("--init_from nothing.pt", "", "nothing.pt does not exist"),
        ("--resume lates", "", "Did you mean 'latest'"),
        ("--recipe mien.py", "", "does not exist. Did you mean 'mine.py'"),
        ("--mode eval", "", "no weights in out/run"),
        (
            "",
            "compute_los = compute_loss\ndel compute_loss",
            r"no compute_loss\(model, batch\).*'compute_los'",
        ),
        ("", "def compute_loss(batch): ...", r"must take \(model, batch\)"),
        ("", "def compute_loss(model, batch): return 1.0", "must be a tensor"),
        ("", "def build_data(): return [1]", "must return a mapping"),
        ("", "def build_model(): ...", "must return an nn.Module"),
        ("", "def describe(data): return {'a': {1}}", "JSON"),
        ("", "def on_epoch_end(): ...", "names no event"),
        (
            "--train.micro_batch_size 4",
            "def train_step(model, batch, optimizer): ...",
            "cannot be combined",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(options, code, message):
    with pytest.raises(tl.UserError, match=message):
        train("out/run", write_recipe(code), options)
    assert not Path("out").exists()


def test_a_mistake_exits_with_2_and_the_users_own_exception_keeps_its_traceback():
    statuses, output = train_forked("run", "--train.epoch 1", succeeds=False)
    assert (
        statuses == [2]
        and output == "error: Unknown setting 'train.epoch'. Did you mean 'epochs'?\n"
    )
    statuses, output = train_forked("run", fault="raise train 3")
    assert statuses == [1] and f'File "{TOY}"' in output and "the toy broke" in output
    assert summary("run")["status"] == "failed"


def test_the_step_decay_config_has_di_engines_schedule():
    settings = yaml.safe_load((ROOT / "configs/step_decay.yaml").read_text())
    Path("toy.json").write_text(
        json.dumps({key: settings[key] for key in ("optimizer", "scheduler")})
    )
    train("run", "--config toy.json --train.epochs 10")
    rates = [column("run", "lr")[13 * epoch] for epoch in range(1, 11)]
    assert rates == pytest.approx([0.01] * 2 + [0.1] * 2 + [0.01] * 4 + [0.001] * 2)


def test_a_metric_that_needs_more_than_one_batch_works_on_two_processes():
    code = "def compute_metrics(means, outputs):\n    return {'last': outputs['class'][36]}"
    train_forked("run", write_recipe(code), "--eval.metric last", processes=2)
    assert summary("run")["best"]["value"] in (0, 1, 2)


def test_workers_see_the_progress_of_the_batch_that_they_make():
    recipe = write_recipe(
        "def build_collate(split, progress):\n"
        "    def collate(samples):\n"
        "        batch = torch.utils.data.default_collate(samples)\n"
        "        return batch | {'x': batch['x'] + 0.1 * progress.epoch + 0.01 * progress.step}\n"
        "    return collate\n"
    )
    assert_same_run(train("helped", recipe, "--train.num_workers 2"), train("alone", recipe))


def test_a_part_that_would_train_in_eval_mode_is_pointed_out(capsys):
    train("run", write_recipe("def build_model(): return nn.Sequential(nn.Linear(6, 3).eval())"))
    assert "train in eval mode" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a compiler")
def test_a_run_compiled_by_inductor_resumes_exactly():
    loss = "def compute_loss(model, b): return nn.functional.cross_entropy(model(b['x']), b['y'])"
    options = f"{write_recipe(loss)} --train.compile true --train.epochs 2"
    torch.compiler.reset()
    train("whole", options)
    torch.compiler.reset()  # As in a new process, which has not yet seen the short last batch.
    assert_same_run(train("rest", options, "--resume whole/checkpoints/step-00000013"), "whole")
