"""Private parts of Accelerate."""

from typing import Any

from accelerate.state import AcceleratorState, GradientState


def accelerate_states() -> list[dict[str, Any]]:
    """Return the dicts in which Accelerate keeps the process's precision and accumulation."""
    return [AcceleratorState._shared_state, GradientState._shared_state]
