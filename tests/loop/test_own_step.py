import pytest
import torch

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
