import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import trainlib as tl


class ChannelNorm2d(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(2))


def net():
    downsample = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))
    layers = {"embed": nn.Embedding(4, 2), "downsample": downsample, "ln_f": nn.LayerNorm(2)}
    return nn.Sequential(OrderedDict(layers | {"own": ChannelNorm2d(), "align": nn.Linear(2, 4)}))


def settings(model, **paramwise):
    optimizer = tl.build_optimizer(
        model, type="SGD", lr=1.0, weight_decay=0.5, paramwise_options=paramwise
    )
    return {
        n: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for n in g["param_names"]
    }


def test_featdepths_optimizer_dict_works_unchanged():
    options = {"bias_lr_mult": 2, "bias_decay_mult": 0, "norm_decay_mult": 0}
    optimizer = tl.build_optimizer(
        net(), type="SGD", lr=0.1, momentum=0.9, weight_decay=0.5, paramwise_options=options
    )
    groups = {
        g["name"]: (g["lr"], g["weight_decay"], g["param_names"]) for g in optimizer.param_groups
    }
    norms = ["downsample.1.weight", "downsample.1.bias", "ln_f.weight", "ln_f.bias", "own.gain"]
    assert groups == {
        "default": (0.1, 0.5, ["embed.weight", "downsample.0.weight", "align.weight"]),
        "bias": (0.2, 0.0, ["downsample.0.bias", "align.bias"]),
        "norm": (0.1, 0.0, norms),
    }
    assert all(group["momentum"] == 0.9 for group in optimizer.param_groups)


def test_equal_settings_share_one_named_group():
    options = {"bias_decay_mult": 0, "norm_decay_mult": 0}
    optimizer = tl.build_optimizer(
        net(), type="adamw", lr=1, weight_decay=1, paramwise_options=options
    )
    assert [group["name"] for group in optimizer.param_groups] == ["default", "bias+norm"]


def test_a_tied_output_layer_is_in_one_group_as_an_embedding():
    model = net()
    model.align.weight = model.embed.weight
    found = settings(model, embedding_decay_mult=0.5)
    assert found["embed.weight"] == (1, 0.25) and "align.weight" not in found


def test_frozen_parameters_come_last_and_wrappers_are_seen_through(accelerator):
    model = net()
    model.embed.requires_grad_(False)
    embedding, *others = dict(model.named_parameters())
    for wrapped in (
        nn.DataParallel(model),
        torch.compile(model),
        tl.prepare_model(model, len, accelerator),
    ):
        assert list(settings(wrapped)) == [*others, embedding]


def test_a_models_own_no_weight_decay_holds_with_no_options():
    model = net()
    model.no_weight_decay = lambda: {"embed.weight"}
    model.downsample.no_weight_decay = lambda: ["0.bias"]
    groups = tl.build_optimizer(model, type="AdamW", lr=1).param_groups
    assert (groups[0]["param_names"], groups[0]["weight_decay"]) == (
        ["embed.weight", "downsample.0.bias"],
        0,
    )
    assert groups[1]["weight_decay"] == 0.01


def test_layer_decay_falls_from_the_head_to_the_stem():
    blocks = nn.ModuleList(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)) for _ in range(2))
    model = nn.ModuleDict(
        {
            "stem": nn.Linear(1, 1),
            "blocks": blocks,
            "norm": nn.LayerNorm(1),
            "head": nn.Linear(1, 1),
        }
    )

    def rates(**options):
        return [
            lr
            for name, (lr, _) in sorted(settings(model, layer_decay=0.5, **options).items())
            if "weight" in name
        ]

    # In the order blocks.0.0, blocks.0.1, blocks.1.0, blocks.1.1, head, norm, stem.
    assert rates() == [0.25, 0.25, 0.5, 0.5, 1, 1, 0.125]
    assert rates(layers=["stem", "blocks"]) == [0.5, 0.5, 0.5, 0.5, 1, 1, 0.25]


def stack(count):
    return nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))


def parts(**modules):
    return nn.ModuleDict({name: module or nn.Linear(1, 1) for name, module in modules.items()})


def tower(count):
    return parts(embed=None, blocks=stack(count), out=None)


def frozen(module):
    return module.requires_grad_(False)


