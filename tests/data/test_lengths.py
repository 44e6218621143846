"""Batches of similar length."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import trainlib as tl
from tests.support import assert_same_run, train, train_forked, weights, write_recipe
from trainlib.data.order import grouped_by_length


def long_tailed(size):
    return (2.7 + 0.6 * torch.randn(size, generator=torch.Generator().manual_seed(0))).exp().ceil()


def epoch_of(loader, epoch, start=0):
    batches = loader.global_batches(epoch=epoch, start=start)
    return [batch.micro_batches[0].data[0].tolist() for batch in batches]


def test_little_is_padding_and_each_epoch_has_every_sample_in_new_batches(accelerator):
    lengths, dataset = long_tailed(5003), TensorDataset(torch.arange(5003))
    loader = tl.build_loader(dataset, accelerator, batch_size=32, lengths=lengths.tolist())
    first, second = epoch_of(loader, 0), epoch_of(loader, 1)
    assert sorted(index for batch in first for index in batch) == list(range(5003))
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.1 * lengths.sum()
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 3
    longest = torch.tensor([lengths[batch].max() for batch in first])
    assert torch.corrcoef(torch.stack([longest, torch.arange(157.0)]))[0, 1].abs() < 0.25
    assert epoch_of(loader, 1, start=100) == second[100:]


def test_drop_last_does_not_always_leave_out_the_same_lengths(accelerator):
    dataset, options = TensorDataset(torch.arange(20)), {"lengths": range(20), "drop_last": True}
    loader = tl.build_loader(dataset, accelerator, batch_size=8, **options)
    assert len({i for epoch in range(8) for batch in epoch_of(loader, epoch) for i in batch}) == 20


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40), st.integers(1, 50), st.booleans())
def test_it_only_reorders(lengths, batch_size, shuffle):
    order = torch.arange(len(lengths))
    grouped = grouped_by_length(order, torch.tensor(lengths).double(), batch_size, 0, 0, shuffle)
    assert sorted(grouped.tolist()) == order.tolist()


@pytest.mark.slow
def test_a_run_resumes_exactly_and_on_any_number_of_processes():
    recipe = write_recipe("Points.sample_lengths = property(lambda self: self.x[:, 0].abs())")
    options = [recipe, "--train.group_by_length --train.micro_batch_size 8 --model.norm false"]
    train_forked("run", *options, "--checkpoint.every 3", fault="SIGKILL train 41")
    assert_same_run(train("run", *options), train("whole", *options))
    train_forked("two", *options, processes=2)
    torch.testing.assert_close(weights("two"), weights("whole"))
    plain = train("plain", *options, "--train.group_by_length false")
    assert not torch.equal(weights(plain)["0.weight"], weights("whole")["0.weight"])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("", "needs a training dataset with an index and `sample_lengths`"),
        ("Points.sample_lengths = [1, 2]", r"203 samples, but lengths of shape \(2,\)"),
        ("Points.sample_lengths = [-1] * 203", "not negative"),
    ],
)
def test_missing_or_wrong_lengths_are_named(code, message):
    with pytest.raises(tl.UserError, match=message):
        train("run", write_recipe(code), "--train.group_by_length")
