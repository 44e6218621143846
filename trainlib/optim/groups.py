"""The type of an optimizer's parameter group."""

from typing import Any

# As in torch: "params", and whichever settings the optimizer's class has.
ParamGroup = dict[str, Any]