def layers_above(model, **options):
    """For each weight that trains, in the model's order, how often its rate was halved."""
    found = settings(model, layer_decay=0.5, **options)
    names = [name for name, p in model.named_parameters() if p.requires_grad and "weight" in name]
    return [round(-np.log2(found[name][0])) for name in names]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (parts(image=tower(3), text=tower(1)), [4, 3, 2, 1, 0, 2, 1, 0]),
        (parts(user=stack(3), item=stack(2), head=stack(2)), [3, 2, 1, 2, 1, 0, 0]),
        (parts(towers=nn.ModuleList([stack(2), stack(2)])), [1, 0, 1, 0]),
        (parts(stem=stack(2), layer1=stack(2), layer2=stack(1), fc=None), [4, 4, 3, 2, 1, 0]),
        (parts(encoder=stack(2), decoder=stack(2)), [3, 2, 1, 0]),
        (parts(student=tower(2), teacher=frozen(tower(5))), [3, 2, 1, 0]),
        (parts(encoder=tower(1), decoder=frozen(stack(3))), [2, 1, 0]),
        (parts(image=frozen(stack(2)), adapter=None, text=tower(1)), [0, 2, 1, 0]),
        (nn.Sequential(*stack(1), *frozen(stack(2)), *stack(1)), [1, 0]),
        (parts(first=None, second=None, teacher=frozen(nn.Linear(1, 1))), [1, 0]),
        (parts(first=None, second=None, teacher=frozen(tower(2))), [1, 0]),
    ],
)
def test_each_tower_has_its_own_depths_and_frozen_layers_do_not_count(model, expected):
    assert layers_above(model) == expected


def test_a_backbone_that_is_thawed_later_gets_its_depths():
    model = parts(backbone=stack(3), head=None)
    options = {"layer_decay": 0.5, "rules": [{"match": "backbone", "freeze": True}]}
    optimizer = tl.build_optimizer(model, type="SGD", lr=1, paramwise_options=options)
    assert sorted(group["lr"] for group in optimizer.param_groups) == [0.125, 0.25, 0.5, 1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "test_resnet", "test_convnext"])
def test_a_timm_model_has_timms_layers_also_beside_another(name):
    timm, optim = pytest.importorskip("timm"), pytest.importorskip("timm.optim")
    with torch.device("meta"):
        model, other = timm.create_model(name), timm.create_model("test_vit")
    groups = optim.param_groups_layer_decay(model, layer_decay=0.5)
    expected = {p: group["lr_scale"] for group in groups for p in group["params"]}
    found = settings(nn.ModuleList([model, other]), layer_decay=0.5)
    assert {p: found[f"0.{name}"][0] for name, p in model.named_parameters()} == expected


def test_a_run_that_was_stored_with_other_layers_resumes_with_its_moments():
    def build(**options):
        model = parts(base=frozen(stack(1)), left=stack(2), right=stack(2))
        options["layer_decay"] = 0.5
        optimizer = tl.build_optimizer(model, type="Adam", lr=1, paramwise_options=options)
        return {"model": model, "optimizer": optimizer}

    def moments(model, optimizer):
        return [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]

    then, now = build(layers=["base", "left.0", "left.1", "right.0"]), build()
    sum(p.square().sum() for p in then["model"].requires_grad_(True).parameters()).backward()
    then["optimizer"].step()
    tl.save_state("state", then)
    tl.load_state("state", now)
    torch.testing.assert_close(moments(**now), moments(**then), rtol=0, atol=0)
    rates = {n: g["lr"] for g in now["optimizer"].param_groups for n in g["param_names"]}
    assert [rates[f"{name}.bias"] for name in ("left.0", "left.1", "right.0")] == [0.5, 1, 0.5]


def test_a_group_that_an_older_run_did_not_store_goes_on_at_its_share_of_the_rate():
    model, options = parts(base=None, head=None), {"type": "SGD", "lr": 1, "momentum": 0.5}
    stored = tl.build_optimizer(parts(head=model["head"]), **options)
    tl.scale_lr(stored, 0.5)
    tl.save_state("state", {"model": model, "optimizer": stored})
    rules = [{"match": "base", "freeze": True, "lr_mult": 0.25}]
    optimizer = tl.build_optimizer(model, **options, paramwise_options={"rules": rules})
    tl.load_state("state", {"model": model, "optimizer": optimizer})
    assert {g["name"]: g["lr"] for g in optimizer.param_groups} == {"default": 0.5, "base": 0.125}


def test_what_was_appended_to_torchs_own_optimizer_comes_back():
    model = stack(3)
    then, now = (torch.optim.SGD(model[0].parameters()) for _ in range(2))
    then.param_groups[0]["params"] += model[1].parameters()
    then.add_param_group({"params": model[2].parameters(), "lr": 0.5})
    tl.save_state("state", {"model": model, "optimizer": then})
    tl.load_state("state", {"model": model, "optimizer": now})
    assert now.param_groups == then.param_groups


def test_the_first_rule_that_matches_holds():
    model = net()
    rules = [
        {"match": "downsample.0.*", "freeze": True},
        {"match": "downsample", "lr_mult": 0.1},
        {"match": "*.gain", "decay_mult": 2},
    ]
    found = settings(model, rules=rules, norm_decay_mult=0)
    assert not model.downsample[0].weight.requires_grad
    assert (found["downsample.1.weight"], found["own.gain"]) == ((0.1, 0), (1, 1))


