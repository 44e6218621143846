"""The helpers seed the global generators, and give them back to the script afterwards."""

import random
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainlib as tl
from tests.support import assert_equal, on_processes
from trainlib.seeding import LAST

X = torch.arange(16.0)[:, None] / 16


class SeedsTorch:
    """As datasets do that transform an image and its mask alike."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        torch.manual_seed(np.random.randint(1000))
        return X[index]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(X)


LOADERS = {
    "build_loader": lambda accelerator: tl.build_loader(X, accelerator, batch_size=4),
    "seeds torch": lambda accelerator: tl.build_loader(SeedsTorch(), accelerator, batch_size=4),
    "stream": lambda accelerator: tl.build_loader(Stream(), accelerator, batch_size=4),
    "resumable": lambda accelerator: tl.resumable(DataLoader(X, 4, True), accelerator),
    "DataLoader": lambda _: DataLoader(X, 4, True, generator=torch.Generator().manual_seed(1)),
}


@pytest.fixture(autouse=True)
def without_seed_everything():
    LAST["seed"] = None


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def first_draws(number):
    seed(number)
    return draws()


def noisy_loss(model, x):
    return (model(x) - sum(draws())).square().mean()


def build():
    model = nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1)


def one_epoch(model, loader, optimizer, accelerator, **options):
    tl.train_one_epoch(model, loader, optimizer, accelerator, **options)


def custom_loop(model, loader, optimizer, accelerator, **options):
    for batch in loader:
        tl.train_step(model, batch, optimizer, accelerator, **options)


def zipped(model, loader, optimizer, accelerator, **options):
    longer = tl.build_loader(range(9), accelerator, batch_size=1, seed=0)
    for batch, _ in zip(loader, longer, strict=False):
        tl.train_step(model, batch, optimizer, accelerator, **options)


def one_batch(model, loader, optimizer, accelerator, **options):
    tl.train_step(model, next(iter(loader)), optimizer, accelerator, **options)


def failing_loss(model, x):
    raise ZeroDivisionError


@pytest.mark.parametrize("compute_loss", [noisy_loss, failing_loss])
@pytest.mark.parametrize(
    ("loop", "kind"),
    [(one_epoch, kind) for kind in LOADERS]
    + [(loop, kind) for loop in (custom_loop, zipped) for kind in ("build_loader", "resumable")]
    + [(custom_loop, "seeds torch"), (one_batch, "build_loader")],
)
def test_the_scripts_draws_continue_as_if_there_had_been_no_training(
    accelerator, loop, kind, compute_loss
):
    model, optimizer = build()
    loader = LOADERS[kind](accelerator)
    seed(7)
    with suppress(ZeroDivisionError):
        loop(model, loader, optimizer, accelerator, compute_loss=compute_loss)
    assert draws() == first_draws(7)


def test_a_step_in_its_parts_gives_the_generators_back(accelerator):
    model, optimizer = build()
    batch = next(iter(LOADERS["build_loader"](accelerator)))
    seed(7)
    step = tl.Step(model, batch, optimizer, accelerator)
    for data in step.micro_batches():
        step.backward(noisy_loss(model, data))
    step.update()
    assert draws() == first_draws(7)


def test_batches_without_a_seed_draw_as_in_a_plain_loop(accelerator):
    seen = []

    def record(*_, **__):
        seen.append(draws())
        return {}

    seed(7)
    for _ in range(2):
        tl.train_one_epoch(None, [X, X], None, accelerator, step_fn=record)
    assert seen == [first_draws(7), draws(), draws(), draws()]


@pytest.mark.parametrize("kind", ["build_loader", "resumable"])
def test_an_iterator_that_is_dropped_late_leaves_a_newer_seed_alone(accelerator, kind):
    iterator = iter(LOADERS[kind](accelerator))
    next(iterator)
    seed(7)
    del iterator
    assert draws() == first_draws(7)


def test_an_iterator_that_is_kept_does_not_hinder_a_later_epoch(accelerator):
    model, optimizer = build()
    loader = LOADERS["build_loader"](accelerator)
    iterator = iter(loader)
    next(iterator)
    seed(7)
    one_epoch(model, loader, optimizer, accelerator, compute_loss=noisy_loss)
    assert draws() == first_draws(7)


def test_torchs_seed_reaches_the_order_and_the_draws_of_a_loader_without_one(accelerator):
    def first_step(number):
        torch.manual_seed(number)
        (batch,) = tl.build_loader(X, accelerator, batch_size=16)
        batch.reseed("forward", accelerator.device)
        return batch.micro_batches[0].data.tolist(), draws()

    first, second = first_step(1), first_step(2)
    assert first == first_step(1)
    assert first[0] != second[0] and first[1] != second[1]


def own_samples():
    accelerator = tl.build_accelerator()
    LAST["seed"] = None
    torch.manual_seed(accelerator.process_index)
    (batch,) = tl.build_loader(range(16), accelerator, batch_size=16)
    return batch.micro_batches[0].data.tolist()


def test_processes_with_different_seeds_draw_one_order():
    first, second = on_processes(2, own_samples)
    assert sorted(first + second) == list(range(16))


@pytest.mark.parametrize("stop_at", [3, 4, 6])
@pytest.mark.parametrize("kind", ["build_loader", "resumable", "DataLoader"])
def test_an_unseeded_script_that_draws_in_jobs_and_between_epochs_resumes_from_a_job(
    accelerator, kind, stop_at
):
    def run(checkpoint=None):
        model, optimizer = build()
        loader = LOADERS[kind](accelerator)
        progress, hooks = tl.Progress(4, epochs=3), tl.Hooks()
        state = {"model": model, "progress": progress}
        if kind == "resumable":
            state["loader"] = loader
        if checkpoint:
            tl.load_state(checkpoint, state)

        @hooks.every(1)
        def save():
            tl.save_state(f"step-{progress.step}", state)

        @hooks.every(3)
        def shake():
            model.bias.data += sum(draws())

        hooks.run_jobs(progress)
        while not progress.done:
            if not progress.step_in_epoch:
                shake()
            options = {"compute_loss": noisy_loss, "progress": progress, "hooks": hooks}
            one_epoch(model, loader, optimizer, accelerator, **options)
        return model.state_dict(), draws()

    whole = run()
    assert_equal(run(f"step-{stop_at}"), whole)


def test_a_script_that_draws_after_until_resumes_from_a_job_at_that_step(accelerator):
    model, optimizer = build()
    progress, hooks = tl.Progress(4), tl.Hooks()
    hooks.every(2)(lambda: tl.save_state("saved", {"progress": progress}))
    loader = LOADERS["build_loader"](accelerator)
    options = {"compute_loss": noisy_loss, "progress": progress, "hooks": hooks}
    seed(7)
    one_epoch(model, loader, optimizer, accelerator, until=2, **options)
    tl.load_state("saved", {})
    assert draws() == first_draws(7)


@pytest.mark.parametrize("stop_at", [3, 4, 6])
@pytest.mark.parametrize("kind", ["build_loader", "resumable"])
def test_an_unseeded_custom_loop_over_zipped_loaders_that_draws_between_epochs_resumes(
    accelerator, kind, stop_at
):
    def run(checkpoint=None):
        model, optimizer = build()
        first, second = (LOADERS[kind](accelerator) for _ in range(2))
        state = {"model": model, "first": first, "second": second}
        step = tl.load_state(checkpoint, state)["step"] if checkpoint else 0
        for _ in range(first.epoch, 3):
            for pair in zip(first, second, strict=False):
                for batch in pair:
                    tl.train_step(model, batch, optimizer, accelerator, compute_loss=noisy_loss)
                step += 1
                tl.save_state(f"step-{step}", state, extra={"step": step})
            model.bias.data += sum(draws())
        return model.state_dict(), step

    whole = run()
    assert_equal(run(f"step-{stop_at}"), whole)


def test_a_checkpoint_without_a_drawn_seed_continues_with_seed_0(accelerator):
    def rest_of_epoch(**options):
        loader = tl.build_loader(X, accelerator, batch_size=4, **options)
        progress, seen = tl.Progress(4), []
        progress.advance()

        def record(model, batch, *_, **__):
            seen.append(batch.micro_batches[0].data.tolist())
            return {}

        one_epoch(None, loader, None, accelerator, progress=progress, step_fn=record)
        loader.load_state_dict({"place": (0, 1)})
        return seen, [batch.micro_batches[0].data.tolist() for batch in loader]

    assert rest_of_epoch() == rest_of_epoch(seed=0)


def test_the_generators_are_copied_once_in_an_epoch_and_not_at_each_step(accelerator, monkeypatch):
    model, optimizer = build()
    copies, get_state = [], np.random.get_state
    monkeypatch.setattr(np.random, "get_state", lambda: copies.append(1) or get_state())
    loader = tl.build_loader(X, accelerator, batch_size=1)
    for loop in (one_epoch, custom_loop):
        loop(model, loader, optimizer, accelerator, compute_loss=noisy_loss)
    assert len(copies) == 2
