"""Data with no `content_hash` are compared between launches and between processes."""

import os
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import assert_same_run, main, train, train_forked, weights, write_recipe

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


def test_it_leaves_no_trace_on_a_dataset_that_counts_its_reads():
    code = """
_get = Points.__getitem__
def get(self, index):
    self.reads = getattr(self, "reads", 0) + 1
    return _get(self, index) | {"x": self.x[index] * (1 + self.reads % 7)}
Points.__getitem__ = get
"""
    hashed = write_recipe(code + "Points.content_hash = 'a'", "hashed.py")
    assert_same_run(train("run", write_recipe(code)), train("hashed", hashed))


def test_it_opens_no_file_for_workers_to_share_and_moves_none_that_is_open():
    Path("bytes").write_bytes(bytes(range(256)))
    code = """
import functools
early = open("bytes", "rb", buffering=0)
late = functools.cache(lambda: open("bytes", "rb"))
_get = Points.__getitem__
def get(self, index):
    early.seek(index), late()
    return _get(self, index) | {"id": "runs"}
Points.__getitem__ = get
_model = build_model
def build_model(info):
    assert early.tell() == 0 and not late.cache_info().currsize
    return _model(info)
"""
    for _ in range(2):  # The second time, there is a folder named like the samples' text.
        assert main(write_recipe(code), "--train.epochs 1 --output_dir runs/a")["step"] == 2
