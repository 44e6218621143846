"""A user's DataLoader behaves under `resumable` and `train_one_epoch` as it does in torch."""

import gc
import multiprocessing
import os
import subprocess
import sys
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import trainlib as tl
from tests.support import ROOT
from trainlib.data.workers import _ToBePinned


def rows(batches):
    return [row for batch in batches for row in batch.tolist()]


def through_train_one_epoch(loader, accelerator, after_step=lambda: None, **options):
    seen = []

    def note(model, batch, *_, **__):
        seen.extend(batch.micro_batches[0].data.tolist())
        after_step()
        return {}

    tl.train_one_epoch(None, loader, None, accelerator, step_fn=note, **options)
    return seen


def test_zip_gives_the_shorter_loaders_steps_in_each_epoch(accelerator):
    short, long = (tl.resumable(DataLoader(range(n), 1, True), accelerator) for n in (10, 13))
    for pair in ((short, long), (long, short)):
        assert [len(list(zip(*pair, strict=False))) for _ in range(3)] == [10, 10, 10]


@pytest.mark.parametrize("trains", [False, True])
def test_after_a_break_the_next_pass_is_whole_and_in_another_order(accelerator, trains):
    loader = tl.resumable(DataLoader(range(20), 2, True), accelerator)
    begun = []
    for batch in islice(loader, 3):
        begun += batch.tolist()
        if trains:
            torch.optim.SGD([torch.zeros(1)], 0.1).step()
    assert (loader.epoch, loader.position) == (int(trains), 0)  # A mere peek uses up no epoch.
    whole = rows(loader)
    assert sorted(whole) == list(range(20)) and whole[:6] != begun


def test_passes_that_are_cut_short_without_training_resume_exactly_with_set_epoch(accelerator):
    first, second = (tl.resumable(DataLoader(range(20), 2, True), accelerator) for _ in "ab")
    rows(islice(first, 3))
    second.load_state_dict(first.state_dict())
    first.set_epoch(1), second.set_epoch(1)
    assert rows(first) == rows(second)


def test_a_look_at_one_batch_uses_up_no_epoch_and_shows_another_batch_each_time(accelerator):
    loader = tl.resumable(DataLoader(range(20), 5, True), accelerator)
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()
    assert loader.epoch == 0 and sorted(rows(loader)) == list(range(20))


def test_an_iterator_that_is_kept_neither_shortens_nor_ends_a_later_pass(accelerator):
    loader = tl.resumable(DataLoader(range(6), 2), accelerator)
    kept = iter(loader)
    next(kept)
    later = iter(loader)
    first = next(later).tolist()
    del kept
    assert loader.position == 1 and first + rows(later) == list(range(6))


@pytest.mark.parametrize("batches", [1, 3])
def test_only_the_first_pass_after_a_load_resumes_where_a_break_left_off(accelerator, batches):
    first, second = (tl.resumable(DataLoader(range(10), 2, True), accelerator) for _ in range(2))
    begun = rows(islice(first, batches))
    second.load_state_dict(first.state_dict())
    assert sorted(begun + rows(second)) == sorted(rows(second)) == list(range(10))


KEEPS_ITERATORS = """
import torch, trainlib as tl
accelerator = tl.build_accelerator()
plain = torch.utils.data.DataLoader(range(9), num_workers=1, persistent_workers=True)
ours = tl.build_loader(range(9), accelerator, batch_size=1, num_workers=1)
kept = [iter(tl.resumable(plain, accelerator)), iter(ours)]
list(map(next, kept))
torch.holds_this_module = lambda: None
"""


@pytest.mark.slow
def test_iterators_that_live_until_exit_end_in_silence():
    ended = subprocess.run([sys.executable, "-c", KEEPS_ITERATORS], cwd=ROOT, capture_output=True)
    assert ended.returncode == 0 and b"Traceback" not in ended.stderr


class FollowsTraining:
    def __init__(self):
        self.steps = 0

    def __iter__(self):
        for _ in range(4):
            yield self.steps

    def advance(self):
        self.steps += 1


def test_train_one_epoch_reads_a_sampler_no_further_ahead_than_torch(accelerator):
    sampler = FollowsTraining()
    loader = DataLoader(range(4), sampler=sampler)
    assert through_train_one_epoch(loader, accelerator, sampler.advance) == [0, 1, 2, 3]


