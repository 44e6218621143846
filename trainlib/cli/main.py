"""The `trainlib` command."""

import argparse
import sys
from pathlib import Path

from trainlib.cli.check import check
from trainlib.cli.inspect import inspect
from trainlib.run.exits import clean_exit


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="trainlib")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check",
        help="test whether a recipe keeps the promises",
        description="Run a few steps of a recipe in several ways, in a scratch folder, and compare "
        "the results. All other arguments go to train.py, such as --config and --recipe.",
        allow_abbrev=False,
    )
    checking.add_argument("--script", type=Path, default=Path("train.py"), help="default: train.py")
    inspecting = commands.add_parser("inspect", help="verify and describe a run or a checkpoint")
    inspecting.add_argument("path", type=Path)
    arguments, rest = parser.parse_known_args(argv)
    with clean_exit():
        if arguments.command == "check":
            is_sound = check(arguments.script, rest)
        else:
            is_sound = inspect(parser.parse_args(argv).path.expanduser())
    sys.exit(0 if is_sound else 1)
