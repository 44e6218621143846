"""The private part of torch that the gradient norm uses."""

import torch

# Each tensor's norm, in one kernel. The public `get_total_norm` first sorts the tensors by device
# and type, which costs more than a small model's norm.
foreach_norm = torch._foreach_norm
