import inspect
import random
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset

import trainlib as tl
from tests.support import (
    assert_equal,
    assert_same_run,
    column,
    on_processes,
    train,
    train_forked,
    weights,
    write_recipe,
)


def shards(*sizes):
    """Parquet files of these many rows, with the ids 0, 1, ..."""
    first = 0
    for number, size in enumerate(sizes):
        ids = range(first, first := first + size)
        rows = {"id": ids, "x": torch.randn(size, 6).tolist(), "y": [i % 3 for i in ids]}
        datasets.Dataset.from_dict(rows).to_parquet(f"shard-{number}.parquet", batch_size=7)


def stream():
    files = sorted(map(str, Path().glob("shard-*")))
    return datasets.Dataset.from_parquet(files, streaming=True)


class Counting(IterableDataset):
    def __iter__(self):
        return ({"id": i} for i in range(41))


# Older versions of `datasets` have no such option, and always do so.
_SHUFFLE_OPTIONS = inspect.signature(datasets.IterableDataset.shuffle).parameters
ONE_SHARD_AT_A_TIME = dict.fromkeys({"max_buffer_input_shards"} & _SHUFFLE_OPTIONS.keys(), 1)
STREAMS = {
    "plain": stream,
    "shuffled": lambda: stream().shuffle(seed=0, buffer_size=10, **ONE_SHARD_AT_A_TIME),
    "skipping": lambda: stream().skip(4),
    "torch": Counting,
}


def ids_of(batch):
    return [i for micro in batch.micro_batches for i in micro.data["id"].tolist()[: micro.samples]]


def one_epoch(kind, **options):
    loader = tl.build_loader(
        STREAMS[kind](), tl.build_accelerator(), batch_size=8, micro_batch_size=2, **options
    )
    return [(ids_of(batch), len(batch.micro_batches), batch.samples) for batch in loader]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "processes"), [*((k, 2) for k in STREAMS), ("plain", 3)])
def test_unequal_shards_give_each_sample_once_and_each_process_the_same_passes(kind, processes):
    shards(*[30, 3, 8] if processes == 3 else [20, 3, 16, 2])
    steps = list(zip(*on_processes(processes, one_epoch, kind), strict=True))
    seen = sorted(i for step in steps for ids, _, _ in step for i in ids)
    assert seen == list(range(4 if kind == "skipping" else 0, 41))
    for step in steps:
        assert len({passes for _, passes, _ in step}) == 1
        assert {total for *_, total in step} == {sum(len(ids) for ids, *_ in step)}


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize("workers", [0, 1])
def test_resume_is_exact_and_jumps_where_nothing_would_be_lost(accelerator, caplog, kind, workers):
    shards(30, 3, 8)
    first, second = (
        tl.build_loader(STREAMS[kind](), accelerator, batch_size=4, num_workers=workers)
        for _ in "ab"
    )
    batches = first.global_batches(epoch=1)
    for _ in range(3):
        next(batches)
    tl.save_state("saved", {"loader": first})
    tl.load_state("saved", {"loader": second})
    assert [*map(ids_of, second.global_batches(epoch=1, start=3))] == [*map(ids_of, batches)]
    assert ("again, to skip them" in caplog.text) == (kind in ("shuffled", "torch"))


def test_datasets_own_state_does_lose_the_shuffle_buffer():
    shards(200)
    first, second = STREAMS["shuffled"](), STREAMS["shuffled"]()
    rows = iter(first)
    seen = [next(rows)["id"] for _ in range(60)]
    second.load_state_dict(first.state_dict())
    assert set(range(200)) - {*seen, *(row["id"] for row in second)}


