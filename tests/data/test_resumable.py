"""`tl.resumable`, and saved loaders in a custom training loop."""

import random
from itertools import islice

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import BatchSampler, ChainDataset, DataLoader, RandomSampler, TensorDataset

import trainlib as tl
from tests.support import assert_equal, on_processes


class Noisy:
    def __init__(self):
        self.read, self.generator = [], np.random.default_rng()

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.read.append(index)
        noise = random.random() + self.generator.normal() + getattr(self, "offset", 0)
        return torch.as_tensor(index), torch.as_tensor(index) + noise


class Buckets:
    """It shuffles with a generator of its own, and reuses its list."""

    def __init__(self):
        self.generator = random.Random(5)

    def __iter__(self):
        batch = []
        for index in self.generator.sample(range(22), 22):
            batch.append(index)
            if index % 3 == 0:
                yield batch
                batch.clear()


class Stateful:
    def __init__(self):
        self.indices, self.passes = list(range(22)), 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.indices)
        return iter(self.indices[self.passes :] + self.indices[: self.passes])


def set_offset(_):
    torch.utils.data.get_worker_info().dataset.offset = 100


LOADERS = {
    "shuffled": lambda data: DataLoader(data, 4, shuffle=True),
    "generator": lambda data: DataLoader(data, 4, True, generator=torch.Generator().manual_seed(1)),
    "sampler with state": lambda data: DataLoader(data, 4, sampler=Stateful()),
    "batch sampler": lambda data: DataLoader(data, batch_sampler=Buckets()),
    "workers": lambda data: DataLoader(data, 4, True, num_workers=2, worker_init_fn=set_offset),
    "no batches": lambda data: DataLoader(
        data, None, sampler=BatchSampler(RandomSampler(data), 4, False)
    ),
}


def read_epochs(loader, epochs=3):
    while loader.epoch < epochs:
        for batch in loader:
            yield batch, torch.rand(())


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("batches", [6, 9, 12])
def test_it_resumes_with_the_same_batches_and_draws_and_reads_nothing_again(
    accelerator, kind, batches
):
    first = tl.resumable(LOADERS[kind](Noisy()), accelerator)
    earlier = list(islice(rest := read_epochs(first), batches))
    tl.save_state("saved", {"loader": first})
    second = tl.resumable(LOADERS[kind](data := Noisy()), accelerator)
    tl.load_state("saved", {"loader": second})
    assert_equal(later := list(read_epochs(second)), list(rest))
    assert len({float(draw) for _, draw in earlier + later}) == len(earlier + later)
    assert not torch.equal(earlier[0][0][0], later[-6][0][0])
    if kind == "workers":
        assert later[0][0][1].min() > 90
    else:
        assert np.hstack(data.read).tolist() == torch.cat([b[0] for b, _ in later]).tolist()


def test_the_order_follows_the_scripts_seed_and_differs_between_loaders(accelerator):
    def orders(seed):
        torch.manual_seed(seed)
        pair = [tl.resumable(DataLoader(range(50), 50, True), accelerator) for _ in range(2)]
        return [next(iter(loader)).tolist() for loader in pair]

    assert orders(1) == orders(1) != orders(2) and orders(1)[0] != orders(1)[1]


def beside_a_prepared_loader():
    accelerator, results = Accelerator(cpu=True), []
    for options in ({}, {"drop_last": True}):
        plain = DataLoader(range(11), 2, **options)
        for loader in (tl.resumable(plain, accelerator), accelerator.prepare(plain)):
            batches = [(b.tolist(), accelerator.gather_for_metrics(b).tolist()) for b in loader]
            results.append((len(loader), batches))
    return results


def test_it_divides_and_gathers_as_a_prepared_loader_does():
    for results in on_processes(2, beside_a_prepared_loader):
        assert results[0] == results[1] and results[2] == results[3]


def test_what_cannot_be_resumed_is_refused_with_the_fix(accelerator):
    with pytest.raises(tl.UserError, match="build_loader"):
        tl.resumable(DataLoader(ChainDataset([])), accelerator)
    loader = tl.resumable(DataLoader(range(8), 2), accelerator)
    next(iter(loader))
    with pytest.raises(tl.UserError, match="batch size of 2"):
        tl.resumable(DataLoader(range(8), 4), accelerator).load_state_dict(loader.state_dict())


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_save_that_would_lose_accumulated_gradients_is_refused(by_hand):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1 if by_hand else 2)
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
    loader, refused = tl.resumable(DataLoader(torch.ones(4, 1)), accelerator), []
    for batch in loader:
        with accelerator.accumulate(model):
            model(batch).sum().backward()
        if loader.position % 2 == 0:
            optimizer.step()  # Its gradients stay, as when zero_grad comes first.
        try:
            tl.save_state(
                "saved", {"optimizer": optimizer} | ({"loader": loader} if by_hand else {})
            )
        except tl.UserError:
            refused.append(loader.position)
    assert refused == [1, 3]


