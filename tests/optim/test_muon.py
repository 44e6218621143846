import copy

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import assert_equal

MUON = {"type": "Muon", "lr": 0.02, "rest": {"type": "AdamW", "lr": 3e-3}}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5)
        self.tokens, self.positions = nn.Embedding(5, 8), nn.Parameter(torch.zeros(4, 8))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)

    def forward(self, ids):
        return self.head(self.block(self.tokens(ids) + self.positions))


def names(optimizer):
    return {name for group in optimizer.param_groups for name in group["param_names"]}


HIDDEN = {
    *("block.self_attn.in_proj_weight", "block.self_attn.out_proj.weight"),
    *("block.linear1.weight", "block.linear2.weight"),
}


def train(model, optimizers, steps=3):
    ids = torch.arange(8).view(2, 4) % 5
    for _ in range(steps):
        model.zero_grad()
        nn.functional.cross_entropy(model(ids).transpose(1, 2), ids).backward()
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="It came with torch 2.9.")
def test_in_a_loop_of_ones_own_it_equals_torchs_two_optimizers_and_can_be_saved():
    model = Transformer()
    plain, resumed = copy.deepcopy(model), Transformer()
    optimizer = tl.build_optimizer(model, **MUON)
    assert names(optimizer["muon"]) == HIDDEN
    train(model, [optimizer])
    tl.save_state("saved", {"model": model, "optimizer": optimizer})
    tl.load_state(
        "saved", {"model": resumed, "optimizer": (loaded := tl.build_optimizer(resumed, **MUON))}
    )
    train(resumed, [loaded])
    loaded = tl.build_optimizer(model, **MUON)
    loaded.load_state_dict(optimizer.state_dict())
    train(model, [loaded])

    hidden = [p for name, p in plain.named_parameters() if name in HIDDEN]
    rest = [p for name, p in plain.named_parameters() if name not in HIDDEN]
    train(plain, [torch.optim.Muon(hidden, 0.02), torch.optim.AdamW(rest, 3e-3, fused=True)], 6)
    assert_equal(model.state_dict(), plain.state_dict())
    assert_equal(resumed.state_dict(), plain.state_dict())


def test_it_can_be_prepared_and_scheduled(accelerator):
    model = Transformer()
    optimizer = accelerator.prepare(tl.build_optimizer(model, **MUON))
    scheduler = tl.build_scheduler(optimizer, type="exp", gamma=0.5, total_steps=9)
    train(model, [optimizer, scheduler], steps=1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 1.5e-3]


def test_a_rule_moves_a_parameter():
    rules = [
        {"match": "head.weight", "optimizer": "muon"},
        {"match": "block.linear*", "optimizer": "rest"},
    ]
    optimizer = tl.build_optimizer(Transformer(), **MUON, paramwise_options={"rules": rules})
    assert names(optimizer["muon"]) == {"head.weight", *(n for n in HIDDEN if "attn" in n)}


@pytest.mark.slow
def test_the_output_layers_of_timm_and_transformers_are_left_to_the_rest():
    timm, transformers = pytest.importorskip("timm"), pytest.importorskip("transformers")
    vit = tl.build_optimizer(timm.create_model("test_vit"), **MUON)
    assert {"cls_token", "pos_embed", "head.weight"} < names(vit["rest"])
    assert {"patch_embed.proj.weight", "blocks.5.mlp.fc2.weight"} < names(vit["muon"])
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1)
    gpt = tl.build_optimizer(transformers.GPT2LMHeadModel(config), **MUON)
    assert len(names(gpt["muon"])) == 4 and all(".h.0." in name for name in names(gpt["muon"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rest": None}, "only matrices and kernels.*optimizer.rest"),
        ({"rest": {"lr": 1}}, "optimizer.rest.type"),
        ({"rest": {"type": "AdamW", "lr": 1, "bettas": 1}}, "optimizer.rest.bettas"),
        ({"paramwise_options": {"rules": [{"match": "head", "optimizer": "muon"}]}}, "head.bias"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tl.UserError, match=message):
        tl.build_optimizer(Transformer(), **MUON | options)


def test_a_frozen_vector_is_refused_only_once_it_is_thawed():
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    (optimizer := tl.build_optimizer(model, type="Muon", lr=1)).step()
    model.requires_grad_(True)
    with pytest.raises(tl.UserError, match="not bias"):
        optimizer.step()


def test_optimizers_that_share_weights_are_not_stepped_as_one(accelerator):
    model = nn.Linear(1, 1)
    both = {name: torch.optim.SGD(model.parameters()) for name in "ab"}
    with pytest.raises(tl.UserError, match="'a' and 'b' share weights"):
        tl.train_step(model, torch.ones(1, 1), both, accelerator)


@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (20, 1, 2, 2)])
def test_in_float32_a_step_moves_each_singular_value_as_the_polynomial_says(shape):
    model = nn.ParameterList([torch.zeros(shape).to(memory_format=torch.channels_last)])
    model[0].grad = torch.randn(shape)
    tl.build_optimizer(model, type="Muon", lr=1, ns_dtype="float32").step()
    left, values, right = torch.linalg.svd(model[0].grad.flatten(1).double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -(max(1, len(left) / right.shape[1]) ** 0.5) * (left * values) @ right
    torch.testing.assert_close(model[0].flatten(1), expected.float(), rtol=0, atol=1e-4)
