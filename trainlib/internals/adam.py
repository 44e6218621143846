"""Private parts of torch's fused Adam."""

from typing import Any

import torch

# The kernels that torch's fused Adam and AdamW end in.
fused_adam, fused_adamw = torch._fused_adam_, torch._fused_adamw_


foreach_add = torch._foreach_add_


is_profiling = torch._C._autograd._profiler_enabled


def start_adam_state(optimizer: torch.optim.Adam, group: dict[str, Any]) -> None:
    """Give moments to those of the group's parameters that have their first gradient."""
    optimizer._init_group(group, [], [], [], [], [], [])
