import logging
import os
import signal
import sys
import tempfile

os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and fork.
os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))  # For test_gpu.py.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
if sys.platform == "darwin":  # No variable hides Apple's GPU from torch.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_CACHE"] = (_cache := tempfile.TemporaryDirectory()).name
os.environ["XDG_CACHE_HOME"] = _cache.name

import pytest
import torch
from hypothesis import settings
from torch._dynamo.utils import counters

import trainlib as tl
from tests.support import reset_accelerate
from trainlib.seeding import LAST

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup, the runs would ignore it too.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test has its own current folder, import path, Accelerate state and logger."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    reset_accelerate()
    LAST["seed"] = 0  # So that loaders which are built alike are alike.
    log = logging.getLogger("trainlib")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)
    torch.manual_seed(0)
    counters.clear()  # As if no earlier test had compiled anything.
    yield
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def accelerator():
    return tl.build_accelerator()


@pytest.fixture
def scaling_accelerator():
    """Real loss scaling and skipped steps, which Accelerate itself sets up only on a GPU."""
    accelerator = tl.build_accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    return accelerator
