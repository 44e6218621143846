"""Private parts of torch's optimizers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# Each tensor's norm, in one kernel. The public `get_total_norm` first sorts the tensors by device
# and type, which costs more than a small model's norm.
foreach_norm = torch._foreach_norm


# What torch does around each optimizer's step: it calls these hooks, and tells a running profiler.
pre_step_hooks, post_step_hooks = _global_optimizer_pre_hooks, _global_optimizer_post_hooks


def own_step_hooks(optimizer: torch.optim.Optimizer) -> list[Mapping[int, Any]]:
    """The tables that hold this optimizer's hooks, now and later."""
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
