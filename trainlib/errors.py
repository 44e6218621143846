"""The three ways in which trainlib ends a run early."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the settings, the recipe or the data. The message gives cause and fix."""


class RunError(Exception):
    """The run cannot go on: it has diverged, or its files are damaged or cannot be written."""


class Interrupted(BaseException):
    """A signal or the time limit asked for a stop. Raised on all processes, between two steps."""

    def __init__(self, reason: str, exit_status: int) -> None:
        super().__init__(reason)
        self.exit_status = exit_status


ORIGINS: dict[str, str] = {}  # For each dotted key, the file and line that set it last.


def origin(key: str) -> str:
    """The start of a message about a setting: "a.yaml, line 3: ", if a file has set it."""
    where = ORIGINS.get(key.rpartition(" ")[2])
    return f"{where}: " if where else ""


def did_you_mean(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(str(word).lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[near[0]]}'?"
    return f"Choose from: {', '.join(by_lower.values())}." if by_lower else "There are none."


def name_some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more
