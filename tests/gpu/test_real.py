"""Skipped without a CUDA GPU. The other tests hide it, so these run in processes of their own.

With TEST_DEVICE=cuda they fail without one, and with TEST_DEVICE=cpu they run on the CPU.
"""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.support import (
    BASE,
    ROOT,
    assert_equal,
    assert_same_run,
    column,
    summary,
    weights,
    words,
    write_recipe,
)

pytestmark = pytest.mark.slow
ON_CPU = os.environ.get("TEST_DEVICE") == "cpu"
ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "" if ON_CPU else os.environ["TEST_GPUS"]}


@cache
def has_gpu():
    asking = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return not subprocess.run([sys.executable, "-c", asking], env=ENVIRONMENT).returncode


@pytest.fixture(autouse=True)
def needs_gpu():
    if not ON_CPU and not has_gpu():
        (pytest.fail if "TEST_DEVICE" in os.environ else pytest.skip)("It needs a CUDA GPU.")


def train(folder, *options, base=BASE):
    command = [sys.executable, ROOT / "train.py", *base, "--output_dir", folder, *words(*options)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    if "16 is not supported" in done.stderr:
        pytest.skip("This device lacks that precision.")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"device     {'cpu' if ON_CPU else 'cuda'}" in done.stdout
    assert summary(folder)["status"] == "finished"
    return folder


# From the end of step 2 to that of step 12: fetching, copying, the step, EMA and the meters.
NO_SYNCS = """
def on_step_after(progress, accelerator):
    if accelerator.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error" if 2 <= progress.step < 12 else "default")
"""


@pytest.mark.parametrize(
    ("precision", "more"),
    [("fp32", "--train.micro_batch_size 4 --train.num_workers 1"), ("bf16", ""), ("fp16", "")],
)
def test_nothing_waits_for_the_gpu_between_log_steps(precision, more):
    options = "--log.every 1ep --train.ema_decay 0.9 --train.clip_grad_norm 1"
    train("run", write_recipe(NO_SYNCS), options, more, f"--train.precision {precision}")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_and_resumes_exactly(precision):
    options = f"--train.precision {precision} --train.deterministic true --optimizer.lr 0.03"
    assert column(train("whole", options), "val/loss")[39] < 0.8
    assert_same_run(train("rest", options, "--resume whole/checkpoints/step-00000013"), "whole")


def test_cuda_graphs_give_the_eager_run_with_micro_batches():
    loss = 'def compute_loss(model, batch): return model(batch["x"]).square().mean()'
    options = f"{write_recipe(loss)} --train.deterministic true --train.micro_batch_size 4"
    options += " --model.dropout 0 --model.norm false --train.drop_last true --optimizer.type SGD"
    train("eager", options)
    train("graphs", options, "--train.compile reduce-overhead")
    torch.testing.assert_close(weights("graphs"), weights("eager"), rtol=1e-3, atol=1e-5)
    assert column("graphs", "train/loss") == pytest.approx(column("eager", "train/loss"), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("default", "--data.mixup 0.2"),
        ("depth_mono", "--data.size [32,32] --model.width 4"),
        ("depth_kitti", "--data.size [64,64] --model.pretrained false"),
        ("frame_order", "--data.clips 100"),
        ("anticipation", "--data.videos 5"),
        ("grid_cells", "--data.val_walks 64"),
        ("navigation", "--data.duration 1 --model.units 16 --model.output place_cells"),
        ("language", "--model.name null --data.length 40"),
    ],
)
def test_each_recipe_trains(name, options):
    if name == "language":
        pytest.importorskip("transformers"), pytest.importorskip("datasets")
    train("run", "--config", ROOT / f"configs/{name}.yaml", options, "--train.max_steps 3", base=[])


def write_chats_and_model():
    """Return the command that tunes a tiny chat model with LoRA."""
    pytest.importorskip("peft"), pytest.importorskip("datasets")
    from tests.recipes.language.tiny import save_chat_model, write_rows  # They import those.

    save_chat_model(width=64)
    write_rows({"prompt": f"{n}?", "completion": "the" + " cat" * (n % 3)} for n in range(40))
    return words(
        "--config",
        ROOT / "configs/chat.yaml",
        "--model.name base --data.path a.jsonl --data.length 64 --data.holdout 0.2",
        "--optimizer.lr 0.005 --train.max_steps 10 --checkpoint.every 5 --checkpoint.keep 2",
    )


@pytest.mark.parametrize(
    ("dtype", "more"),
    [
        ("fp32", ""),
        ("bf16", "--train.precision bf16 --train.micro_batch_size 4"),
        ("nf4", ""),
        ("nf4", "--train.precision bf16 --model.gradient_checkpointing true"),
    ],
)
def test_lora_learns_chats_resumes_exactly_and_exports(dtype, more):
    command = write_chats_and_model()
    if dtype == "nf4":
        pytest.importorskip("bitsandbytes")
    options = f"--model.dtype {dtype} --model.lora_merge true --train.deterministic true {more}"
    losses = column(train("whole", options, base=command), "val/loss")
    assert losses[10] < 0.7 * losses[0]
    train("rest", options, "--resume whole/checkpoints/step-00000005", base=command)
    assert_equal(weights("rest"), weights("whole"))

    # The export, on the CPU and with none of the recipe's shortcuts, has the loss of the run.
    import transformers

    from recipes.language import build_data
    from tests.recipes.language.test_packing import one_by_one

    exported = transformers.AutoModelForCausalLM.from_pretrained("whole/export")
    val = build_data("a.jsonl", holdout=0.2, tokenizer="base")["val"]
    best = min(losses.values())
    assert one_by_one(exported, list(val)).item() == pytest.approx(best, rel=0.03)
