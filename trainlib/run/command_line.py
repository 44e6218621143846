"""A training script's command line. Nothing here imports torch, so that it answers at once."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainlib.config.parse import C, read_config
from trainlib.run.help import print_help


def parse_config(
    schema: type[C], *, script: str | Path | None = None, argv: Sequence[object] | None = None
) -> C:
    """Return the settings: the defaults, overridden by config files and then the command line.

    With `--help`, it prints the settings and exits. See docs/config.md for the notation.

    Args:
        schema: `Config`, or a subclass with more fields.
        script: The calling file, beside which configs/default.yaml and recipes are looked for.
        argv: The command line's arguments. By default, `sys.argv[1:]`. A value can also be a
            number, a path, a boolean, None, a list or a dict.
    """
    arguments = [_as_text(each) for each in (sys.argv[1:] if argv is None else argv)]
    script = None if script is None else Path(script)
    without_help = [word for word in arguments if word not in ("-h", "--help")]
    if without_help != arguments:
        with until_the_pipe_closes():
            print_help(schema, script, without_help)
        raise SystemExit(0)
    return read_config(schema, script, arguments)


def _as_text(argument: object) -> str:
    """Return an argument as it would be typed."""
    if isinstance(argument, bool | list | tuple | dict | None):
        return json.dumps(argument, ensure_ascii=False, default=str)
    return str(argument)


@contextmanager
def until_the_pipe_closes() -> Iterator[None]:
    """Exit quietly if a reader such as `head` closes the pipe before all is printed."""
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