@pytest.mark.parametrize("kind", ["RMSprop", "rmsprop", "torch.optim.RMSprop", torch.optim.RMSprop])
def test_type_is_a_name_a_path_or_a_class(kind):
    optimizer = tl.build_optimizer(net(), type=kind, lr="1e-4", eps="1e-8")
    assert type(optimizer) is torch.optim.RMSprop
    assert (optimizer.defaults["lr"], optimizer.defaults["eps"]) == (1e-4, 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "AdamV"}, "Did you mean 'Adam"),
        ({"type": "no.such.Thing"}, "cannot import"),
        ({"momentun": 0.9}, "'optimizer.momentun'. Did you mean 'momentum'"),
        ({"momentum": "high"}, "optimizer.momentum must be a number"),
        ({"lr": -1}, "learning rate"),
        ({"paramwise_options": {"norm_decay_mult": 0}}, "needs optimizer.weight_decay"),
        ({"paramwise_options": {"bias_lr_mul": 2}}, "Did you mean 'bias_lr_mult'"),
        (
            {"paramwise_options": {"rules": [{"match": "aling"}]}},
            "no parameter. Did you mean 'align'",
        ),
        ({"paramwise_options": {"rules": [{"match": "*"}, {"match": "own"}]}}, "earlier rules"),
        ({"paramwise_options": {"rules": [{"match": "*", "freeze": True}]}}, "no trainable"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(tl.UserError, match=message):
        tl.build_optimizer(net(), **{"type": "SGD", "lr": 1, **options})


def test_numpys_numbers_are_numbers():
    optimizer = tl.build_optimizer(net(), type="SGD", lr=np.float64(0.5), momentum=np.float32(0.5))
    assert optimizer.defaults["lr"] == optimizer.defaults["momentum"] == 0.5


@pytest.mark.parametrize("kind", ["Adam", "AdamW"])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "weight_decay": 0.3}])
def test_the_short_adam_step_gives_torchs_bits(kind, options):
    ours = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    theirs = copy.deepcopy(ours)
    optimizers = [
        tl.build_optimizer(ours, type=kind, lr=0.1, **options),
        getattr(torch.optim, kind)(theirs.parameters(), 0.1, fused=True, **options),
    ]
    assert "step" in vars(optimizers[0]) and type(optimizers[0]) is type(optimizers[1])
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2) for each in optimizers]
    for step, x in enumerate(torch.randn(6, 2, 3)):
        for model, optimizer, scheduler in zip((ours, theirs), optimizers, schedulers, strict=True):
            optimizer.zero_grad()
            (model if step % 3 == 2 else model[0])(x).square().sum().backward()  # One is late.
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    states = [each.state_dict()["state"] for each in optimizers]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_short_adam_step_calls_each_hook_once_and_shows_in_a_profile():
    from torch.optim import optimizer as hooks

    model, calls = nn.Linear(1, 1), []
    optimizer = tl.build_optimizer(model, type="AdamW", lr=0.1)
    model(torch.ones(1)).backward()
    for register in (
        hooks.register_optimizer_step_pre_hook,
        hooks.register_optimizer_step_post_hook,
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
    ):
        with register(lambda *given: calls.append(given)):
            optimizer.step()
    assert calls == [(optimizer, (optimizer,), {})] * 4
    assert optimizer.step(lambda: 7) == 7
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.function_events}


def test_the_short_adam_step_stays_with_a_frozen_part_a_schedule_and_a_post_hook(monkeypatch):
    model = nn.Linear(1, 1)
    model.weight.requires_grad_(False)
    nn.init.zeros_(model.bias)
    optimizer = tl.build_optimizer(model, type="Adam", lr=0.25)
    tl.build_scheduler(optimizer, type="cosine", total_steps=9)
    optimizer.register_step_post_hook(lambda *_: None)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: pytest.fail("torch's step ran"))
    model(torch.ones(1)).backward()
    optimizer.step()
    assert model.bias.item() == pytest.approx(-0.25)


def test_the_short_adam_step_refuses_a_thawed_weight_that_a_second_optimizer_steps():
    model = nn.Linear(1, 1)
    model.weight.requires_grad_(False)
    optimizer = tl.build_optimizer(model, type="Adam", lr=0.1)
    second = torch.optim.SGD([model.weight])
    model.requires_grad_(True)(torch.ones(1)).backward()
    second.step()
    with pytest.raises(tl.UserError, match="stepped twice: weight"):
        optimizer.step()


class WrapperWithoutHooks(torch.optim.Optimizer):
    """It skips `Optimizer.__init__`, as many copies of Lookahead do."""

    def __init__(self, params, lr):
        inner = torch.optim.SGD(params, lr)
        self.param_groups = inner.param_groups
        self.step = inner.step


def test_an_optimizer_that_supports_no_hooks_takes_a_model_with_a_frozen_part():
    model = nn.Linear(1, 1)
    model.weight.requires_grad_(False)
    nn.init.zeros_(model.bias)
    optimizer = tl.build_optimizer(model, type=WrapperWithoutHooks, lr=0.25)
    model(torch.ones(1)).backward()
    optimizer.step()
    assert model.bias.item() == -0.25
