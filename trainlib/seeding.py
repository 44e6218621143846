"""Randomness that is derived from (seed, purpose, number), so that none has to be carried.

Seeding borrows the global generators. Copying their states takes a good part of a small model's
step, so the caller's are copied once, at the first seeding, and put back when the loop ends.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch

CPU = torch.device("cpu")
LAST: dict[str, int | None] = {"seed": None}  # That of the last `seed_everything`.


class _Borrowed:
    """What the process has to know to give the global generators back."""

    states: ClassVar[dict[str, Any]] = {}  # The caller's. Empty unless we have seeded since.
    seed = 0  # Our last one. If torch has another, the caller has seeded it again.
    open_loops = 0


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
    if device.type not in _Borrowed.states:
        _Borrowed.states = get_generators(device) | _Borrowed.states
    _Borrowed.seed = seed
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
    _Borrowed.states = {}  # The caller has asked for this seed, so it stays.


def get_generators(device: torch.device) -> dict[str, Any]:
    """Return the states of the global generators, and the caller's if they are borrowed."""
    version, words, gauss = random.getstate()
    states = {
        "python": (version, np.array(words, dtype=np.int64), gauss),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
        "callers": _Borrowed.states,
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
    _Borrowed.states = states.get("callers", {})
    _Borrowed.seed = torch.initial_seed()


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace on the draws that follow."""
    states = get_generators(device)
    try:
        yield
    finally:
        set_generators(states, device)


@contextmanager
def borrowing_generators(device: torch.device) -> Iterator[None]:
    """Enclose a loop that may seed the generators, and give them back when it ends.

    Unlike `keeping_generators`, it lets the draws of a loop that never seeds count, and loops may
    overlap as they do in `zip`.
    """
    is_finalizing = sys.is_finalizing  # An iterator that lives until exit outlives our globals.
    _respect_callers_seed()
    _Borrowed.open_loops += 1
    try:
        yield
    except GeneratorExit:  # An iterator may be dropped long after its last batch.
        if not is_finalizing():
            _respect_callers_seed()
        raise
    finally:
        if not is_finalizing():
            _Borrowed.open_loops -= 1
            give_back_generators(device)


def give_back_generators(device: torch.device) -> None:
    """Put the global generators back as they were before we seeded them."""
    if _Borrowed.states:
        set_generators(_Borrowed.states, device)


def give_back_after_step(device: torch.device) -> None:
    """Give the generators back, unless a loop around this step will do so."""
    if not _Borrowed.open_loops:
        give_back_generators(device)


def _respect_callers_seed() -> None:
    if torch.initial_seed() != _Borrowed.seed:
        _Borrowed.states = {}


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a loader's seed from this generator or torch's, so that it follows the script's seed."""
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))
