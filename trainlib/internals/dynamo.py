"""Keep torch's compiler from being imported by a run that compiles nothing.

That import takes nearly as long as torch's own. An optimizer's methods cause it only to tell the
compiler not to trace them.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

# The attribute in which torch's decorator keeps the untraced version of a function.
_UNTRACED = "__dynamo_disable"


def has_compiled_anything() -> bool:
    """Return whether `torch.compile` has made a graph in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def put_off_importing_dynamo() -> None:
    """Let an optimizer's methods run as they are, until something else imports the compiler."""
    for name in ("add_param_group", "zero_grad", "state_dict", "load_state_dict"):
        method = vars(Optimizer)[name]
        if hasattr(method, "__wrapped__"):
            vars(method.__wrapped__).setdefault(_UNTRACED, partial(_call, method))


def _call(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call the function under torch's decorator, or hand it back once there is a compiler."""
    function = vars(method)["__wrapped__"]
    if "torch._dynamo" not in sys.modules:
        return function(*args, **kwargs)
    vars(function)[_UNTRACED] = None
    return method(*args, **kwargs)
