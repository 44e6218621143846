"""Skipped without a CUDA GPU. The other tests hide it, so these run in processes of their own."""

import os
import subprocess
import sys
from functools import cache

import pytest

from tests.support import BASE, ROOT, assert_same_run, column, summary, words, write_recipe

ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}


@cache
def has_gpu():
    asking = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return not subprocess.run([sys.executable, "-c", asking], env=ENVIRONMENT).returncode


@pytest.fixture(autouse=True)
def needs_gpu():
    if not has_gpu():
        pytest.skip("needs a CUDA GPU")


def train(folder, *options):
    command = [sys.executable, ROOT / "train.py", *BASE, "--output_dir", folder, *words(*options)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    if "bf16 is not supported" in done.stderr:
        pytest.skip("this GPU has no bf16")
    assert done.returncode == 0 and "device     cuda" in done.stdout, done.stdout + done.stderr
    return folder


# From the end of step 2 to that of step 12: fetching, copying, the step, EMA and the meters.
NO_SYNCS = """
def on_step_after(progress):
    torch.cuda.set_sync_debug_mode("error" if 2 <= progress.step < 12 else "default")
"""


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("more", ["", "--train.micro_batch_size 4 --train.num_workers 1"])
def test_nothing_waits_for_the_gpu_between_log_steps(precision, more):
    options = "--log.every 1ep --train.ema_decay 0.9 --train.clip_grad_norm 1"
    train("run", write_recipe(NO_SYNCS), options, more, f"--train.precision {precision}")
    assert summary("run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns_and_resumes_exactly(precision):
    options = f"--train.precision {precision} --train.deterministic true --optimizer.lr 0.03"
    assert column(train("whole", options), "val/loss")[39] < 0.8
    assert_same_run(train("rest", options, "--resume whole/checkpoints/step-00000013"), "whole")
