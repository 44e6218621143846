import pytest
import torch

from tests.plain import SGD, plain_loop, write
from tests.support import column, train, train_forked, weights, write_recipe

OPTIONS = (
    "--data.noise 0 --model.dropout 0 --model.norm false --train.clip_grad_norm 0.3 --data.size 193"
)
STEP = """
def own(model, batch, optimizer):
    optimizer.zero_grad()
    result = compute_loss(model, batch)
    result["loss"].backward()
    optimizer.step()
    return {**result, "loss": result["loss"].repeat(3), "mine": 7}
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("home", ["train_step = own", "nn.Sequential.train_step = own"])
def test_an_own_train_step_takes_over_and_equals_the_built_in_one(home, processes):
    train("built-in", OPTIONS)
    train_forked("own", write_recipe(STEP + home), OPTIONS, processes=processes)
    torch.testing.assert_close(weights("own"), weights("built-in"))
    assert set(column("own", "train/mine").values()) == {7}
    assert column("own", "train/loss") == pytest.approx(column("built-in", "train/loss"), abs=1e-5)


BY_HAND = {
    "clipped": "loss.backward(); nn.utils.clip_grad_norm_(model.parameters(), 0.1)",
    "a backward for each sample": (
        "for x, y in zip(*batch): (compute_loss(model, (x, y)) / len(batch[0])).backward()"
    ),
    "after a search that one process ends sooner": (
        "for _ in range(1 + (batch[1][0] > 0)): model(batch[0]).sum().backward()\n"
        "    optimizer.zero_grad(); loss.backward()"
    ),
    "set": "for p in model.parameters(): p.grad = torch.autograd.grad(loss, p, None, True)[0]",
}


@pytest.mark.slow
@pytest.mark.parametrize("work", BY_HAND.values(), ids=BY_HAND)
def test_on_two_processes_it_can_work_on_its_gradients_as_in_a_plain_loop(work):
    code = f"""
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = compute_loss(model, batch)
    {work}
    optimizer.step()
    return loss
"""
    expected = plain_loop("", clip=0.1 if "clip" in work else None)
    train_forked("run", write(code), SGD, "--train.micro_batch_size 10", processes=2)
    torch.testing.assert_close(weights("run"), dict(expected.state_dict()))


@pytest.mark.slow
def test_an_optimizer_that_the_step_was_not_given_is_clipped_too():
    code = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = compute_loss(model, batch)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    return loss
"""
    expected = plain_loop("", lambda model: torch.optim.SGD(model.parameters(), 0.05), clip=0.1)
    train_forked("run", write(code), SGD, "--train.clip_grad_norm 0.1")
    torch.testing.assert_close(weights("run"), dict(expected.state_dict()))
