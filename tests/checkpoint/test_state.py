import json
import os
import random
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedulers

import trainlib as tl
from tests.support import assert_equal, fork, on_processes, snapshot

OPTIMIZERS = [
    name
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
]
SCHEDULERS = {
    "StepLR": {"step_size": 2},
    "MultiStepLR": {"milestones": [2, 5]},
    "ConstantLR": {},
    "LinearLR": {},
    "ExponentialLR": {"gamma": 0.9},
    "PolynomialLR": {"total_iters": 9},
    "CosineAnnealingLR": {"T_max": 9},
    "CosineAnnealingWarmRestarts": {"T_0": 2},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2},
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 9},
    "ReduceLROnPlateau": {"patience": 1},
    "LambdaLR": {"lr_lambda": lambda t: 1 / (1 + t)},
    "MultiplicativeLR": {"lr_lambda": lambda t: 0.9},
    "SequentialLR": {"milestones": [4]},
    "ChainedScheduler": {},
}


def assert_resumes(build, step):
    """Seven steps, against three, a save, a load into new objects, and four more."""
    results = []
    for stop in (None, 3):
        torch.manual_seed(0)
        objects = build()
        for number in range(7):
            if number == stop:
                tl.save_state("state", objects)
                objects = build()
                tl.load_state("state", objects)
            step(**objects)
        results.append(objects["model"].state_dict())
    assert_equal(*results)


def descend(model, optimizer, scheduler=None):
    x = torch.randint(0, 4, (5,)) if isinstance(model, nn.Embedding) else torch.randn(2, 4, 4, 4)

    def closure():
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        return loss

    optimizer.step(closure)
    if scheduler:
        scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_torch_optimizer_resumes_exactly(name):
    def build():
        model = nn.Embedding(4, 3, sparse=name == "SparseAdam")
        momentum = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        return {
            "model": model,
            "optimizer": getattr(torch.optim, name)(model.parameters(), lr=0.01, **momentum),
        }

    assert_resumes(build, descend)


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_torch_scheduler_resumes_exactly(name):
    def build():
        model, options = nn.Linear(4, 2), dict(SCHEDULERS[name])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if name in ("SequentialLR", "ChainedScheduler"):
            options["schedulers"] = [
                schedulers.LinearLR(optimizer),
                schedulers.MultiStepLR(optimizer, [1, 5]),
            ]
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": getattr(schedulers, name)(optimizer=optimizer, **options),
        }

    assert_resumes(build, descend)


def test_fused_adamw_on_a_channels_last_model_resumes_exactly():
    def build():
        model = nn.Conv2d(4, 2, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    assert_resumes(build, descend)


def test_optimizer_state_goes_by_name_not_by_position():
    model = nn.Linear(4, 2)
    first = torch.optim.Adam([model.weight, model.bias])
    descend(model, first)
    tl.save_state("state", {"model": model, "optimizer": first})
    second = torch.optim.Adam([model.bias, model.weight])
    tl.load_state("state", {"model": model, "optimizer": second})
    assert_equal(second.state[model.bias], first.state[model.bias])
    assert "state.model.bias.exp_avg" in load_file("state/optimizer.safetensors")


def test_extra_the_generators_and_the_scaler_come_back(scaling_accelerator):
    def draw():
        return random.gauss(), np.random.randn(), torch.rand(()).item()

    extra = {1: (2, float("inf")), "text": "é"}
    draw()
    tl.save_state("state", {}, accelerator=scaling_accelerator, extra=extra)
    expected = draw()
    scaling_accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    assert tl.load_state("state", {}, accelerator=scaling_accelerator) == extra
    assert draw() == expected and scaling_accelerator.scaler.get_scale() == 1024


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_load_strictly_and_stay_tied():
    saved, loaded, plain = tied(), tied(), tied()
    tl.save_state("state", {"model": saved})
    tl.load_state("state", {"model": loaded})
    plain.load_state_dict(load_file("state/model.safetensors"), strict=True)
    assert loaded[1].weight is loaded[0].weight
    assert_equal([loaded.state_dict(), plain.state_dict()], [saved.state_dict()] * 2)


def save_compiled_ddp():
    accelerator, model = tl.build_accelerator(), nn.Sequential(torch.compile(nn.Linear(1, 1)))
    wrapped = torch.compile(accelerator.prepare(model))
    tl.save_state("state", {"model": wrapped}, accelerator=accelerator)
    tl.load_state("state", {"model": wrapped}, accelerator=accelerator)


@pytest.mark.slow
def test_a_compiled_ddp_model_is_saved_under_plain_keys():
    on_processes(2, save_compiled_ddp)
    assert set(load_file("state/model.safetensors")) == {"0.weight", "0.bias"}


def test_files_are_safetensors_or_json_and_follow_the_umask():
    previous = os.umask(0o027)
    try:
        tl.save_state("state", {"model": nn.Linear(1, 1)})
    finally:
        os.umask(previous)
    found = {(f.suffix, stat.S_IMODE(f.stat().st_mode)) for f in Path("state").iterdir()}
    assert found == {(".json", 0o640), (".safetensors", 0o640)}


def test_everything_is_synced_before_the_rename_and_the_parent_after(monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, Path("state").exists()))
    )
    tl.save_state("state", {"model": nn.Linear(1, 1)})
    before = {(p.stat().st_ino, False) for p in [Path("state"), *Path("state").iterdir()]}
    assert set(synced) == before | {(Path().stat().st_ino, True)}


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("name", ["model.safetensors", "state.json", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda f: os.truncate(f, 20)])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_found(name, damage, caplog):
    for step in (9, 10):
        tl.save_state(f"all/step-{step}", {"model": nn.Linear(1, 1)})
    damage(Path("all/step-10", name))
    assert tl.find_checkpoint("all") == Path("all/step-9")
    assert "step-10 is damaged" in caplog.text and name in caplog.text
    with pytest.raises(tl.RunError, match="damaged"):
        tl.load_state("all/step-10", {})
    shutil.rmtree("all/step-9")
    with pytest.raises(tl.RunError, match="No checkpoint in all is intact"):
        tl.find_checkpoint("all")


