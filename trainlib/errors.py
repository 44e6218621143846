"""The three ways in which trainlib ends a run early."""

import difflib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

SECRETS: dict[str, str] = {}  # Values from the environment, each with the text to show instead.


class UserError(Exception):
    """A mistake in the settings, the recipe or the data. Its message gives the cause and a fix."""


class SettingError(UserError):
    """A mistake in the setting with this dotted key."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def naming_lines(origins: Mapping[str, str]) -> Iterator[None]:
    """Start a SettingError from inside with "a.yaml, line 3", if `origins` has that for its key."""
    try:
        yield
    except SettingError as error:
        if error.key in origins:
            raise UserError(f"{origins[error.key]}: {error}") from None
        raise


class RunError(Exception):
    """The run cannot go on: it has diverged, or its files are damaged or cannot be written."""


class Diverged(RunError):
    """A step or the weights are not finite. `step` is the first such step, if that is known."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class Interrupted(BaseException):
    """A signal or the time limit asked for a stop. `Interrupts` raises it on all processes.

    It comes between two steps or two batches of a validation. It is not an `Exception`.

    Args:
        reason: The signal's name, or "the time limit".
        exit_status: What `clean_exit` exits with: 128 plus the signal, or 75 for the time limit.
    """

    def __init__(self, reason: str, exit_status: int) -> None:
        super().__init__(reason)
        self.exit_status = exit_status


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


def hide_secrets(message: str) -> str:
    for value, reference in SECRETS.items():
        message = message.replace(value, reference)
    return message


def escape_controls(text: str) -> str:
    r"""Return the text with its control characters spelt out, like \x1b, so no terminal obeys them.

    Tabs and line feeds stay. Surrogates stand for a file name's raw bytes, and are spelt out too.
    """
    controls = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(controls, lambda match: match[0].encode("unicode_escape").decode(), text)


def as_argument(path: object) -> str:
    """A path for a command that the user is to copy."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
