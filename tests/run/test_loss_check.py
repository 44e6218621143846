"""Where a step is cut, a loss that is not the mean of its parts' stops the run at its launch."""

from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.plain import SGD, assert_trains_like, plain_loop, write
from tests.support import FSDP, assert_equal, summary, train, train_forked, weights

TOKENS = """
import torch.nn.functional as F
def build_data():
    draws = torch.Generator().manual_seed(0)
    x = torch.randn(56, 9, 8, generator=draws)
    lengths = torch.randint(1, 10, (56, 1), generator=draws)
    y = x.argmax(2).where(torch.arange(9) < lengths, -100)
    return {"train": TensorDataset(x, y)}

def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

def compute_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())
"""
COUNTED = "def count_items(batch): return (batch[1] >= 0).sum()\n"
ZERO_HEAD = """
def layers():
    head = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(head.weight)
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), head)
"""
TIME_FIRST = """
def build_collate(split):
    return lambda rows: [torch.stack(column, 1) for column in zip(*rows)]
"""
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    rows, place = build_data()["train"], 0

    def __iter__(self):
        while True:
            self.place += 1
            yield self.rows[self.place % 56]

def build_data():
    return {"train": Stream()}
"""


def loss(expression, layers="nn.Linear(8, 8)"):
    return f"""
import torch.nn.functional as F
def layers(): return {layers}
def compute_loss(model, batch):
    x, y = batch
    fit = F.mse_loss(model(x)[:, :1], y)
    return {expression}
"""


IN_BATCH = loss("F.cross_entropy(model(x) @ x.T, torch.arange(len(x)))")
WRONG = {
    "a mean over tokens": (TOKENS, 8),
    "in micro-batches of one": (TOKENS, 1),
    "with dropout and a head of zeros": (TOKENS + ZERO_HEAD, 8),
    "with time first": (TOKENS + TIME_FIRST, 8),
    "from a stream": (TOKENS + STREAM, 8),
    "in-batch negatives": (IN_BATCH, 8),
    "a sum": (loss("fit * len(x)"), 8),
    "a noisy sum": (loss("(model(x + 0.01 * torch.randn_like(x)) - y).square().sum()"), 8),
    "class weights": (loss("F.cross_entropy(model(x), x.argmax(1), torch.arange(1.0, 9))"), 8),
    "noisy class weights": (
        loss("F.cross_entropy(model(x + torch.randn_like(x) / 9), x.argmax(1), torch.arange(8.0))"),
        8,
    ),
    "a term for training": (loss("fit + model.training * model(x).mean(0).square().sum()"), 8),
}
BLOCK = "nn.Sequential(nn.Linear(8, 8), {}, nn.Linear(8, 8))"
NO_AVERAGES = BLOCK.format("nn.BatchNorm1d(8, track_running_stats=False)")
ACT_NORM = """
class ActNorm(nn.Module):
    shift = None

    def forward(self, x):
        self.shift = x.detach().mean(0) if self.shift is None else self.shift
        return x - self.shift
"""
HONEST = {
    "counted tokens": TOKENS + COUNTED,
    "counted tokens with time first": TOKENS + COUNTED + TIME_FIRST,
    "diffusion": loss("F.mse_loss(model(x + torch.rand_like(y) * (e := torch.randn_like(x))), e)"),
    "a rare draw": loss("fit * (1 + 9 * (torch.rand(()) < 0.2))"),
    "a penalty on the weights": loss("fit + model.weight.square().sum()"),
    "BatchNorm": loss("fit", BLOCK.format("nn.BatchNorm1d(8)")),
    "BatchNorm with no averages": loss("fit", NO_AVERAGES),
    "a layer that its first batch sets up": ACT_NORM + loss("fit", BLOCK.format("ActNorm()")),
    "a spectral norm": loss("fit", "nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))"),
    "a loss for each micro-batch": IN_BATCH + "loss_per_micro_batch = True",
}


@pytest.mark.parametrize(("code", "size"), WRONG.values(), ids=WRONG)
def test_a_loss_that_depends_on_the_cut_stops_a_run_that_is_cut_and_no_other(code, size):
    with pytest.raises(tl.UserError, match="(?s)count_items.*compute_joint_loss"):
        train("run", write(code), f"--train.micro_batch_size {size} --train.max_steps 1")
    assert not Path("run").exists() or STREAM in code  # That is checked as the training reads it.
    assert summary(train("run", write(code), "--train.max_steps 1"))["status"] == "finished"


@pytest.mark.parametrize("code", HONEST.values(), ids=HONEST)
def test_an_honest_loss_goes_on_with_no_trace_of_the_check(code, capsys):
    options = "--train.micro_batch_size 8 --train.max_steps 2"
    train("run", write(code), options)
    is_excused = code == HONEST["diffusion"] or "loss_per_micro_batch" in code
    assert ("not compared" in capsys.readouterr().out) == is_excused
    train("unchecked", write(f"{code}\nloss_per_micro_batch = True"), options)
    assert_equal(weights("run"), weights("unchecked"))


def test_the_check_moves_no_stream_on():
    options = f"{write(TOKENS + COUNTED + STREAM)} {SGD} --train.max_steps 2"
    train("run", options, "--train.micro_batch_size 8")
    torch.testing.assert_close(weights("run"), weights(train("whole", options)))


@pytest.mark.slow
def test_two_processes_stop_and_with_the_cure_they_train_as_a_plain_loop():
    for how in ({}, FSDP):
        statuses, output = train_forked("run", write(TOKENS), processes=2, succeeds=False, **how)
        assert 2 in statuses and "count_items" in output
    code = TOKENS.replace("y)}", 'y), "val": TensorDataset(x, y)}') + COUNTED
    assert_trains_like(plain_loop(code), code)


SUMMED_AND_SQUEEZED = """
def layers(): return nn.Sequential(nn.Linear(8, 1), nn.Sigmoid())
def compute_loss(model, batch):
    target = (batch[1][:, 0] > 0).float()
    return nn.functional.binary_cross_entropy(model(batch[0]).squeeze(), target, reduction="sum")
"""


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("samples", [11, 56])
def test_a_loss_that_fails_on_a_lone_sample_is_checked_too(size, samples):
    options = f"--train.micro_batch_size {size} --train.max_samples {samples} --train.max_steps 1"
    with pytest.raises(tl.UserError, match="If it is a sum"):
        train("run", write(SUMMED_AND_SQUEEZED), options)
