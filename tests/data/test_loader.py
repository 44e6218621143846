import gc
import multiprocessing
import random
import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, TensorDataset

import trainlib as tl
from tests.support import assert_equal
from trainlib.data.nested import to_device
from trainlib.seeding import seed_generators


def batches(loader, **where):
    return [m.data for batch in loader.global_batches(**where) for m in batch.micro_batches]


class Draws:
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.loaded.append(index)
        big_sum = torch.rand(200_000).sum().item()  # Its last bits depend on the thread count.
        return torch.tensor(
            [index, random.random(), np.random.rand(), big_sum], dtype=torch.float64
        )


def test_workers_and_threads_do_not_change_a_batch(accelerator):
    helped = tl.build_loader(Draws(), accelerator, batch_size=4, num_workers=2)
    expected = [batches(helped, epoch=epoch) for epoch in (0, 1)]
    torch.set_num_threads(2)
    alone = tl.build_loader(Draws(), accelerator, batch_size=4)
    assert_equal([batches(alone, epoch=epoch) for epoch in (0, 1)], expected)
    assert torch.get_num_threads() == 2


def test_workers_end_when_their_loader_is_collected_as_part_of_a_cycle(accelerator):
    others = set(multiprocessing.active_children())
    cycle = [tl.build_loader(Draws(), accelerator, batch_size=4, num_workers=1)]
    cycle.append(cycle)
    cycle.append(cycle[0].global_batches(epoch=0))
    next(cycle[-1])
    (worker,) = set(multiprocessing.active_children()) - others
    del cycle
    gc.collect()
    assert worker.exitcode == 0


def test_a_loaders_seed_is_that_of_seed_everything_unless_it_is_given(accelerator):
    def order(everything, **options):
        tl.seed_everything(everything)
        loader = tl.build_loader(torch.arange(20), accelerator, batch_size=20, **options)
        return batches(loader, epoch=0)[0].tolist()

    assert order(1) == order(0, seed=1) != order(0)


def test_a_resume_loads_no_earlier_sample(accelerator):
    loader = tl.build_loader(dataset := Draws(), accelerator, batch_size=4)
    rest = batches(loader, epoch=2, start=3)
    assert len(dataset.loaded) == 8
    assert_equal(rest, batches(loader, epoch=2)[3:])


def test_iterating_moves_to_the_next_epoch(accelerator):
    loader = tl.build_loader(TensorDataset(torch.arange(30)), accelerator, batch_size=30)
    first, second = (next(iter(loader)).micro_batches[0].data[0].tolist() for _ in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(30))


def test_numpy_and_torch_draw_unrelated_numbers():
    seed_generators(5)
    from_numpy = set(np.random.randint(0, 2**24, 100).tolist())
    assert not from_numpy & set(torch.randint(0, 2**24, (100,)).tolist())


def test_generated_batches_are_fresh_each_epoch_but_not_each_validation(accelerator):
    data = tl.GeneratedData(torch.rand, batches=3)
    train, val = (
        tl.build_loader(data, accelerator, batch_size=5, name=n) for n in ("train", "val")
    )
    assert len(train) == 3
    drawn = torch.cat([*batches(train), *batches(train, epoch=1), *batches(val, purpose="eval")])
    assert len(drawn.unique()) == 45
    assert_equal(batches(val, purpose="eval"), batches(val, purpose="eval"))
    assert_equal(batches(train, epoch=1, start=2), batches(train, epoch=1)[2:])


def test_a_datasets_dataset_gives_tensors_with_the_batch_first(accelerator):
    import datasets

    rows = datasets.Dataset.from_dict({"x": [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], "text": ["a", "b"]})
    (batch,) = batches(tl.build_loader(rows, accelerator, batch_size=2, shuffle=False))
    assert_equal(batch["x"], torch.tensor([[1.0, 2, 3], [4, 5, 6]]))
    assert batch["text"] == ["a", "b"]


def test_any_nest_reaches_the_device_with_its_types():
    Pair = namedtuple("Pair", "a b")
    ids = torch.zeros(2, dtype=torch.int16)
    batch = OrderedDict({("color", -1): Pair(ids, [ids, "x"]), 3: ("a", "b"), "none": None})
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is OrderedDict and moved[3] == ("a", "b") and moved["none"] is None
    pair = moved["color", -1]
    assert pair.a.is_meta and pair.b[0].is_meta and pair.a.dtype == torch.int16 and pair.b[1] == "x"
    assert batch["color", -1].a is ids


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "'train' split is empty"),
        ([1], {"batch_size": 0}, "at least 1"),
        ([1], {"drop_last": True}, "drop_last leaves nothing"),
        ([1, 2], {"weights": [1]}, "2 samples"),
        ([1, 2], {"weights": [1, -1]}, "not negative"),
        (iter([1]), {}, "a length and an index"),
        (ChainDataset([]), {"weights": [1]}, "stream cannot be drawn"),
    ],
)
def test_mistakes_are_named(accelerator, dataset, options, message):
    with pytest.raises(tl.UserError, match=message):
        tl.build_loader(dataset, accelerator, **{"batch_size": 2, **options})


def test_objects_that_hold_tensors_are_moved_as_copies():
    @dataclass(frozen=True, slots=True)
    class Frozen:
        x: torch.Tensor
        note: str = field(init=False, default="text")

    class Plain:
        def __init__(self, x):
            self.x, self.rest = x, deque([SimpleNamespace(inner=Frozen(x))])

    batch = Plain(torch.ones(2))
    moved = to_device(batch, torch.device("meta"))
    inner = moved.rest[0].inner
    assert moved.x.is_meta and inner.x.is_meta and inner.note == "text"
    assert type(moved) is Plain and batch.x.is_cpu and batch.rest[0].inner.x.is_cpu


def test_sample_weights_are_read_again_at_each_epoch(accelerator):
    dataset = TensorDataset(torch.arange(3))
    dataset.sample_weights = [1, 0, 0]
    loader = tl.build_loader(dataset, accelerator, batch_size=3, weights=dataset.sample_weights)
    dataset.sample_weights = [0, 0, 1]
    assert batches(loader)[0][0].tolist() == [2, 2, 2]


def test_objects_that_refer_to_each_other_are_moved_once():
    parent = SimpleNamespace(x=torch.ones(1))
    parent.children = [SimpleNamespace(x=torch.ones(1), parent=parent)]
    moved = to_device(parent, torch.device("meta"))
    assert moved.children[0].x.is_meta and moved.children[0].parent is moved


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(1000))


@pytest.mark.parametrize("dataset", [range(1000), Counting()], ids=["indexed", "stream"])
def test_batches_that_have_been_used_are_freed(accelerator, dataset):
    batches, used = iter(tl.build_loader(dataset, accelerator, batch_size=2)), []
    for _ in range(40):
        used.append(weakref.ref(next(batches).micro_batches[0].data))
    assert sum(each() is not None for each in used) <= 2