@pytest.mark.parametrize("prepared", ["optimizer", "both", "neither"])
def test_a_schedule_counts_updates_under_accumulate(prepared):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    optimizer = tl.build_optimizer(model := nn.Linear(1, 1), type="SGD", lr=1.0)
    scheduler, rates = tl.build_scheduler(optimizer, type="linear", total_steps=4), []
    optimizer.register_step_pre_hook(lambda each, *_: rates.append(each.param_groups[0]["lr"]))
    optimizer = optimizer if prepared == "neither" else accelerator.prepare(optimizer)
    scheduler = accelerator.prepare(scheduler) if prepared == "both" else scheduler

    def train():
        for _ in range(16):
            with accelerator.accumulate(model):
                model(torch.ones(1)).backward(), optimizer.step(), scheduler.step()

    if prepared == "neither":
        with pytest.raises(tl.UserError, match="accelerator.prepare"):
            train()
    else:
        train()
        assert rates == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("stop_at", [10, 14])
@pytest.mark.parametrize("kind", ["DataLoader", "prepared", "resumable", "own loop"])
def test_train_one_epoch_and_a_saved_loader_resume_where_they_stood(accelerator, kind, stop_at):
    def run(folder, until=30):
        torch.manual_seed(0)
        data = TensorDataset(torch.randn(80, 4))
        model = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
        optimizer, progress = torch.optim.AdamW(model.parameters()), tl.Progress(10, epochs=3)
        state = {"model": model, "optimizer": optimizer, "progress": progress}
        loader = DataLoader(data, 8, shuffle=True)
        if kind == "prepared":
            loader = accelerator.prepare(loader)
        elif kind == "resumable":
            loader = state["loader"] = tl.resumable(loader, accelerator)
        elif kind == "own loop":
            loader = state["loader"] = tl.build_loader(data, accelerator, batch_size=8)
        if checkpoint := tl.find_checkpoint(folder):
            tl.load_state(checkpoint, state)
        options = {"compute_loss": lambda model, batch: model(batch[0]).square().mean()}
        while progress.step < until:
            if kind != "own loop":
                tl.train_one_epoch(
                    model, loader, optimizer, accelerator, progress=progress, until=until, **options
                )
                continue
            for batch in islice(loader, until - progress.step):
                tl.train_step(model, batch, optimizer, accelerator, **options)
                progress.advance()
        tl.save_state(folder, state)
        return progress.step, model.state_dict()

    assert run("stopped", stop_at)[0] == stop_at
    assert_equal(run("stopped"), run("whole"))


def test_zipped_loaders_give_whole_epochs_and_a_loop_inside_a_loop_is_refused(accelerator):
    a, b = (tl.resumable(DataLoader(range(16), 4), accelerator) for _ in range(2))
    assert [len(list(zip(a, b, strict=False))) for _ in range(3)] == [4, 4, 4]
    assert (b.epoch, b.position, b.step) == (3, 0, 12)
    with pytest.raises(tl.UserError, match="Two loops"):
        [list(a) for _ in a]


def test_a_validation_loader_is_saved_beside_gradients_that_were_applied(accelerator):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.1)
    val = tl.resumable(DataLoader(range(2)), accelerator)
    for _ in range(2):
        model(torch.ones(1)).backward(), optimizer.step(), list(val)
        tl.save_state("saved", {"optimizer": optimizer, "val": val})
    assert tl.find_checkpoint("saved")


def batches_of_train_one_epoch():
    accelerator, seen = Accelerator(cpu=True), []
    torch.manual_seed(accelerator.process_index)
    skipping = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(16), 2)), 2)
    for loader in (DataLoader(range(12), 12, shuffle=True), skipping):
        note = lambda _, batch, *__, **___: seen.append(batch.micro_batches[0].data.tolist()) or {}  # noqa: E731
        tl.train_one_epoch(None, loader, None, accelerator, step_fn=note)
    return seen


def test_a_processs_own_loader_has_its_own_order_and_a_skipping_one_is_divided_once():
    first, second = on_processes(2, batches_of_train_one_epoch)
    assert first[0] != second[0] and first[1:] == [[8, 9], [12, 13]]


def test_a_ramp_of_dataloaders_misses_no_sample_and_repeats_no_draw(accelerator):
    progress, rows, draws = tl.Progress(16, max_steps=60), [], []

    def note(model, batch, *_, **__):
        rows.extend((progress.epoch, row) for row in batch.micro_batches[0].data.tolist())
        draws.append(float(torch.rand(())))
        return {}

    while not progress.done:
        loader = DataLoader(range(32), [2, 4, 2, 8][progress.step // 5 % 4], shuffle=True)
        options = {"progress": progress, "step_fn": note, "until": progress.step // 5 * 5 + 5}
        tl.train_one_epoch(None, loader, None, accelerator, **options)
    assert len(set(draws)) == 60
    assert set(rows) >= {(epoch, row) for epoch in range(progress.epoch) for row in range(32)}


def test_a_peek_at_a_loaders_only_batch_uses_up_no_epoch_but_a_step_on_it_does(accelerator):
    loader = tl.resumable(DataLoader(range(4), 4), accelerator)
    next(iter(loader))
    assert loader.epoch == 0
    for _ in zip(range(1), loader, strict=False):
        torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1).step()
    assert loader.epoch == 1
