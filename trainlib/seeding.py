"""Randomness that is derived from (seed, purpose, number), so that none has to be carried."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
LAST = {"seed": 0}  # That of the last `seed_everything`.


@lru_cache(maxsize=256)
def _offset(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:4], "little")


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """A 32-bit seed, which is all that torch's CPU generator keeps.

    The number is added to a hash and not hashed itself: hashes would collide within a long run.
    """
    return (_offset(seed, purpose) + number) % 2**32


@cache
def is_cpu(device: torch.device) -> bool:
    """Cached, since `device.type` takes microseconds and a step asks several times."""
    return device.type == "cpu"


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators. It runs several times a step, so it avoids torch.manual_seed."""
    random.seed(seed)
    np.random.seed(seed ^ 0x9E3779B9)  # With equal seeds, NumPy would draw the same bits as torch.
    torch.default_generator.manual_seed(seed)
    if not is_cpu(device):
        torch.get_device_module(device).manual_seed(seed)


def seed_everything(seed: int, *, purpose: str = "start") -> None:
    """Seed Python, NumPy, torch and the device, alike on all processes.

    Args:
        seed: The run's seed. It is also the default seed of loaders that are built afterwards.
        purpose: Any name. With the same seed, different purposes get different random numbers.
    """
    LAST["seed"] = seed
    device = torch.accelerator.current_accelerator(check_available=True)
    seed_generators(derive_seed(seed, purpose), device or CPU)


def get_generators(device: torch.device) -> dict[str, Any]:
    """The states of the global generators."""
    version, words, gauss = random.getstate()
    states = {
        "python": (version, np.array(words, dtype=np.int64), gauss),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace on the draws that follow."""
    states = get_generators(device)
    try:
        yield
    finally:
        set_generators(states, device)
