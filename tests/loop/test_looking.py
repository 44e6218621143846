"""Evaluation leaves the model as it found it."""

import copy
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import assert_equal

BATCHES = [torch.ones(2, 1)] * 3


def test_an_embedding_that_renormalises_itself_is_put_back(accelerator):
    model = nn.Embedding(3, 8, max_norm=0.1)
    before = copy.deepcopy(model.state_dict())
    tl.evaluate(model, [torch.arange(3)], accelerator)
    assert tl.predict(model, [torch.arange(3)], accelerator)["output"].norm(dim=1).max() < 0.11
    assert_equal(model.state_dict(), before)


def test_the_last_hook_sees_what_the_passes_left_and_its_own_changes_stay(accelerator):
    class Model(nn.Linear):
        def on_eval_step_after(self):
            self.seen += 1
            self.phase = 9

        def on_eval_after(self, metrics):
            metrics["seen"] = self.seen.item()
            self.bias.data.fill_(7)
            self.phase = 2

    model, hooks = Model(1, 1), tl.Hooks()
    model.seen, model.phase = nn.Buffer(torch.zeros(())), 1
    hooks.register(model)
    assert tl.evaluate(model, BATCHES, accelerator, hooks=hooks)["seen"] == 3
    assert (model.seen.item(), model.bias.item(), model.phase) == (0, 7, 2)


def test_a_cache_that_train_mode_empties_stays_empty(accelerator):
    class Model(nn.Linear):
        def train(self, mode=True):
            if mode:
                self.cache = {}
            return super().train(mode)

        def forward(self, x):
            return x * self.cache.setdefault("weight", self.weight.clone())

    model = Model(1, 1).train()
    tl.evaluate(model, BATCHES, accelerator)
    assert model.cache == {}


def test_it_is_put_back_after_an_error_too(accelerator):
    def compute_loss(model, batch):
        model.weight += 1
        raise KeyError

    model = nn.Linear(1, 1)
    before = model.weight.clone()
    with pytest.raises(KeyError):
        tl.evaluate(model, BATCHES, accelerator, compute_loss=compute_loss)
    assert_equal(model.weight, before)


def test_nested_predictions_and_dataclasses_come_to_the_host_as_copies(accelerator):
    @dataclass
    class Found:
        boxes: list

    row = torch.ones(4, dtype=torch.bfloat16)
    outputs = tl.predict(
        nn.Identity(), BATCHES, accelerator, predict_fn=lambda *_: Found([{"box": [row]}] * 2)
    )
    assert_equal(outputs, {"boxes": [{"box": [torch.ones(4)]}] * 6})


def test_what_a_layer_carries_in_its_attributes_is_put_back(accelerator):
    class Recurrent(nn.Module):
        def forward(self, x):
            self.hidden, self.new = x.sum(), True
            self.total.add_(1)
            self.memory.append(x)
            return self.hidden

        def on_eval_before(self):
            self.phase = "validating"

    model, hooks = Recurrent(), tl.Hooks()
    model.hidden, model.total, model.memory, model.phase = None, torch.zeros(()), [], "training"
    hooks.register(model)
    tl.evaluate(model, BATCHES, accelerator, hooks=hooks)
    assert (model.hidden, model.total, model.memory, model.phase) == (None, 0, [], "training")
    assert not hasattr(model, "new")


@pytest.mark.parametrize("layers", [2, 100])
def test_the_generators_of_layers_hooks_and_the_loss_are_put_back(layers, accelerator):
    in_layer, in_hook, in_loss = generators = [random.Random(seed) for seed in range(3)]

    def compute_loss(model, batch):
        return model(batch).mean() * in_loss.random() * model[-1].noise["source"].random()

    model = nn.Sequential(*(nn.Identity() for _ in range(layers)))
    model[-1].noise = {"source": in_layer}
    model[0].register_forward_hook(lambda module, inputs, output: output * in_hook.random())
    tl.evaluate(model, BATCHES, accelerator, compute_loss=compute_loss)
    tl.evaluate(tl.prepare_model(model, compute_loss, accelerator), BATCHES, accelerator)
    assert [each.random() for each in generators] == [random.Random(n).random() for n in range(3)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_is_put_back(accelerator):
    model = torch.jit.script(nn.Linear(1, 1))
    before = model.weight.clone()
    tl.evaluate(model, BATCHES, accelerator, compute_loss=lambda m, b: m.weight.add_(1).sum())
    assert_equal(model.weight, before)


def test_a_renamed_entry_is_put_back(accelerator):
    model = nn.Identity()
    model.table = {"old": 1}

    def compute_loss(model, batch):
        model.table["new"] = model.table.pop("old")
        return batch.sum()

    tl.evaluate(model, BATCHES[:1], accelerator, compute_loss=compute_loss)
    assert model.table == {"old": 1}


def test_predictions_that_needed_gradients_come_without_them(accelerator):
    predict_fn = torch.enable_grad()(lambda model, batch: {"y": (y := model(batch)), "z": [*y]})
    outputs = tl.predict(nn.Linear(1, 1), BATCHES, accelerator, predict_fn=predict_fn)
    assert not outputs["y"].requires_grad and not outputs["z"][0].requires_grad
