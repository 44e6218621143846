"""Data that draws from generators of its own."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

import trainlib as tl

RNG = np.random.default_rng()


class Drawn(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.draw()


class Global(Drawn):
    def __getitem__(self, index):
        return self.noise()

    def noise(self):
        return sum(RNG.random() for _ in range(2))


class Lazy(Drawn):
    def __getitem__(self, index):
        self.draw = self.draw or random.Random().random
        return self.draw()


class Stream(IterableDataset):
    def __init__(self):
        self.rng = np.random.RandomState()

    def __iter__(self):
        return (self.rng.rand() for _ in range(8))


def deep():
    inner = SimpleNamespace(steps=[{"rng": random.Random()}])
    parts = [Subset(Drawn(float), [])] * 70 + [Drawn(lambda: inner.steps[0]["rng"].random())]
    return Subset(ConcatDataset(parts), range(8))


def torchs():
    generator = torch.Generator()
    generator.seed()
    return partial(torch.rand, generator=generator)


def collate():
    draw = torchs()
    return {"dataset": range(8), "collate_fn": lambda rows: draw(len(rows))}


KINDS = {
    "method": lambda: {"dataset": Drawn(np.random.default_rng().random)},
    "module": lambda: {"dataset": Global(None)},
    "made at first use": lambda: {"dataset": Lazy(None)},
    "deep": lambda: {"dataset": deep()},
    "stream": lambda: {"dataset": Stream()},
    "generated": lambda: {"dataset": tl.GeneratedData(torchs(), samples=8)},
    "collate": collate,
}


def values(loader, **where):
    return [v for b in loader.global_batches(**where) for v in b.micro_batches[0].data.tolist()]


@pytest.mark.parametrize("kind", KINDS)
def test_draws_are_fresh_and_depend_on_the_step_alone(accelerator, kind):
    def build(**options):
        return tl.build_loader(accelerator=accelerator, batch_size=2, **KINDS[kind](), **options)

    loader = build()
    first, second = values(loader), values(loader, epoch=1)
    assert len({*first, *second}) == 16
    assert values(build(num_workers=2)) == first
    assert values(build(), epoch=1, start=1) == second[2:]


@pytest.mark.parametrize("kind", ["module", "stream"])
def test_validation_draws_the_same_each_time_and_leaves_no_trace(accelerator, kind):
    dataset = KINDS[kind]()["dataset"]
    generator = getattr(dataset, "rng", RNG)
    twin, loader = copy.deepcopy(generator), tl.build_loader(dataset, accelerator, batch_size=2)
    assert values(loader, purpose="eval") == values(loader, purpose="eval")
    assert generator.random() == twin.random()


def test_two_generators_draw_alike_only_if_they_did_before(accelerator):
    generators = [random.Random(0), random.Random(0), random.Random(1)]
    dataset = Drawn(lambda: torch.tensor([each.random() for each in generators]))
    for image, mask, other in values(tl.build_loader(dataset, accelerator, batch_size=2)):
        assert image == mask != other


class ByIndex(Drawn):
    def __getitem__(self, index):
        self.draw.seed(index)
        return self.draw.random()


class ByPass(Stream):
    def __iter__(self):
        self.rng.seed(5)
        yield from super().__iter__()


@pytest.mark.parametrize("dataset", [ByIndex(random.Random()), ByPass()], ids=["sample", "pass"])
def test_data_that_seeds_its_generator_itself_keeps_its_numbers(accelerator, dataset):
    loader = tl.build_loader(dataset, accelerator, batch_size=2, shuffle=False)
    plain = torch.cat(list(torch.utils.data.DataLoader(dataset, 2)))
    assert values(loader) == plain.tolist()


def test_the_shuffle_of_a_datasets_stream_keeps_its_seed(accelerator):
    rows = datasets.Dataset.from_dict({"id": range(20)}).to_iterable_dataset(num_shards=4)
    stream = rows.shuffle(seed=0, buffer_size=8).skip(5)
    (batch,) = tl.build_loader(stream, accelerator, batch_size=20)
    assert batch.micro_batches[0].data["id"].tolist() == [row["id"] for row in stream]
