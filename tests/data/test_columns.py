"""Data that are read as whole columns give the batches of torch's DataLoader."""

import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import trainlib as tl
from tests.data.test_loader import batches
from tests.support import assert_equal

X = torch.arange(20.0).view(10, 2)
PAIRS = TensorDataset(X, torch.arange(10))
ROWS = [7, 2, 9, 0, 2]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert ours.stride() == theirs.stride()
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == theirs


def in_order(dataset, accelerator, **options):
    return tl.build_loader(dataset, accelerator, batch_size=3, shuffle=False, **options)


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * each for each in super().__getitem__(index)]


class Backwards(Subset):
    def __getitems__(self, indices):
        return super().__getitems__(indices[::-1])


TENSORS = {
    "a subset": Subset(PAIRS, ROWS),
    "nested subsets": Subset(Subset(PAIRS, ROWS), range(4, 0, -1)),
    "negative indices": Subset(Subset(PAIRS, [-1, 3, -10, 4]), (-2, 0, 1, 3)),
    "indices in a tensor": Subset(PAIRS, torch.tensor(ROWS)),
    "indices that are tensors": Subset(PAIRS, list(torch.tensor(ROWS))),
    "indices in a reversed array": Subset(PAIRS, np.array(ROWS, np.int16)[::-1]),
    "indices in a column": Subset(PAIRS, torch.tensor(ROWS)[:, None]),
    "indices by label": Subset(PAIRS, pd.Series(ROWS, index=[4, 3, 2, 1, 0])),
    "a subclass of TensorDataset": Subset(Doubled(X), ROWS),
    "a subclass of Subset": Subset(Backwards(PAIRS, ROWS), range(4)),
    "a tensor": X,
    "channels last": torch.arange(48.0).view(4, 2, 2, 3).permute(0, 3, 1, 2),
    "an array": Subset(X.double().numpy(), ROWS),
    "a reversed array": np.arange(5)[::-1],
    "an array of texts": np.array(["a", "bc", "d", "e"]),
}


@pytest.mark.parametrize("dataset", TENSORS.values(), ids=TENSORS)
def test_tensors_give_torchs_batches(accelerator, dataset):
    assert_same(batches(in_order(dataset, accelerator)), list(DataLoader(dataset, 3)))


def test_a_subsets_indices_are_read_again_at_each_epoch(accelerator):
    inner = Subset(torch.arange(10), [5, 6, 7, 8])
    outer = Subset(inner, [0, 1, 2, 3])
    loader = in_order(outer, accelerator, max_samples=3)
    assert batches(loader)[0].tolist() == [5, 6, 7]
    inner.indices[1] = 0
    outer.indices = [3, 1, 0, 2]
    assert [batch.tolist() for batch in batches(loader, epoch=1)] == [[8, 0, 5]]


def test_an_index_beyond_the_data_raises(accelerator):
    with pytest.raises(IndexError):
        batches(in_order(Subset(PAIRS, [0, 10]), accelerator))


def test_no_rows_are_made(accelerator, monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", None)
    monkeypatch.setattr(datasets.Dataset, "__getitems__", None)
    assert batches(in_order(Subset(PAIRS, ROWS), accelerator))[0][1].tolist() == ROWS[:3]
    assert batches(in_order(table(), accelerator))[0]["count"].tolist() == [0, 1, 2]


def table():
    return datasets.Dataset.from_dict(
        {
            "count": np.arange(5, dtype=np.uint8),
            "vector": np.arange(10.0).reshape(5, 2),
            "flag": [True, False] * 2 + [True],
            "text": list("abcde"),
            "words": [["a", "b"]] * 5,
            "gaps": [1, None, 3, 4, 5],
            "nested": [{"x": [number, 1], "name": "n"} for number in range(5)],
        }
    )


def drop_first(columns):
    return {"kept": torch.tensor(columns["count"][1:]), "longer": torch.tensor(columns["count"])}


FORMATS = {
    "torch": lambda rows: rows.with_format("torch"),
    "float64": lambda rows: rows.with_format("torch", ["vector"], dtype=torch.float64),
    "numpy": lambda rows: rows.with_format("numpy", ["count", "vector", "gaps"]),
    "some columns": lambda rows: rows.remove_columns("gaps").with_format("torch", ["count"], True),
    "shuffled": lambda rows: rows.shuffle(seed=1).with_format("torch"),
    "a subset": lambda rows: Subset(rows.with_format("torch"), [4, -5, 2, 1]),
    "a transform that drops rows": lambda rows: rows.with_transform(drop_first),
}


@pytest.mark.parametrize("formatted", FORMATS.values(), ids=FORMATS)
def test_a_datasets_dataset_gives_torchs_batches(accelerator, formatted):
    dataset = formatted(table())
    assert_same(batches(in_order(dataset, accelerator)), list(DataLoader(dataset, 3)))


def test_the_rows_that_a_transform_drops_are_not_counted(accelerator):
    loader = in_order(table().with_transform(drop_first), accelerator)
    assert [batch.samples for batch in loader] == [2, 1]


def test_ragged_columns_raise_as_in_torch(accelerator):
    dataset = datasets.Dataset.from_dict({"ids": [[1], [2, 3]]})
    with pytest.raises(RuntimeError, match="equal size"):
        batches(in_order(dataset, accelerator))


def test_one_tensor_under_two_names_becomes_two(accelerator):
    dataset = table().with_transform(lambda rows: dict.fromkeys("xy", torch.tensor(rows["count"])))
    batch = batches(in_order(dataset, accelerator))[0]
    batch["y"].zero_()
    assert batch["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_random_transform_draws_as_it_does_for_rows(accelerator, workers):
    rng = random.Random(0)

    def noise(rows):
        return {"x": torch.rand(len(rows["count"])) + rng.random()}

    dataset = table().with_transform(noise)
    by_rows = in_order(dataset, accelerator, seed=0, collate_fn=torch.utils.data.default_collate)
    by_columns = in_order(dataset, accelerator, seed=0, num_workers=workers)
    assert_equal(batches(by_columns), batches(by_rows))


def test_a_shuffled_batch_with_the_ends_of_a_range_keeps_its_order(accelerator):
    rows = datasets.Dataset.from_dict({"n": range(4)})
    for seed in range(30):  # Some of the 24 orders begin with 0 and end with 3.
        options = {"batch_size": 4, "seed": seed}
        (batch,) = batches(tl.build_loader(rows, accelerator, **options))
        (expected,) = batches(tl.build_loader(list(range(4)), accelerator, **options))
        assert batch["n"].tolist() == expected.tolist()


@pytest.mark.parametrize("data", [DataLoader(range(4)), pd.DataFrame({"x": range(4)})])
def test_a_loader_or_a_data_frame_is_refused_by_name(accelerator, data):
    with pytest.raises(tl.UserError, match=f"It is a {type(data).__name__}"):
        tl.build_loader(data, accelerator, batch_size=2)
