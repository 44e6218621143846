"""Private parts of Accelerate."""

from typing import Any

from accelerate.state import AcceleratorState, GradientState


def accelerate_states() -> list[dict[str, Any]]:
    """Where Accelerate keeps, for the whole process, the precision and the accumulation."""
    return [AcceleratorState._shared_state, GradientState._shared_state]
