"""Data with no `content_hash` are compared between launches and between processes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import main, summary, train, train_forked, weights, write_recipe

STOP = {"fault": "SIGTERM train 6"}
# As with `enumerate(set(names))`, each process and each launch numbers the classes in its own way.
PERMUTED = """
_build = build_data
def build_data():
    data = _build()
    for split in data.values():
        split.y = (split.y + int(os.environ.get("SHIFT", os.environ.get("RANK", 0)))) % 3
    return data
"""
UNSEEDED = """
import datasets
def build_data():
    rows = datasets.Dataset.from_dict({"x": torch.randn(64, 6), "y": [0, 1] * 32})
    return {"train": rows.to_iterable_dataset(num_shards=4).shuffle(buffer_size=20)}
"""


def test_other_class_ids_stop_a_resume_a_fork_and_a_score(monkeypatch):
    train_forked("run", recipe := write_recipe(PERMUTED), fault="SIGTERM train 16")
    monkeypatch.setenv("SHIFT", "1")
    for folder, options in [("run", ""), ("fork", "--resume run"), ("run", "--mode eval")]:
        with pytest.raises(tl.UserError, match=r"(?s)sample\['y'\].*order of a set"):
            train(folder, recipe, options)
    assert train("run", recipe, "--resume latest")


@pytest.mark.slow
@pytest.mark.parametrize("code", [PERMUTED, UNSEEDED], ids=["class ids", "shuffle"])
def test_processes_with_different_data_stop(code):
    options = write_recipe(code), "--train.max_steps 8"
    statuses, output = train_forked("run", *options, processes=2, succeeds=False)
    assert statuses == [2, 2] and "processes have different data" in output


def test_a_stream_that_is_shuffled_with_no_seed_stops_a_resume():
    options = write_recipe(UNSEEDED), "--train.max_steps 8"
    train_forked("run", *options, **STOP)
    with pytest.raises(tl.UserError, match="samples of 'train'"):
        train("run", *options)


@pytest.mark.parametrize("path", ["data", "data/notes.txt"])
def test_a_file_that_a_setting_names_is_compared_and_a_growing_cache_is_not(path):
    Path("data").mkdir(), Path("data/notes.txt").write_text("a")
    code = "_build = build_data\ndef build_data(path):\n"
    code += "    open('data/rewritten', 'w').write(str(time.time()))\n    return _build()"
    options = write_recipe(code), "--data.path", path
    os.utime("data/notes.txt", (1, 1))
    train_forked("run", *options, **STOP)
    Path("data/added").write_text("a")
    train_forked("run", *options, **STOP)
    Path("data/notes.txt").write_text("b"), os.utime("data/notes.txt", (1, 1))
    with pytest.raises(tl.UserError, match="the file .*data.path"):
        train("run", *options)


HONEST = {
    "own generator": """
RNG = np.random.default_rng()
_get = Points.__getitem__
Points.__getitem__ = lambda self, i: _get(self, i) | {"x": self.x[i] + RNG.normal()}
""",
    "names that never repeat": """
_get = Points.__getitem__
Points.__getitem__ = lambda self, i: _get(self, i) | {"id": os.urandom(8).hex()}
""",
    "generated": """
def generate(n): return {"x": torch.randn(n, 6), "y": torch.randint(3, (n,))}
def build_data():
    return {split: tl.GeneratedData(generate, batches=5) for split in ("train", "val")}
""",
    "stream": """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter([Points(80, 1, 0.1)[i] for i in range(80)])
def build_data(): return {"train": Stream(), "val": Stream()}
""",
    "stream with names that never repeat": """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Points(200, 1, 0.1)[i] | {"id": os.urandom(8).hex()} for i in range(200))
def build_data(): return {"train": Stream(), "val": Stream()}
""",
    "stream that a hook steers": """
LEVEL = 0
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return ({"x": x, "y": 0, "id": LEVEL} for x in Points(200, 1, 0).x)
def build_data(): return {"train": Stream(), "val": Points(9, 2, 0)}
def on_step_after():
    global LEVEL
    LEVEL += 1
