"""The code for GPUs, run on a simulated one."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.gpu.simulation import DEVICE, install
from tests.recipes.test_configs import prepare
from tests.support import (
    BASE,
    assert_same_run,
    column,
    fork,
    main,
    summary,
    train,
    weights,
    words,
    write_recipe,
)

pytestmark = pytest.mark.slow


def _installed(function, *arguments):
    return function(install(), *arguments)


def on_gpu(function, *arguments):
    """`function(simulation, *arguments)`, in a process of its own."""
    statuses, output, results = fork(_installed, function, *arguments)
    assert statuses == [0], output
    return results[0]


def waits_by_stage(simulation, *launches):
    """Run train.py with each list of arguments. Returns our own waits in each stage of the last.

    A "step" lasts from the start of one step to that of the next, so it has the jobs in between.
    """
    marks, build_hooks = [], tl.Hooks.__init__

    def mark(stage):
        marks.append((stage, len(simulation.waits)))

    def with_marks(hooks, **shared):
        build_hooks(hooks, **shared)
        if "progress" in shared:
            hooks.on("step:before")(lambda progress: mark(f"step {progress.step + 1}"))
            hooks.on("eval_step:before")(lambda: mark("eval step"))

    tl.Hooks.__init__ = with_marks
    for arguments in launches:
        marks.clear()
        main(*map(Path, arguments))
    stages = []
    for (stage, start), (_, end) in pairwise(marks):
        waits = simulation.waits[start:end]
        stages.append((stage, [wait for wait in waits if "site-packages" not in wait]))
    return stages


def toy(folder, *options):
    return [*BASE, "--output_dir", folder, *words(*options)]


def assert_waits_only_to_log(stages, log_steps):
    """The first step sets things up. A log step waits once, for all figures since the last."""
    steps = {int(name.split()[1]): waits for name, waits in stages if name.startswith("step")}
    del steps[max(steps)]  # The run's end follows it.
    assert len(steps) >= 3
    for step, waits in steps.items():
        assert step == 1 or len(waits) == (step in log_steps), (step, waits)


def mistakes(simulation):
    host, raised = torch.ones(3), []
    device = host.to(DEVICE)
    for mistake in (lambda: device + host, device.numpy, lambda: host[device.long()]):
        with pytest.raises((RuntimeError, TypeError)) as error:
            mistake()
        raised.append(str(error.value))
    late = device.to("cpu", non_blocking=True)
    arrived = [late.tolist()]
    torch.cuda.synchronize()
    arrived.append(late.tolist())
    (host.pin_memory().to(DEVICE, non_blocking=True) * 2).sum()
    float(device.sum()), device[device > 0], torch.tensor(1, device=DEVICE)
    return raised, arrived, [wait.split()[-1] for wait in simulation.waits]


def test_the_simulation_sees_mixed_devices_early_reads_and_waits():
    raised, (early, late), waits = on_gpu(mistakes)
    assert "same device" in raised[0] and "numpy" in raised[1] and "same device" in raised[2]
    assert early != late == [1, 1, 1]
    assert waits == ["copy", "synchronize", "__float__", "__getitem__", "tensor"]


def test_a_wait_in_a_recipe_is_found():
    recipe = write_recipe("def on_step_after(loss): loss.item()")
    stages = on_gpu(waits_by_stage, toy("run", recipe, "--train.max_steps 5 --log.every 9"))
    with pytest.raises(AssertionError, match=r"mine\.py:\d+ item"):
        assert_waits_only_to_log(stages, [])


JOINT = """
del compute_loss
def compute_features(model, batch): return {"z": model(batch["x"]), "y": batch["y"]}
def compute_joint_loss(model, features):
    return nn.functional.cross_entropy(features["z"] - features["z"].mean(0), features["y"])
"""
COUNTED = 'def count_items(batch): return (batch["y"] >= 0).sum()'
TENSORS = """
def build_data(): return {"train": torch.utils.data.TensorDataset(torch.randn(200, 6))}
def compute_loss(model, batch): return model(batch[0]).square().mean()
"""


@pytest.mark.parametrize(
    ("code", "options", "precision"),
    [
        ("", "--train.ema_decay 0.5 --train.clip_grad_norm 1 --scheduler.type cosine", "fp32"),
        ("", "--train.ema_decay 0.5 --train.clip_grad_norm 1 --scheduler.type cosine", "fp16"),
        (COUNTED, "--train.micro_batch_size 4 --train.num_workers 1", "fp16"),
        (JOINT, "--train.micro_batch_size 8", "fp16"),
        (TENSORS, "", "bf16"),
    ],
    ids=["EMA", "EMA with loss scaling", "micro-batches", "joint loss", "tensors"],
)
def test_a_step_waits_only_to_log(code, options, precision):
    options += f" --train.max_steps 12 --train.precision {precision}"
    stages = on_gpu(waits_by_stage, toy("run", write_recipe(code), options))
    assert_waits_only_to_log(stages, [5, 10])


def test_a_recipes_own_step_waits_only_to_log():
    code = """
