import torch
from hypothesis import given
from hypothesis import strategies as st

from trainlib.data.batch_sampler import BatchSampler
from trainlib.data.order import epoch_order

sizes = st.integers(1, 120)


@given(
    sizes,
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 5),
    st.integers(1, 5),
    st.booleans(),
    st.data(),
)
def test_each_sample_is_used_once_even_if_the_layout_changes_on_resume(
    size, batch, micro, before, after, drop_last, data
):
    order = epoch_order(size, seed=3, epoch=1, shuffle=True, weights=None)
    steps = size // batch if drop_last else -(-size // batch)
    stop = data.draw(st.integers(0, steps))
    numbered = []
    for processes, start, end in ((before, 0, stop), (after, stop, steps)):
        sampler = BatchSampler(size, batch, micro, processes, drop_last)
        ranks = [
            list(sampler.index_batches(order, rank=r, epoch=1, start=start))[: end - start]
            for r in range(processes)
        ]
        for batches in zip(*ranks, strict=True):
            assert len({len(own.micro_batches) for own in batches}) == 1
            cuts = [cut for own in batches for cut in own.micro_batches]
            assert all(0 < len(cut.data) <= micro for cut in cuts)
            real = [(s.number, s.data.tolist()) for s in cuts if s.samples]
            assert sum(len(indices) for _, indices in real) == batches[0].samples
            numbered += real
    assert sorted(order.tolist()) == list(range(size))
    assert [i for _, indices in sorted(numbered) for i in indices] == order[
        : steps * batch
    ].tolist()
    assert len({number for number, _ in numbered}) == len(numbered)


def test_numbers_do_not_repeat_between_epochs():
    sampler = BatchSampler(10, 4, 3, 1)
    batches = [
        h
        for e in range(3)
        for h in sampler.index_batches(torch.arange(10), rank=0, epoch=e, start=0)
    ]
    numbers = [cut.number for own in batches for cut in own.micro_batches]
    assert len(set(numbers)) == len(numbers) == 15


def test_the_order_depends_on_seed_and_epoch_alone():
    first = epoch_order(50, 0, 0, True, None).tolist()
    torch.rand(5)
    assert epoch_order(50, 0, 0, True, None).tolist() == first
    assert epoch_order(50, 0, 1, True, None).tolist() != first
    assert epoch_order(50, 1, 0, True, None).tolist() != epoch_order(50, 0, 1, True, None).tolist()


def test_weights_set_how_often_a_sample_is_drawn():
    weights = torch.tensor([0.0, 1.0, 3.0, 0.0], dtype=torch.float64).repeat(2500)
    counts = (epoch_order(10_000, 0, 0, True, weights) % 4).bincount(minlength=4)
    assert counts[0] == counts[3] == 0
    assert abs(counts[2] / 10_000 - 0.75) < 0.02


def test_a_micro_batch_of_one_borrows_from_its_neighbour():
    (own,) = BatchSampler(9, 16, 8, 1).index_batches(torch.arange(9), 0, 0, 0)
    assert [len(cut.data) for cut in own.micro_batches] == [7, 2]
