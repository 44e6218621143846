"""The exceptions that end a run early, and helpers for wording their messages.

`UserError` is for a mistake, `RunError` for a failure, and `Interrupted` for a request to stop.
"""

import difflib
import re
import shlex
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

SECRETS: dict[str, str] = {}  # Maps a value from the environment to the text shown for it.


class _Brief:
    """IPython shows such an exception by its message alone, without the traceback."""

    _render_traceback_ = traceback.format_exception_only


class UserError(_Brief, Exception):
    """A mistake in the settings, the recipe or the data. Its message gives the cause and a fix."""


class SettingError(UserError):
    """A mistake in the setting with this dotted key."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@contextmanager
def naming_lines(origins: Mapping[str, str]) -> Iterator[None]:
    """Prefix a `SettingError` that is raised inside with the place where its setting was written.

    `origins` maps dotted keys to places, such as "a.yaml, line 3".
    """
    try:
        yield
    except SettingError as error:
        if error.key in origins:
            raise UserError(f"{origins[error.key]}: {error}") from None
        raise


class RunError(_Brief, Exception):
    """The run cannot continue: it has diverged, or its files are damaged or cannot be written."""


class Diverged(RunError):
    """A step or the weights are not finite. `step` is the first such step, if that is known."""

    def __init__(self, message: str, step: int | None = None) -> None:
        super().__init__(message)
        self.step = step


class Interrupted(_Brief, BaseException):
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
    """Return a sentence that suggests the closest choice, or lists all if none is close."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if not by_lowercase:
        return "There are none."
    matches = difflib.get_close_matches(str(word).lower(), by_lowercase, n=1)
    if matches:
        return f"Did you mean '{by_lowercase[matches[0]]}'?"
    return f"Choose from: {', '.join(by_lowercase.values())}."


def name_some(names: Iterable[object], most: int = 5) -> str:
    """Return the first `most` names and a count of the rest, as in "a, b and 3 more"."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def hide_secrets(message: str) -> str:
    """Return the message with each value in `SECRETS` replaced by the text to show for it."""
    for value in sorted(SECRETS, key=len, reverse=True):  # One secret can be a part of another.
        message = message.replace(value, SECRETS[value])
    return message


def escape_controls(text: str) -> str:
    r"""Return the text with its control characters spelt out, like \x1b, so no terminal obeys them.

    Tabs and line feeds stay. Surrogates stand for a file name's raw bytes, and are spelt out too.
    """
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]",
        lambda match: match[0].encode("unicode_escape").decode(),
        text,
    )


def as_argument(path: object) -> str:
    """Return a path as a shell argument: quoted, and with "./" if it would look like an option."""
    return shlex.quote(re.sub("^-", "./-", str(path)))
