"""What release 0.2.0 stored, in format 3. Never make these fixtures again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import trainlib as tl
from tests.support import ROOT, assert_equal, fork, main, run_script, summary, weights

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def stored_run():
    """It was stopped by SIGTERM at step 8 of 18, with its own copy of train.py."""
    shutil.copytree(FIXTURES / "v3", "run")
    shutil.copytree("run/code", ".", dirs_exist_ok=True)


def test_a_run_loads_and_repeats_its_validation(stored_run):
    assert_equal(dict(tl.load_run("run").state_dict()), weights("run", "best"))
    scored = main("--mode eval --output_dir run")["metrics"]
    assert scored == pytest.approx(summary("run")["best"]["metrics"], rel=1e-5)


def test_a_run_resumes_with_its_own_script(stored_run):
    statuses, output, _ = fork(run_script, "train.py", "--config", "run/config.yaml")
    assert statuses == [0] and "Resuming at step 8" in output, output
    torch.testing.assert_close(weights("run"), weights(FIXTURES, "v3-final"), atol=1e-4, rtol=1e-4)


def test_a_custom_loop_resumes_in_the_middle_of_an_epoch():
    shutil.copytree(FIXTURES / "v3-loop", ".", dirs_exist_ok=True)
    statuses, output, _ = fork(run_loop)
    assert statuses == [0] and "From step 8" in output, output
    expected = weights(FIXTURES, "v3-loop-final")
    torch.testing.assert_close(load_file("final.safetensors"), expected, atol=1e-4, rtol=1e-4)


def run_loop():
    run_script("loop.py")