def test_resumable_reads_a_sampler_no_further_ahead_than_accelerate(accelerator):
    def read(wrap):
        sampler, seen = FollowsTraining(), []
        for batch in wrap(DataLoader(range(4), sampler=sampler)):
            seen.append(batch.item())
            sampler.advance()
        return seen

    assert read(lambda loader: tl.resumable(loader, accelerator)) == read(accelerator.prepare)


class Calls:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function(index)


def process_id(_):
    return os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_workers_persist_if_the_dataloader_says_so_and_end_with_it(
    accelerator, persistent, wrapped
):
    others = set(multiprocessing.active_children())
    loader = DataLoader(Calls(process_id), num_workers=1, persistent_workers=persistent)
    if wrapped:
        loader = tl.resumable(loader, accelerator)
        workers = rows(islice(loader, 1)) + rows(loader)
    else:
        workers = [pid for _ in range(2) for pid in through_train_one_epoch(loader, accelerator)]
    assert len(set(workers)) == (1 if persistent else 2)
    del loader
    gc.collect()
    assert set(multiprocessing.active_children()) <= others


def test_a_pass_inside_an_epoch_leaves_its_persistent_workers_alone(accelerator):
    loader = DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    inner = []

    def score():
        inner.append(through_train_one_epoch(loader, accelerator))

    assert [through_train_one_epoch(loader, accelerator, score)] * 3 == inner
    assert inner[0] == list(range(6))


def test_without_in_order_a_slow_batch_is_overtaken(accelerator):
    has_begun = multiprocessing.get_context("fork").Event()
    dataset = Calls(lambda index: index if index or has_begun.wait(20) else -1)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "in_order": False}
    seen = []
    for batch in tl.resumable(DataLoader(dataset, **options), accelerator):
        seen.append(batch.item())
        has_begun.set()
    assert seen[0] == 1 and sorted(seen) == [0, 1, 2, 3]


def is_users_dataset(_):
    return torch.tensor([isinstance(get_worker_info().dataset, Calls)])


def test_a_worker_of_a_loader_without_batches_finds_the_users_dataset(accelerator):
    loader = DataLoader(Calls(is_users_dataset), None, num_workers=1)
    assert all(rows(tl.resumable(loader, accelerator)))


def worker_seed(_):
    return get_worker_info().seed


def keep_seed(_):
    info = get_worker_info()
    first_seed = info.seed
    info.dataset.function = lambda _: first_seed


@pytest.mark.parametrize("kind", ["DataLoader", "worker_init_fn", "resumable", "build_loader"])
def test_a_workers_seed_changes_with_the_epoch_and_the_seed(accelerator, kind):
    epochs = []
    for seed in (0, 1, 0):
        tl.seed_everything(seed)
        start = keep_seed if kind == "worker_init_fn" else None
        loader = DataLoader(Calls(worker_seed), 4, num_workers=1, worker_init_fn=start)
        if kind == "resumable":
            loader = tl.resumable(loader, accelerator)
        if kind == "build_loader":
            loader = tl.build_loader(Calls(worker_seed), accelerator, batch_size=4, num_workers=1)
        progress = tl.Progress(1)
        for _ in range(2):
            epochs.append(through_train_one_epoch(loader, accelerator, progress=progress)[0])
    assert len(set(epochs[:4])) == 4 and epochs[4:] == epochs[:2]


def test_draws_from_a_workers_seed_resume_exactly(accelerator):
    def build():
        loader = DataLoader(Calls(worker_seed), num_workers=2, persistent_workers=True)
        return tl.resumable(loader, accelerator)

    first, second = build(), build()
    rows(first)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert rows(second) == rows(batches)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are not forked")
def test_a_lambda_reaches_the_workers_where_a_fork_server_is_the_default(accelerator, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "forkserver")
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["forkserver", "fork"])
    loader = DataLoader(Calls(lambda index: 2 * index), num_workers=1)
    assert rows(tl.resumable(loader, accelerator)) == [0, 2, 4, 6]


def test_only_tensors_on_the_cpu_are_pinned(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: "pinned")
    elsewhere = torch.ones(2, device="meta")
    first, second = _ToBePinned([torch.ones(2), elsewhere]).pin_memory()
    assert first == "pinned" and second is elsewhere
