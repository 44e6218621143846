import inspect
from pathlib import Path

import datasets
import pytest
import torch
from torch.utils.data import IterableDataset

import trainlib as tl
from tests.support import (
    assert_same_run,
    column,
    on_processes,
    summary,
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


def one_epoch(kind):
    loader = tl.build_loader(
        STREAMS[kind](), tl.build_accelerator(), batch_size=8, micro_batch_size=2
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
    assert ("again, to pass over them" in caplog.text) == (kind in ("shuffled", "torch"))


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


@pytest.mark.slow
def test_on_another_layout_a_divided_stream_says_what_is_lost_and_another_loses_nothing():
    shards(50, 20)
    for kind in ("parquet", "torch"):
        options = (
            f"{write_recipe(RECIPE)} --data.kind {kind} --train.max_steps 6 --model.norm false"
        )
        options += " --train.micro_batch_size 8 --checkpoint.every 2"
        train_forked(kind, options, processes=2)
        output = train_forked(f"{kind}-1", options, f"--resume {kind}/checkpoints/step-00000002")[1]
        assert ("position cannot be kept" in output) == (kind == "parquet")
        assert summary(f"{kind}-1")["status"] == "finished"
    torch.testing.assert_close(weights("torch-1"), weights("torch"))


def test_a_stream_needs_max_steps_and_samples():
    with pytest.raises(tl.UserError, match="Set train.max_steps"):
        train("run", write_recipe(RECIPE), "--data.kind torch")
    with pytest.raises(tl.UserError, match="stream is empty"):
        train(
            "run", write_recipe(RECIPE.replace("70", "0")), "--data.kind torch --train.max_steps 3"
        )


def test_intervals_in_epochs_are_pointed_out_and_parts_of_one_refused(capsys):
    options = f"{write_recipe(RECIPE)} --data.kind torch --train.max_steps 3"
    train("run", options)
    assert "checkpoint.every waits for the stream's end" in capsys.readouterr().out
    with pytest.raises(tl.UserError, match="steps_per_epoch is not known"):
        train("other", options, "--eval.every 0.5ep")
