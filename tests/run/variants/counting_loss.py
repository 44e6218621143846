"""The toy recipe, with a loss that counts its calls and remembers its last batch."""

import os

from tests import toy
from tests.toy import build_data, build_model, describe  # noqa: F401

memory = {"calls": 0, "last": None}

if "UNDECLARED" not in os.environ:

    def build_state(model):
        return memory


def compute_loss(model, batch):
    x = batch["x"]
    if model.training:
        memory["calls"] += 1
        x = x * (1 if memory["last"] is None else memory["last"]) + 0.1 * memory["calls"]
        memory["last"] = batch["x"][0]
    return toy.compute_loss(model, batch | {"x": x})


loss_per_micro_batch = True
