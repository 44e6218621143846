"""train.max_samples and eval.max_samples: only a split's first few samples."""

import json
from pathlib import Path

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

import trainlib as tl
from tests.recipes.test_configs import command
from tests.support import (
    RELEASED_SCRIPT,
    ROOT,
    assert_same_run,
    column,
    main,
    on_processes,
    summary,
    train,
    train_forked,
    write_recipe,
)


class Batched:
    def __len__(self):
        return 40

    def __getitems__(self, indices):
        return [[index] for index in indices]


class Reshuffled(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([i + 100 * self.epoch] for i in range(40))


class Stateful(IterableDataset):
    """It goes on where it stands, and starts again only once it has run out."""

    position = 0

    def __iter__(self):
        while self.position < 40:
            self.position += 1
            yield [self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def table():
    return datasets.Dataset.from_dict({"id": range(40)})


KINDS = {
    "tensors": lambda: TensorDataset(torch.arange(40)),
    "list": lambda: [[i] for i in range(40)],
    "__getitems__": Batched,
    "datasets": table,
    "datasets stream": lambda: table().to_iterable_dataset(num_shards=4),
    "stream with epochs": Reshuffled,
    "stream with state": Stateful,
}


def epoch(loader, number, **where):
    micros = [m for b in loader.global_batches(epoch=number, **where) for m in b.micro_batches]
    columns = [(m.data["id" if isinstance(m.data, dict) else 0], m.samples) for m in micros]
    return [value for values, count in columns for value in values.tolist()[:count]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("limit", "expected"), [(10, 10), (99, 40)])
def test_each_epoch_has_the_first_samples(accelerator, kind, limit, expected):
    loader = tl.build_loader(KINDS[kind](), accelerator, batch_size=4, max_samples=limit)
    assert sorted(epoch(loader, 0)) == sorted(epoch(loader, 1)) == list(range(expected))
    assert epoch(loader, 0, purpose="eval") == list(range(expected))


@pytest.mark.parametrize("kind", ["datasets stream", "stream with state"])
def test_a_stream_resumes_within_its_first_samples(accelerator, kind):
    first, second = (
        tl.build_loader(KINDS[kind](), accelerator, batch_size=4, max_samples=10) for _ in "ab"
    )
    next(first.global_batches())
    second.load_state_dict(first.state_dict())
    assert epoch(second, 0, start=1) == [4, 5, 6, 7, 8, 9]
    assert epoch(second, 1) == list(range(10))


def read_a_sharded_stream():
    stream = KINDS["datasets stream"]()
    return epoch(tl.build_loader(stream, tl.build_accelerator(), batch_size=4, max_samples=10), 0)


@pytest.mark.slow
def test_two_processes_share_the_first_samples_of_a_sharded_stream():
    first, second = on_processes(2, read_a_sharded_stream)
    assert sorted(first + second) == list(range(10))


@pytest.mark.parametrize("workers", [0, 1])
def test_generated_samples_are_the_same_in_each_epoch(accelerator, workers):
    data = tl.GeneratedData(lambda count: [torch.rand(count)], batches=5)
    options = {"batch_size": 4, "micro_batch_size": 2, "num_workers": workers}
    every = epoch(tl.build_loader(data, accelerator, **options), 0)
    loader = tl.build_loader(data, accelerator, max_samples=6, **options)
    assert epoch(loader, 0) == epoch(loader, 3) == every[:6]


def test_weights_and_lengths_are_those_of_the_first_samples(accelerator):
    data, options = KINDS["tensors"](), {"batch_size": 2, "max_samples": 4, "shuffle": False}
    weighted = tl.build_loader(data, accelerator, weights=[0, 0, 1, 0] + [9] * 36, **options)
    assert epoch(weighted, 0) == [2] * 4
    grouped = tl.build_loader(data, accelerator, lengths=[5, 1, 6, 2] + [0] * 36, **options)
    assert epoch(grouped, 0) == [1, 3, 0, 2]
    with pytest.raises(tl.UserError, match="first 4 samples all have the weight 0"):
        tl.build_loader(data, accelerator, weights=[0] * 4 + [1] * 36, **options)


def test_one_batch_is_learnt_by_heart():
    options = "--train.max_samples 16 --eval.split train --eval.max_samples 16 --data.noise 0"
    options += " --train.epochs 60 --optimizer.lr 0.05 --eval.every null --checkpoint.every null"
    result = summary(train("run", options))
    assert result["step"] == 60 and result["metrics"]["val/accuracy"] == 1


def test_the_limits_belong_to_the_runs_identity(capsys):
    train("run", "--train.max_samples 16 --eval.max_samples 5")
    with pytest.raises(tl.UserError, match="train.max_samples: 16 -> null"):
        train("run", "--eval.max_samples 5")
    train("run", "--train.max_samples 16 --resume latest --train.epochs 4")
    assert "'best' starts afresh" in capsys.readouterr().out


def test_predictions_stop_at_the_limit_and_say_so(capsys):
    train("run", "--train.max_samples 16")
    main("--mode predict --output_dir run --eval.max_samples 3")
    rows = Path("run/predictions-val.jsonl").read_text().splitlines()
    assert [json.loads(row)["id"] for row in rows] == ["n°0", "n°1", "n°2"]
    assert "only the first 3 of 'val'" in capsys.readouterr().out


SETTING_HOOK = """
plain_data = build_data
DATA = {}
def build_data():
    DATA.update(plain_data())
    return DATA
def on_epoch_after(progress):
    DATA["train"].noise = 2.0
"""


@pytest.mark.slow
def test_the_released_script_takes_the_limits_and_resumes_with_what_a_hook_has_set():
    options = write_recipe(SETTING_HOOK), "--train.max_samples 40 --eval.max_samples 9"
    released = {"script": RELEASED_SCRIPT}
    train_forked("run", *options, fault="SIGTERM train 5", **released)
    assert summary("run")["step"] == 5
    train_forked("run", *options, **released)
    assert list(column("run", "val/loss")) == [3, 6, 9]
    assert_same_run("run", train("whole", *options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["depth_mono", "navigation", "frame_order", "chat"])
def test_a_recipe_makes_a_smoke_run(name):
    limits = "--train.max_samples 4 --eval.max_samples 2 --analyze.at_start false"
    options = map(Path, command(ROOT / f"configs/{name}.yaml"))
    assert main(*options, limits, "--analyze.every null --output_dir run")["status"] == "finished"
    assert tl.read_history("run")[-1]["epoch"] == 3


@pytest.mark.slow
def test_a_smoke_run_of_the_images_scores_and_draws_only_its_samples(monkeypatch):
    titles = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", note_titles(titles))
    limits = "--train.max_samples 8 --eval.max_samples 5 --train.epochs 1 --data.balance true"
    metrics = main(limits, "--model.width 4")["metrics"]
    assert 0 <= metrics["val/macro_f1"] <= 1
    assert f"Accuracy {metrics['val/accuracy']:.1%} on 5 images" in titles


def note_titles(titles):
    return lambda figure, *_, **__: titles.extend(axes.get_title() for axes in figure.axes)
