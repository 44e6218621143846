from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support import assert_equal, on_processes, train, write_recipe
from trainlib.distributed import collectives


def test_small_tensors_of_one_type_share_a_message(monkeypatch):
    monkeypatch.setattr(collectives, "_BUCKET_BYTES", 40)
    tensors = [
        torch.randn(2, 3).T,
        torch.arange(3),
        torch.randn(4),
        torch.randn(20),
        torch.ones(()),
    ]
    doubled, sizes = [2 * tensor for tensor in tensors], []
    collectives.run_in_buckets(lambda message: sizes.append(message.mul_(2).numel()), tensors)
    assert sizes == [10, 3, 20, 1]
    assert_equal(tensors, doubled)


OWN_STEP = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    (result := compute_loss(model, batch))["loss"].backward()
    optimizer.step()
    return result
"""


def float32_messages(recipe):
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        train("run", recipe, "--train.max_steps 3")
    return sum(call.args[0].dtype == torch.float32 for call in all_reduce.call_args_list)


@pytest.mark.slow
def test_a_recipes_own_step_sends_its_gradients_in_one_message_after_backward_and_one_at_its_step():
    assert on_processes(2, float32_messages, write_recipe(OWN_STEP)) == [6, 6]