""",
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_recipe_goes_on_also_with_other_threads(name):
    options = write_recipe(HONEST[name]), "--train.max_steps 10"
    train_forked("run", *options, **STOP)
    resumed = train("run", *options, "--train.threads 2")
    torch.testing.assert_close(weights(resumed), weights(train("whole", *options)))
    assert main("--mode eval --output_dir run")["metrics"]


def test_rounding_is_no_change(monkeypatch):
    code = "_build = build_data\ndef build_data():\n    data = _build()\n"
    code += "    data['train'].x *= float(os.environ.get('ROUNDING', 1))\n    return data"
    train_forked("run", recipe := write_recipe(code), **STOP)
    monkeypatch.setenv("ROUNDING", "1.000001")
    assert "Resuming at step 6" in (train("run", recipe) / "train.log").read_text()


def test_with_workers_a_file_that_is_opened_lazily_is_opened_in_no_other_process():
    code = """
_get = Points.__getitem__
def get(self, index):
    if not torch.utils.data.get_worker_info():
        open("read in the main process", "w").close()
    return _get(self, index)
Points.__getitem__ = get
loss_per_micro_batch = False
"""
    options = "--train.num_workers 1 --train.micro_batch_size 8 --train.max_steps 2"
    train("run", write_recipe(code), options)
    assert "val" in json.loads(summary("run")["fingerprint"])[0]
    assert not Path("read in the main process").exists()


def test_without_workers_no_other_process_reads_a_sample():
    code = """
_get, _pid = Points.__getitem__, os.getpid()
def get(self, index):
    if os.getpid() != _pid:
        open("read elsewhere", "w").close()
    return _get(self, index)
Points.__getitem__ = get
"""
    train("run", write_recipe(code), "--train.max_steps 1")
    assert not Path("read elsewhere").exists()


ONE_SHOT = """
loss_per_micro_batch = False
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, name): self.name = name
    def __iter__(self): return SOURCES[self.name]
def lines(): return ({"x": torch.full([6], n / 99), "y": 0, "id": n} for n in range(99))
SOURCES = {"a": lines(), "b": lines()}
def build_data(): return {"train": Stream("a"), "val": Stream("b")}
def on_forward_before(batch, log): log(first=batch["id"][0])
def compute_metrics(means, outputs): return {"first": outputs["id"][0]}
"""


def test_a_stream_that_can_be_read_only_once_loses_no_item():
    train("run", write_recipe(ONE_SHOT), "--train.max_steps 1 --train.micro_batch_size 8")
    assert [row["first"] for row in tl.read_history("run") if "first" in row] == [0, 8]
    assert summary("run")["metrics"]["val/first"] == 0


SHIFTED_STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, name): self.shift = float(os.environ.get(name, 0))
    def __iter__(self):
        return ({"x": x + self.shift, "y": 0} for x in Points(200, 1, 0).x)
def build_data(): return {"train": Stream("TRAIN"), "val": Stream("VAL")}
"""


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_changed_stream_stops_each_resume_until_it_is_accepted(split, monkeypatch):
    options = write_recipe(SHIFTED_STREAM), "--train.max_steps 10 --eval.every 4"
    train_forked("run", *options, **STOP)
    monkeypatch.setenv(split.upper(), "1")
    for _ in range(2):
        with pytest.raises(tl.UserError, match=f"samples of '{split}'"):
            train("run", *options)
    assert summary(train("run", *options, "--resume latest"))["status"] == "finished"


def test_a_changed_stream_stops_an_evaluation(monkeypatch):
    train("run", write_recipe(SHIFTED_STREAM), "--train.max_steps 2")
    monkeypatch.setenv("VAL", "1")
    with pytest.raises(tl.UserError, match="samples of 'val'"):
        main("--mode eval --output_dir run")


@pytest.mark.parametrize("weights_are", ["retrained", "gone"])
def test_other_content_of_init_from_stops_a_resume_and_none_does_not(weights_are):
    train("source", "--train.epochs 1")
    train_forked("run", "--init_from source", **STOP)
    if weights_are == "gone":
        shutil.rmtree("source")
        assert summary(train("run", "--init_from source"))["status"] == "finished"
    else:
        train("source", "--resume latest")
        with pytest.raises(tl.UserError, match="the file of init_from"):
            train("run", "--init_from source")
