"""How `trainlib check`, `lr` and `replay` reach the `Recipe` and the `Run` of a user's script.

Those tools run the script as it is, so they cannot pass it anything. See cli/trial.py.
"""

from contextvars import ContextVar
from typing import Any

WATCHER: ContextVar[Any] = ContextVar("watcher", default=None)
