"""Messages and results, on the console and in train.log."""

import errno
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from trainlib.distributed.processes import is_main
from trainlib.errors import as_argument, escape_controls, hide_secrets

log = logging.getLogger("trainlib")


class _Console(logging.Handler):
    """Prints above the progress bar, and keeps each line until there is a train.log for it."""

    def __init__(self) -> None:
        super().__init__()
        self.waiting: list[str] = []
        self.file: TextIO | None = None

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        line = prefix + escape_controls(hide_secrets(record.getMessage()))
        self.waiting.append(line)
        # A closed pipe or a full disk must not stand between a signal and its checkpoint.
        with suppress(OSError):
            if not getattr(record, "file_only", False):
                encoding = sys.stdout.encoding or "utf-8"
                tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), sys.stdout)
                sys.stdout.flush()
        self.flush()

    def flush(self) -> None:
        with suppress(OSError):
            if self.file is not None:
                lines, self.waiting = self.waiting, []
                self.file.writelines(line + "\n" for line in lines)
                self.file.flush()


def start_console(level: str = "info") -> None:
    """Show the messages of the "trainlib" logger on process 0. Call it after `build_accelerator`.

    Args:
        level: The lowest level to show: "debug", "info", "warning" or "error".
    """
    log.handlers, log.propagate = [_Console()], False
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


class _Output:
    """A stream that goes on into nothing once its terminal or its pipe has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        """tqdm compares streams, to know which bars to write a line above."""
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
            with Path(os.devnull).open("wb") as nothing:
                os.dup2(nothing.fileno(), self._stream.fileno())


@contextmanager
def outlasting_the_terminal() -> Iterator[None]:
    """Inside, `print` does not fail when the terminal closes, as it would before SIGHUP comes."""
    outputs: Any = _Output(sys.stdout), _Output(sys.stderr)
    with redirect_stdout(outputs[0]), redirect_stderr(outputs[1]):
        yield


def log_details(text: str) -> None:
    """For train.log. The console shows it only at the level debug."""
    log.info(text, extra={"file_only": log.level > logging.DEBUG})


def figure(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return "nan" if value is None else str(value)
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e3 or not value else f"{value:.3g}"


def figures(values: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {figure(value)}" for name, value in values.items())


def show_table(lines: list[tuple[str, str]]) -> None:
    log.info("\n".join(f"{title:<11}{text}" for title, text in lines))


def show_results(summary: Mapping[str, Any], folder: Path) -> None:
    ending = "stopped early" if summary.get("stopped_early") else summary["status"]
    lines = [("status", f"{ending} at step {summary['step']}")]
    if summary["metrics"]:
        lines.append(("last", figures(summary["metrics"])))
    if best := summary["best"]:
        lines.append(("best", f"{figures(best['metrics'])}  (step {best['step']})"))
    lines += [
        ("results", f"{folder}"),
        ("curves", f"tensorboard --logdir {as_argument(folder)}"),
    ]
    show_table(lines)
