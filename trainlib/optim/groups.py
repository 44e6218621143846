"""The type of an optimizer's parameter group, and the parameters that the groups hold."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# As in torch: "params", and whichever settings the optimizer's class has.
ParamGroup = dict[str, Any]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all the optimizer's groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
