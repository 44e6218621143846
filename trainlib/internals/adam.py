"""The private parts of torch that a step of its fused Adam is made of."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Adam
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

# torch's own table of hooks by id, so it also shows those that are registered later.
HookTable = Mapping[int, Callable[..., object]]

# The kernels that torch's fused Adam and AdamW end in.
fused_adam = torch._fused_adam_
fused_adamw = torch._fused_adamw_

foreach_add = torch._foreach_add_
is_profiling = torch._C._autograd._profiler_enabled


def pre_hook_tables(optimizer: Adam) -> list[HookTable]:
    """Return the tables of the hooks that torch calls before the optimizer's step."""
    return [_global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks]


def post_hook_tables(optimizer: Adam) -> list[HookTable]:
    """Return the tables of the hooks that torch calls after the optimizer's step, in its order."""
    return [optimizer._optimizer_step_post_hooks, _global_optimizer_post_hooks]


def init_adam_state(optimizer: Adam, group: dict[str, Any]) -> None:
    """Create the moments of those parameters in the group that have their first gradient."""
    optimizer._init_group(group, [], [], [], [], [], [])