def train_step(model, batch, optimizer):
    optimizer.zero_grad()
    (result := compute_loss(model, batch))["loss"].backward()
    optimizer.step()
    return result
"""
    stages = on_gpu(waits_by_stage, toy("run", write_recipe(code), "--train.max_steps 12"))
    assert_waits_only_to_log(stages, [5, 10])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_it_learns_resumes_exactly_and_predicts(precision):
    options = f"--train.precision {precision} --optimizer.lr 0.03 --train.ema_decay 0.5"
    on_gpu(
        waits_by_stage,
        toy("whole", options),
        toy("rest", options, "--resume whole/checkpoints/step-00000013"),
        toy("whole", options, "--mode predict"),
    )
    assert column("whole", "val/loss")[39] < 0.8
    assert_same_run("rest", "whole")
    assert len(Path("whole/predictions-val.jsonl").read_text().splitlines()) == 37


def test_without_tf32_it_gives_the_cpus_weights():
    on_gpu(waits_by_stage, toy("gpu", "--train.deterministic true"))
    torch.testing.assert_close(weights("gpu"), weights(train("cpu")))


def test_the_log_has_the_peak_memory():
    on_gpu(waits_by_stage, toy("run", "--train.max_steps 5"))
    assert tl.read_history("run")[0]["memory/peak_gb"] == 1.5
    assert "1.5 GB" in Path("run/train.log").read_text()


def test_a_save_waits_once_and_not_for_each_tensor():
    options = "--train.max_steps 4 --checkpoint.every 2 --log.every 9"
    waits = dict(on_gpu(waits_by_stage, toy("run", options)))["step 2"]
    assert Counter(wait.split()[-1] for wait in waits) == {"tolist": 1, "synchronize": 1}


MORE_PATHS = {
    "default": "--data.mixup 0.2 --data.cutmix 1 --data.erase 0.5",
    "navigation": "--model.output place_cells",
}


def each_config(simulation, commands):
    return [waits_by_stage(simulation, arguments) for arguments in commands]


@pytest.mark.parametrize(
    ("configs", "precision"),
    [
        ("blank", "fp32"),
        ("default finetune speedrun", "bf16"),
        ("depth_mono depth_stereo depth_kitti", "fp16"),
        ("navigation grid_cells", "bf16"),
        ("frame_order anticipation", "fp16"),
        ("language chat", "bf16"),
    ],
)
def test_each_recipe_runs_and_draws_and_its_steps_do_not_wait(configs, precision):
    options = words(
        f"--train.precision {precision} --train.max_steps 4 --train.batch_size 2 --log.every 9",
        "--eval.every null --eval.at_start false --analyze.every null --analyze.at_start false",
    )
    names = configs.split()
    commands = [prepare(n, figures=True) + options + words(MORE_PATHS.get(n, "")) for n in names]
    for name, stages in zip(names, on_gpu(each_config, commands), strict=True):
        assert summary(f"runs/{name}")["status"] == "finished"
        assert name == "blank" or any(Path(f"runs/{name}/analysis/step-00000004").iterdir())
        assert_waits_only_to_log(stages, [])
        scored = [waits for stage, waits in stages if stage == "eval step"]
        assert scored and not any(scored), (name, scored)


def place_cell_targets(simulation, cells, positions):
    tl.build_accelerator()
    assert torch.backends.cuda.matmul.allow_tf32
    return cells.to(DEVICE).encode(positions.to(DEVICE)).cpu()


def test_tf32_does_not_move_the_navigation_targets():
    from recipes.navigation.arena import build_arena
    from recipes.navigation.network import PlaceCells

    cells, positions = PlaceCells(build_arena("square", 1.0), 64, 0.06, None), torch.rand(50, 2)
    squares = (positions.double()[:, None] - cells.centres.double()).square().sum(-1)
    exact = (-squares / (2 * 0.06**2)).softmax(-1).float()
    torch.testing.assert_close(on_gpu(place_cell_targets, cells, positions), exact)
