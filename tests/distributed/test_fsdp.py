"""FSDP2, with `fully_shard` on a mesh of CPU processes."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import (
    BASE,
    FSDP,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    launch,
    on_processes,
    train,
    train_forked,
    weights,
)
from trainlib.distributed.fsdp import bind, full_tensor
from trainlib.distributed.fsdp_setup import shard_model

RECIPE = f"--recipe {Path(__file__).with_name('sharded_recipe.py')}"
OPTIONS = (
    "--data.size 43 --data.val_size 7 --train.batch_size 10 --train.micro_batch_size 2 "
    "--train.ema_decay 0.8 --train.clip_grad_norm 0.5 --optimizer.lr 1e-2 --log.every 1 "
    "--optimizer.paramwise_options.bias_lr_mult 2"
)


def run(folder, processes, *more, sharded=True, **options):
    environment = FSDP if sharded else {}
    return train_forked(
        folder, RECIPE, OPTIONS, *more, processes=processes, **options, **environment
    )[1]


def assert_close_runs(a, b):
    for name in ("model", "best"):
        torch.testing.assert_close(weights(a, name), weights(b, name))
    for name in ("train/loss", "train/grad_norm", "val/loss", "lr/bias"):
        assert column(a, name) == pytest.approx(column(b, name), rel=1e-4)
    for file in ("export/model.pt", "analysis/step-00000015/logits.pt"):
        torch.testing.assert_close(torch.load(f"{a}/{file}"), torch.load(f"{b}/{file}"))


@pytest.mark.slow
def test_a_sharded_run_equals_one_process_and_resumes_on_any_number():
    run("one", 1)
    assert "parameters, sharded" in run("two", 2)
    assert_close_runs("two", "one")
    checkpoint = Path("two/checkpoints/step-00000005")
    listed = json.loads((checkpoint / "manifest.json").read_text())["files"]
    assert len([name for name in listed if name.startswith("shards/")]) == 2
    assert {Path(name).suffix for name in listed} == {".json", ".safetensors"}
    for source, processes, sharded in (
        ("two", 1, False),
        ("one", 2, True),
        ("two", 3, True),
        ("two", 2, False),
    ):
        folder = f"{source}-to-{processes}"
        run(folder, processes, f"--resume {source}/checkpoints/step-00000005", sharded=sharded)
        assert_close_runs(folder, "one")

    for folder, processes in (("one", 1), ("two", 2)):
        run(folder, processes, "--mode predict")
    one, two = (
        [
            json.loads(line)["logits"]
            for line in Path(f, "predictions-val.jsonl").read_text().splitlines()
        ]
        for f in ("one", "two")
    )
    torch.testing.assert_close(torch.tensor(two), torch.tensor(one))
    output = run("new", 1, f"--init_from {checkpoint}/ema.safetensors --train.max_steps 1")
    assert "Loaded 18 tensors" in output


@pytest.mark.slow
def test_kills_and_a_damaged_shard_change_nothing():
    run("whole", 2)
    for fault in ("train 35 1", "disk 22 0", "disk 28 0"):
        assert "finished at" not in run(
            "killed", 2, "--checkpoint.every 3", fault=f"SIGKILL {fault}"
        )
    shard = max(Path("killed/checkpoints").glob("step-*/shards/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "fails its checksum" in run("killed", 2)
    assert_same_run("killed", "whole")


@pytest.mark.system
def test_the_shipped_launch_config_shards():
    launcher = f"accelerate launch --config_file {ROOT}/launch/fsdp2.yaml"
    options = ["--train.micro_batch_size", "8", "--model.norm", "false"]
    output = launch(launcher, *BASE, *options, "--output_dir", "run").communicate(timeout=120)[0]
    assert "sharded" in output and "finished at step 39" in output, output
    torch.testing.assert_close(weights("run"), weights(train("one", *options)))


@pytest.mark.parametrize(
    ("environment", "name"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron"),
        (FSDP | {"FSDP_VERSION": "1"}, "FSDP version 1"),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
    ],
)
def test_other_back_ends_are_refused_by_name(monkeypatch, environment, name):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(tl.UserError, match=f"does not support {name}"):
        train("run")
    assert not Path("run").exists()


def test_an_old_torch_is_refused_for_sharding(monkeypatch):
    for variable, value in FSDP.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(tl.UserError, match="FSDP with torch 2.9.1.* older than 2.11"):
        tl.build_accelerator()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.size 35", "equally many micro-batches"),
        ("--train.micro_batch_size 6 --train.drop_last", "equally many micro-batches"),
        ("--train.drop_last", "does not run on CPUs"),
    ],
)
def test_sync_batchnorm_is_refused_with_the_reason(options, message):
    statuses, output = train_forked(
        "run", "--train.sync_batchnorm true", options, processes=2, succeeds=False
    )
    assert statuses == [2, 2] and message in output


def in_bf16(sharded):
    """The gradients after one pass, and the bytes of matrices that wait for the backward pass."""
    accelerator = tl.build_accelerator(precision="bf16")
    torch.manual_seed(0)
    norms = [nn.LayerNorm(64), nn.BatchNorm1d(64), nn.RMSNorm(64)]
    model = nn.Sequential(*(nn.Sequential(norm, nn.Linear(64, 64)) for norm in norms))
    x, saved = 1000 + torch.randn(4, 64), []  # In bf16, little would be left of this batch.
    if sharded:
        shard_model(model, accelerator.device, bf16=True)
    noting = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with noting, accelerator.autocast():
        loss = bind(lambda model, x: model(x).float().square().mean(), model)(x)
    held = sum(t.untyped_storage().nbytes() for t in saved if t.shape == (64, 64))
    loss.backward()
    return [full_tensor(p.grad) for p in model.parameters()], held


def in_bf16_both_ways():
    return in_bf16(False), in_bf16(True)


@pytest.mark.slow
def test_in_bf16_no_whole_copy_is_kept_and_the_gradients_are_autocasts():
    (plain, held_plain), (sharded, held_sharded) = on_processes(2, in_bf16_both_ways)[0]
    assert (held_plain, held_sharded) == (3 * 64 * 64 * 2, 0)
    assert_equal(sharded, plain)


def gru_losses():
    def as_cudnn_does(rnn):
        with torch.no_grad():
            for weight in rnn._flat_weights:
                if type(weight) is nn.Parameter:
                    weight.set_(weight.clone())

    nn.RNNBase.flatten_parameters = as_cudnn_does
    device, losses = tl.build_accelerator().device, {False: [], True: []}
    for sharded in losses:
        torch.manual_seed(0)
        model, x = nn.ModuleDict({"rnn": nn.GRU(2, 4)}), torch.randn(5, 3, 2)
        if sharded:
            shard_model(model, device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(4):
            optimizer.zero_grad()
            loss = bind(lambda model, x: (model["rnn"](x)[0] - 0.5).square().mean(), model)(x)
            loss.backward()
            optimizer.step()
            losses[sharded].append(loss.item())
    return losses


@pytest.mark.slow
def test_an_rnn_learns_though_cudnn_would_move_its_weights():
    losses = on_processes(2, gru_losses)[0]
    assert losses[True] == pytest.approx(losses[False]) and losses[True][-1] < losses[True][0] / 2


class ReadsItsLayers(nn.Module):
    """As a block with a fused kernel does, it reads a norm's weight and never calls the norm."""

    def __init__(self):
        super().__init__()
        self.norm, self.places, self.linear = nn.LayerNorm(8), nn.Embedding(4, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = nn.functional.layer_norm(x + self.places.weight, [8], self.norm.weight, self.norm.bias)
        return self.linear(x).float()


def weights_of_blocks_that_read_their_layers():
    accelerator, results = tl.build_accelerator(precision="bf16"), []
    for sharded in (False, True):
        torch.manual_seed(0)
        model, x = nn.Sequential(ReadsItsLayers(), ReadsItsLayers()), torch.randn(4, 8)
        if sharded:
            shard_model(model, accelerator.device, bf16=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            with accelerator.autocast():
                loss = bind(lambda model, x: model(x).square().mean(), model)(x)
            loss.backward()
            optimizer.step()
        results.append({name: full_tensor(p.detach()) for name, p in model.named_parameters()})
    return results


@pytest.mark.slow
def test_in_bf16_a_block_can_read_the_weights_of_its_norms_and_embeddings():
    plain, sharded = on_processes(2, weights_of_blocks_that_read_their_layers)[0]
    assert_equal(sharded, plain)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 2)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.gate(x.float())


def routed_outside_autocast():
    accelerator = tl.build_accelerator(precision="bf16")
    torch.manual_seed(0)
    model, x = nn.Sequential(Router()), torch.randn(4, 8)
    weight, bias = (p.detach().bfloat16().float() for p in model.parameters())
    shard_model(model, accelerator.device, bf16=True)
    with accelerator.autocast():
        scores = bind(lambda model, x: model(x), model)(x)
    scores.sum().backward()
    found = scores.detach(), full_tensor(model[0].gate.bias.grad)
    return found, (x @ weight.T + bias, torch.full((2,), 4.0))


@pytest.mark.slow
def test_in_bf16_a_linear_layer_can_still_run_in_fp32_outside_autocast():
    torch.testing.assert_close(*on_processes(2, routed_outside_autocast)[0])