RECIPE = """
import datasets, glob
class Noisy(torch.utils.data.IterableDataset):
    def __init__(self, size): self.points = Points(size, 1, 0.1)
    def __iter__(self): return (self.points[i] for i in torch.randperm(len(self.points)))
def build_data(kind):
    parquet = lambda: datasets.Dataset.from_parquet(sorted(glob.glob("shard-*")), streaming=True)
    return {"train": parquet() if kind == "parquet" else Noisy(70), "val": Noisy(21)}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "processes"), [("parquet", 1), ("parquet", 2), ("torch", 2)])
def test_a_killed_run_on_a_stream_comes_out_the_same(kind, processes):
    shards(30, 10, 20, 10)
    options = f"{write_recipe(RECIPE)} --data.kind {kind} --train.max_steps 20 --checkpoint.every 1"
    train_forked("whole", options, processes=processes)
    for fault in ("train 3", "train 4", "train 2", "val 1"):
        assert (
            0 not in train_forked("run", options, processes=processes, fault=f"SIGKILL {fault}")[0]
        )
    train_forked("run", options, processes=processes)
    assert_same_run("run", "whole")
    # Divided, the first process has the shards of 30 and 20 rows: 7 steps of up to 8.
    assert list(column("run", "val/loss")) == (
        [7, 14, 20] if processes > 1 and kind == "parquet" else [5, 10, 15, 20]
    )


def stop_or_resume(saved=None):
    """On two processes: the ids of the first two steps, or those of the rest."""
    accelerator = tl.build_accelerator()
    loader = tl.build_loader(stream(), accelerator, batch_size=8, micro_batch_size=2)
    if saved:
        loader.load_state_dict(saved)
    batches = islice(loader.global_batches(start=2 if saved else 0), None if saved else 2)
    return [i for batch in batches for i in ids_of(batch)], loader.state_dict()


def begin_and_resume():
    begun, saved = stop_or_resume()
    loader = tl.build_loader(stream(), tl.build_accelerator(), batch_size=8, micro_batch_size=4)
    loader.load_state_dict(saved)
    return begun + [i for batch in loader.global_batches(start=2) for i in ids_of(batch)], saved


@pytest.mark.slow
def test_on_another_layout_a_pass_resumes_with_each_sample_once_or_stops(accelerator):
    shards(30, 11)
    begun, saved = stop_or_resume()
    (first, _), (second, _) = on_processes(2, stop_or_resume, saved)
    assert sorted(begun + first + second) == list(range(41))
    (first, divided), (second, _) = on_processes(2, begin_and_resume)
    assert sorted(first + second) == list(range(41))

    for state, batch_size, named in ((divided, 8, "on 2 processes"), (saved, 4, "batch_size 8")):
        loader = tl.build_loader(stream(), accelerator, batch_size=batch_size)
        loader.load_state_dict(state)
        with pytest.raises(tl.UserError, match=named):
            next(loader.global_batches(start=2))
        assert [i for b in loader.global_batches(epoch=1) for i in ids_of(b)] == list(range(41))


def drop_last_and_split_by_node():
    accelerator = tl.build_accelerator()
    with pytest.raises(tl.UserError, match="split_dataset_by_node"):
        part = split_dataset_by_node(stream(), accelerator.process_index, 2)
        tl.build_loader(part, accelerator, batch_size=8)
    return [i for ids, *_ in one_epoch("plain", drop_last=True) for i in ids]


@pytest.mark.slow
def test_on_two_processes_no_shard_is_left_unread():
    shards(38, 3)
    first, second = on_processes(2, drop_last_and_split_by_node)
    assert sorted(first + second) == list(range(40))


def numbers():
    return datasets.Dataset.from_dict({"x": [0.0] * 24}).to_iterable_dataset()


def mapped(draw):
    return numbers().map(lambda rows: {"x": [draw() for _ in rows["x"]]}, batched=True)


class Stateful(IterableDataset):
    """Its state leaves out its generator."""

    def __init__(self):
        self.position, self.rng = 0, random.Random()

    def __iter__(self):
        while self.position < 24:
            self.position += 1
            yield {"x": self.rng.random()}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    ("build", "jumps"),
    [
        (lambda: mapped(random.random), False),
        (lambda: mapped(np.random.default_rng().random), False),
        (lambda: numbers().map(lambda r: {"x": r}, input_columns="x", batched=True), True),
        (Stateful, True),
    ],
    ids=["global", "private", "no draws", "with a state"],
)
def test_a_stream_that_draws_resumes_exactly(accelerator, caplog, build, jumps):
    first, second = (tl.build_loader(build(), accelerator, batch_size=4) for _ in "ab")
    batches = first.global_batches()
    next(batches), next(batches)
    tl.save_state("saved", {"loader": first})
    tl.load_state("saved", {"loader": second})
    rest = [batch.micro_batches[0].data["x"] for batch in second.global_batches(start=2)]
    assert_equal(rest, [batch.micro_batches[0].data["x"] for batch in batches])
    assert len(rest) == 4 and ("again, to skip them" not in caplog.text) == jumps


class Sized(Counting):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_with_a_length_has_the_steps_of_a_dataloader(accelerator, drop_last):
    loader = tl.build_loader(Sized(41), accelerator, batch_size=4, drop_last=drop_last)
    plain = DataLoader(Sized(41), 4, drop_last=drop_last)
    assert loader.steps_per_epoch == len(plain)
    assert [*map(ids_of, loader)] == [batch["id"].tolist() for batch in plain]


@pytest.mark.parametrize(("length", "steps", "message"), [(40, 9, "more"), (45, 11, "fewer")])
def test_a_wrong_length_stops_before_the_epoch_ends(accelerator, length, steps, message):
    batches = iter(tl.build_loader(Sized(length), accelerator, batch_size=4))
    assert len(list(islice(batches, steps))) == steps
    with pytest.raises(tl.UserError, match=f"{message} samples than the {length}"):
        next(batches)


@pytest.mark.slow
def test_a_stream_with_a_length_trains_for_epochs_and_max_steps_needs_no_right_one():
    options = f"{write_recipe(RECIPE + 'Noisy.__len__ = lambda self: 70')} --data.kind torch"
    train("epochs", options, "--train.epochs 2 --checkpoint.every 1 --checkpoint.keep null")
    assert list(column("epochs", "train_epoch/loss")) == [5, 10]
    train("resumed", options, "--train.epochs 2 --resume epochs/checkpoints/step-00000007")
    assert_equal(weights("resumed"), weights("epochs"))
    guess = write_recipe(RECIPE + "Noisy.__len__ = lambda self: 7", "guess.py")
    train("steps", guess, "--data.kind torch --train.max_steps 11")
    assert list(column("steps", "val/loss")) == [5, 10, 11]


def test_a_stream_needs_max_steps_and_samples():
    with pytest.raises(tl.UserError, match="Set train.max_steps"):
        train("run", write_recipe(RECIPE), "--data.kind torch")
    with pytest.raises(tl.UserError, match="stream is empty"):
        train(
            "run", write_recipe(RECIPE.replace("70", "0")), "--data.kind torch --train.max_steps 3"
        )


def test_a_stream_of_no_known_length_is_saved_by_the_clock_and_has_no_half_epochs():
    options = f"{write_recipe(RECIPE)} --data.kind torch --train.max_steps 3"
    train("run", options)
    assert "every: 10min" in Path("run/config.yaml").read_text()
    with pytest.raises(tl.UserError, match="steps_per_epoch is not known"):
        train("other", options, "--eval.every 0.5ep")
