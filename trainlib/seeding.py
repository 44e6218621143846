"""Seeds that are derived from (seed, purpose, number), so that a resumed run can derive them again.

Seeding overwrites the global generators of Python, NumPy and torch, which belong to the caller. So
they are only "borrowed": their states are saved at the first seeding, and restored when the loop
ends. Saving them at every step would take a good part of a small model's step.
"""

import hashlib
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")
LAST: dict[str, int | None] = {"seed": None}  # The seed of the last `seed_everything`.


# The process-wide record that is needed to restore the caller's generators.
_borrowed = SimpleNamespace(
    states={},  # The caller's states. Empty while nothing is borrowed.
    seed=0,  # The last seed that we set. If torch has another, the caller has seeded it since.
    open_loops=0,  # The `borrowing_generators` contexts that are open.
)


@lru_cache(maxsize=256)
def _hash(seed: int, purpose: str) -> int:
    """Return a 32-bit hash that, unlike Python's, is the same in every process."""
    digest = hashlib.sha256(f"{seed}/{purpose}".encode()).digest()
    return int.from_bytes(digest[:4], "little")


def derive_seed(seed: int, purpose: str, number: int = 0) -> int:
    """Return the seed for one purpose and number. It has 32 bits, as torch's CPU generator keeps.

    The number is added to a hash and not hashed itself: hashes would collide within a long run.
    """
    return (_hash(seed, purpose) + number) % 2**32


@cache
def device_type(device: torch.device) -> str:
    """Return `device.type`, from a cache, since reading it takes microseconds."""
    return device.type


def seed_generators(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators, after saving the caller's states if they are not yet saved.

    This runs several times a step, so it avoids the slow `torch.manual_seed`.
    """
    if device_type(device) not in _borrowed.states:  # Nothing is saved yet, or only the host's.
        # Keep the states that are saved already: by now, those generators have our seeds.
        _borrowed.states = get_generators(device) | _borrowed.states
    _borrowed.seed = seed
    random.seed(seed)
    np.random.seed(seed ^ 0x9E3779B9)  # With equal seeds, NumPy would draw the same bits as torch.
    torch.default_generator.manual_seed(seed)
    if device_type(device) != "cpu":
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
    _borrowed.states = {}  # The caller has asked for this seed, so there is nothing to restore.


def get_generators(device: torch.device) -> dict[str, Any]:
    """Return the states of the global generators. Checkpoints store this dict.

    While the generators are borrowed, the caller's own states are included under "callers", so that
    they can still be restored after `set_generators`. Otherwise that entry is empty.
    """
    version, mersenne_state, next_gauss = random.getstate()
    states = {
        "python": (version, np.array(mersenne_state, dtype=np.int64), next_gauss),
        "numpy": np.random.get_state(),
        "cpu": torch.get_rng_state(),
        "callers": _borrowed.states,
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    """Restore the states that `get_generators` returned, and the record of what was borrowed."""
    version, mersenne_state, next_gauss = states["python"]
    random.setstate((version, tuple(mersenne_state.tolist()), next_gauss))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)
    _borrowed.states = states.get("callers", {})
    _borrowed.seed = torch.initial_seed()  # So that this is not taken for the caller's seeding.


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    """Restore the generators on exit, so that no draw or seeding inside changes a later draw."""
    states = get_generators(device)
    try:
        yield
    finally:
        set_generators(states, device)


@contextmanager
def borrowing_generators(device: torch.device) -> Iterator[None]:
    """Enclose a loop that may seed the generators, and restore the caller's when it ends.

    Unlike `keeping_generators`, this restores nothing if the loop never seeded, so that its draws
    count as in a plain loop. And loops may overlap, as two loaders do in `zip`.
    """
    # An iterator may be closed while Python exits, when this module's globals are gone.
    is_finalizing = sys.is_finalizing
    _forget_states_if_reseeded()
    _borrowed.open_loops += 1
    try:
        yield
    except GeneratorExit:  # A dropped iterator: the caller may have seeded since its last batch.
        if not is_finalizing():
            _forget_states_if_reseeded()
        raise
    finally:
        if not is_finalizing():
            _borrowed.open_loops -= 1
            restore_callers_generators(device)


def restore_callers_generators(device: torch.device) -> None:
    """Put the global generators back as they were before we seeded them, and end the borrowing."""
    if _borrowed.states:
        # This also empties `_borrowed.states`, as they were saved while nothing was borrowed.
        set_generators(_borrowed.states, device)


def restore_generators_unless_in_loop(device: torch.device) -> None:
    """Restore the caller's generators after a step, unless a loop around the step will do so."""
    if not _borrowed.open_loops:
        restore_callers_generators(device)


def _forget_states_if_reseeded() -> None:
    """Drop the saved states if the caller has seeded torch since: restoring would undo that."""
    if torch.initial_seed() != _borrowed.seed:
        _borrowed.states = {}


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a loader's seed from this generator or torch's, so that it follows the script's seed."""
    return int(torch.randint(2**31, (), generator=generator, device="cpu"))