def test_a_newer_format_is_refused_and_not_taken_for_damage():
    for step in (1, 2):
        tl.save_state(f"all/step-{step}", {})
    Path("all/step-2/manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(tl.UserError, match=r"format version 99.*Upgrade"):
        tl.find_checkpoint("all")


def save_and_die_at(moment):
    import sys

    events = []

    def audit(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.chmod"):
            events.append(event)
            if len(events) == moment:
                os._exit(9)

    sys.addaudithook(audit)
    tl.save_state("state", {"model": nn.Linear(1, 1)}, extra="new")


@pytest.mark.slow
def test_a_kill_while_replacing_a_checkpoint_leaves_the_old_or_the_new():
    seen = []
    for moment in range(1, 30):
        tl.save_state("state", {"model": nn.Linear(1, 1)}, extra="old")
        statuses, _, _ = fork(save_and_die_at, moment)
        seen.append(tl.load_state(tl.find_checkpoint("state"), {"model": nn.Linear(1, 1)}))
        if statuses == [0]:
            break
    assert seen == ["old"] * seen.count("old") + ["new"] * seen.count("new")
    assert seen.count("old") > 2 and seen.count("new") > 2


def test_weights_that_are_not_finite_are_not_saved_but_a_mask_is():
    model = nn.Linear(1, 1)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    tl.save_state("state", {"model": model})
    before = snapshot("state")
    model.bias.data.fill_(torch.inf)
    with pytest.raises(tl.RunError, match="no longer finite: bias"):
        tl.save_state("state", {"model": model})
    assert snapshot("state") == before


def test_a_folder_of_other_things_is_never_replaced():
    Path("notes").mkdir()
    Path("notes/thesis.tex").write_text("years of work")
    with pytest.raises(tl.UserError, match="other things"):
        tl.save_state("notes", {})
    assert Path("notes/thesis.tex").read_text() == "years of work"


def test_a_missing_object_is_named():
    tl.save_state("state", {"model": nn.Linear(1, 1)})
    with pytest.raises(tl.UserError, match="no 'modle'. Did you mean 'model'"):
        tl.load_state("state", {"modle": nn.Linear(1, 1)})


def test_sparse_buffers_and_versioned_layers_load():
    class Graph(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 7
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    saved, loaded = Graph(1, 1), Graph(1, 1)
    saved.register_buffer("edges", torch.eye(3).to_sparse())
    loaded.register_buffer("edges", torch.ones(3, 3).to_sparse())
    tl.save_state("state", {"model": saved, "ema": tl.ModelEma(saved, decay=0.5)})
    tl.load_state("state", {"model": loaded})
    assert_equal(loaded.edges.to_dense(), torch.eye(3))
