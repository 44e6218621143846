"""What a run shows and writes: the console, its folder, timings and trackers."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainlib as tl
from tests import toy
from tests.support import (
    assert_equal,
    column,
    main,
    snapshot,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)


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
        "code",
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


def test_the_log_level_quiets_the_console(capsys):
    assert summary(train("run", "--log.level warning"))["step"] == 39
    assert capsys.readouterr().out == ""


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
    assert set(new) == {"eval-val.json", "predictions-val.jsonl", "predictions-val.json"}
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


@pytest.mark.slow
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
    train_forked("timed", "--log.timing --log.profile --train.max_steps 8", processes=2)
    found = timings("timed")
    phases = [found.pop(f"time/{name}") for name in ("sync", "forward", "backward", "optimizer")]
    assert set(found) == always and min(phases) > 0 and sum(phases) <= found["time/step"]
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


def test_control_characters_are_shown_as_text_on_the_console_and_in_the_log(capsys):
    hook = "import logging\ndef on_run_before():\n"
    hook += "    logging.getLogger('trainlib').info('é 猫\\t\\x1b[2J\\x9b\\r\\x07')\n"
    train("run", write_recipe(hook), "--train.max_steps 1")
    shown = "é 猫\t" + r"\x1b[2J\x9b\r\x07" + "\n"
    assert shown in capsys.readouterr().out and shown in Path("run/train.log").read_text("utf-8")


@pytest.mark.parametrize("name", ["sample_weights", "loss_weights"])
def test_the_header_says_whether_samples_are_drawn_by_weight(capsys, name):
    train("run", write_recipe(f"Points.{name} = torch.ones(203)"), "--train.max_steps 1")
    says_so = "by the dataset's sample_weights" in capsys.readouterr().out
    assert says_so == (name == "sample_weights")
