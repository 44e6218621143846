"""The shortcuts of the loss give what each sample gives alone."""

import random

import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from recipes import language
from recipes.language import loss
from tests.recipes.language.test_recipe import tiny_model

pytestmark = pytest.mark.slow

SAMPLES = [
    {"tokens": [5, 6, 7, 8, 9, 3, 4], "labels": [-100, -100, 7, -100, -100, 3, 4]},
    {"tokens": [5, 6, 9], "labels": [-100, 6, 9]},
    {"tokens": [9, 6, 7, 8, 4], "labels": [-100, -100, -100, -100, 4]},
    {"tokens": [5, 6, 9], "labels": [-100, -100, 9]},
]
MAMBA = {"mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4, "attn_layer_indices": [0]}


def one_by_one(model, samples):
    pairs = [(torch.tensor([s["tokens"]]), torch.tensor(s["labels"])) for s in samples]
    logits = [model(input_ids=tokens, use_cache=False).logits[0, :-1] for tokens, _ in pairs]
    return F.cross_entropy(torch.cat(logits).float(), torch.cat([each[1:] for _, each in pairs]))


def with_gradients(value, model):
    return value, torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize(
    ("kind", "options", "packs_up_to", "has_separate_head"),
    [
        ("llama", {}, float("inf"), True),
        ("gpt2", {}, float("inf"), True),
        ("gemma3_text", {"head_dim": 8, "final_logit_softcapping": 2.0}, 4096, True),
        ("mistral", {"sliding_window": 4}, 4, True),  # A sample is longer than that.
        ("granite", {"logits_scaling": 1.01}, float("inf"), False),
        ("mixtral", {"sliding_window": None}, float("inf"), True),
        ("lfm2", {"layer_types": ["conv"]}, 0, True),
        ("falcon_h1", {"mamba_d_ssm": 16, **MAMBA}, 0, True),
        ("bloom", {}, 0, True),
    ],
)
def test_loss_and_gradients_are_those_of_each_sample_alone(
    kind, options, packs_up_to, has_separate_head, monkeypatch
):
    monkeypatch.setattr(loss, "_MOST_LOGITS", 3 * 11)
    model = tiny_model(kind, initializer_range=0.2, **options).eval()
    expected = with_gradients(one_by_one(model, SAMPLES), model)
    loss.find_shortcuts(model)
    assert (model.packs_up_to, model.has_separate_head) == (packs_up_to, has_separate_head)
    got = with_gradients(language.compute_loss(model, language.pad(SAMPLES)), model)
    torch.testing.assert_close(got, expected)


def test_a_part_of_a_batch_has_the_loss_of_its_own_samples():
    loss.find_shortcuts(model := tiny_model("llama", initializer_range=0.2).eval())
    batch = language.pad(SAMPLES)
    part = {name: each[1:3] if len(each) == len(SAMPLES) else each for name, each in batch.items()}
    torch.testing.assert_close(language.compute_loss(model, part), one_by_one(model, SAMPLES[1:3]))


def test_a_model_with_layer_norms_has_its_shortcuts_in_half_precision_too():
    loss.find_shortcuts(model := tiny_model("gpt2").bfloat16())
    assert model.packs_up_to and model.has_separate_head


def test_a_faint_leak_between_samples_is_found_in_half_precision():
    model = tiny_model("llama").bfloat16()
    model.model.norm.register_forward_pre_hook(
        lambda _, inputs: inputs[0] + 1e-4 * F.pad(inputs[0], (0, 0, 1, -1))
    )
    loss.find_shortcuts(model)
    assert model.packs_up_to == 0


def test_a_padded_batch_still_generates_as_before():
    model = tiny_model("llama", initializer_range=0.2).eval()
    inputs = torch.tensor([[0, 0, 5], [7, 6, 5]])
    options = {"attention_mask": inputs.sign(), "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(inputs, **options)
    loss.find_shortcuts(model)
    assert model.generate(inputs, **options).equal(expected)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.calls.append((str(function), arguments, options or {}))
        return function(*arguments, **(options or {}))

    def named(self, part):
        return [call[1:] for call in self.calls if part in call[0]]


def test_it_computes_each_beginning_once_and_few_logits_at_a_time_with_no_mask_or_wait(monkeypatch):
    monkeypatch.setattr(loss, "_MOST_LOGITS", 3 * 11)
    loss.find_shortcuts(model := tiny_model("llama"))
    batch = language.pad(SAMPLES)
    with Watch() as watch:
        language.compute_loss(model, batch)
    ((arguments, _),) = watch.named("embedding")
    assert arguments[1].tolist() == [[5, 6, 7, 8, 9, 3, 9, 6, 7, 8]]
    assert [len(arguments[0]) for arguments, _ in watch.named("log_softmax")] == [3, 3, 1]
    calls = watch.named("flash_attention")
    assert [arguments[0].size(2) for arguments, _ in calls] == [6, 2, 4, 2]
    for arguments, options in calls:
        assert arguments[4] is True and options.get("attn_mask") is None  # `is_causal`
    assert not watch.named("local_scalar") and not watch.named("aten.nonzero")


def test_a_batch_that_is_padded_for_compiling_has_the_same_loss_in_layers_that_are_not_compiled():
    loss.find_shortcuts(model := tiny_model("llama", initializer_range=0.2).eval())
    layer = model.model.layers[0]
    layer.forward = torch.compiler.disable(layer.forward)
    compiled = torch.compile(language.compute_loss, backend="eager", dynamic=False)
    torch.testing.assert_close(compiled(model, language.pad(SAMPLES)), one_by_one(model, SAMPLES))


@pytest.mark.parametrize("packs", [True, False])
def test_compiled_chats_of_any_length_take_a_few_graphs(packs):
    config = transformers.GPT2Config(vocab_size=50, n_positions=100, n_embd=8, n_layer=1, n_head=1)
    loss.find_shortcuts(model := transformers.AutoModelForCausalLM.from_config(config).eval())
    model.longest_sample, model.packs_up_to = 100, 100 * packs
    graphs, draw = [], random.Random(0)
    torch.compiler.reset()
    compiled = torch.compile(
        language.compute_loss, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    )
    for _ in range(12):
        blocks = [draw.choices(range(50), k=draw.randint(20, 101)) for _ in range(3)]
        batch = language.pad(blocks)
        torch.testing.assert_close(compiled(model, batch), language.compute_loss(model, batch))
    assert 1 <= len(graphs) <= 4
