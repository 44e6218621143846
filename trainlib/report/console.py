"""Messages and results, on the console and in train.log."""

import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from trainlib.distributed.processes import is_main
from trainlib.distributed.signals import is_interactive
from trainlib.errors import as_argument, escape_controls, hide_secrets

log = logging.getLogger("trainlib")

_NOTEBOOK_WIDTH = 100  # A kernel cannot ask for it.


class _Console(logging.Handler):
    """Prints above the progress bar, and keeps each line until there is a train.log for it."""

    def __init__(self) -> None:
        super().__init__()
        self.unwritten: list[str] = []
        self.file: TextIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        line = prefix + escape_controls(hide_secrets(record.getMessage()))
        self.unwritten.append(line)
        # A closed pipe or a full disk must not stand between a signal and its checkpoint.
        with suppress(OSError):
            if not getattr(record, "file_only", False):
                encoding = sys.stdout.encoding or "utf-8"
                printable = line.encode(encoding, "backslashreplace").decode(encoding)
                tqdm.write(printable, sys.stdout)
                sys.stdout.flush()
        self.flush()

    def flush(self) -> None:
        with suppress(OSError):
            if self.file is not None:
                lines = self.unwritten
                self.unwritten = []
                self.file.writelines(line + "\n" for line in lines)
                self.file.flush()


def start_console(level: str = "info") -> None:
    """Show the messages of the "trainlib" logger on process 0. Call it after `build_accelerator`.

    Args:
        level: The lowest level to show: "debug", "info", "warning" or "error".
    """
    log.handlers = [_Console()]
    log.propagate = False
    log.setLevel(level.upper() if is_main() else logging.CRITICAL)


@contextmanager
def copying_console_to(file: Path) -> Iterator[None]:
    """Append to the file what the console has shown so far, and all that it shows inside."""
    stream = file.open("a", encoding="utf-8", errors="backslashreplace")
    consoles = [handler for handler in log.handlers if isinstance(handler, _Console)]
    for console in consoles:
        console.file = stream
        console.flush()
    try:
        yield
    finally:
        for console in consoles:
            console.file = None
        with suppress(OSError):
            stream.close()


class _TolerantStream:
    """Wraps a stream, and points it at /dev/null once its terminal or its pipe has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        """Equal the wrapped stream: tqdm compares streams to know which bars to write above."""
        return other is self or other is self._stream

    def __hash__(self) -> int:
        return hash(self._stream)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, method: Callable[..., object], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with Path(os.devnull).open("wb") as devnull:
                os.dup2(devnull.fileno(), self._stream.fileno())


@contextmanager
def tolerating_closed_terminal() -> Iterator[None]:
    """Keep `print` from failing once the terminal has closed, which is before SIGHUP arrives."""
    with (
        redirect_stdout(_TolerantStream(sys.stdout)),
        redirect_stderr(_TolerantStream(sys.stderr)),
    ):
        yield


def log_details(text: str) -> None:
    """Write a message to train.log. The console shows it only at the level debug."""
    log.info(text, extra={"file_only": log.level > logging.DEBUG})


def format_metric(value: float | None) -> str:
    """Format a metric with four decimals, or with three digits if it is very small or large."""
    if value is None:  # JSON holds NaN as null.
        return "nan"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e3 else f"{value:.3g}"


def format_metrics(values: Mapping[str, float]) -> str:
    """Format metrics on one line, each after its name."""
    return "  ".join(f"{name} {format_metric(value)}" for name, value in values.items())


def show_table(lines: list[tuple[str, str]]) -> None:
    """Log pairs of a title and a text, in two columns."""
    log.info("\n".join(wrap(f"{title:<11}{text}", indent=11) for title, text in lines))


def console_width() -> int | None:
    """Return the columns of the terminal or the notebook, or None for a pipe or a file."""
    with suppress(OSError):
        if sys.stdout.isatty():
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
    return _NOTEBOOK_WIDTH if is_interactive() else None


def wrap(line: str, *, indent: int) -> str:
    """Break a line that is too long for the console, and indent its further lines.

    It breaks only after a comma or a semicolon, and at two spaces. So a metric stays with its
    value, and a command can be copied.
    """
    width = console_width() or len(line)
    first, *pieces = re.split(r"(?<=[,;])(?= )|(?<=\S)(?=  )", line[indent:])
    lines = [line[:indent] + first]
    for piece in pieces:
        if len(lines[-1] + piece) <= width:
            lines[-1] += piece
        else:
            lines.append(" " * indent + piece.lstrip())
    return "\n".join(lines)


def show_results(summary: Mapping[str, Any], folder: Path) -> None:
    """Log how a run has ended, its last and best metrics, and where its files are."""
    ending = "stopped early" if summary.get("stopped_early") else summary["status"]
    lines = [("status", f"{ending} at step {summary['step']}")]
    if summary["metrics"]:
        lines.append(("last", format_metrics(summary["metrics"])))
    best = summary["best"]
    if best:
        lines.append(("best", f"{format_metrics(best['metrics'])}  (step {best['step']})"))
    lines += [
        ("results", str(folder)),
        ("curves", f"tensorboard --logdir {as_argument(folder)}"),
    ]
    show_table(lines)
