"""The `trainlib` command. Each subcommand is imported when it is run, so that `new` is quick."""

import argparse
import codecs
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import metadata
from pathlib import Path

from trainlib.errors import UserError, escape_controls
from trainlib.run.command_line import until_the_pipe_closes
from trainlib.run.exits import clean_exit

_DESCRIPTION = """\
Start a project, test its recipe, and look into its runs.
To train, run the project's own train.py.
"""
_EXAMPLES = """\
examples:
  trainlib new my-project --recipe blank
  trainlib check --config configs/default.yaml
  trainlib lr --recipe my_recipe.py
  trainlib inspect runs/default
  trainlib compare runs/* --diff
  trainlib replay runs/default --step 120

trainlib COMMAND --help lists a command's options.
"""


def main(argv: list[str] | None = None) -> None:
    """Run a subcommand, and exit with 1 if it finds a problem."""
    parser = _build_parser()
    with (
        redirect_stdout(_Escaping(sys.stdout)),  # type: ignore[type-var, arg-type]
        redirect_stderr(_Escaping(sys.stderr)),  # type: ignore[type-var, arg-type]
        clean_exit(),
        until_the_pipe_closes(),
    ):
        arguments, script_arguments = parser.parse_known_args(argv)
        if arguments.command not in ("check", "lr"):
            parser.parse_args(argv)  # Only those two pass unknown arguments on to a script.
        elif not arguments.script.is_file():
            raise UserError(
                f"There is no {arguments.script}. Run this beside train.py, or pass --script."
            )
        succeeded = _run_command(arguments, script_arguments)
    sys.exit(0 if succeeded else 1)


def _run_command(arguments: argparse.Namespace, script_arguments: list[str]) -> bool:
    """Run the subcommand, and return whether it succeeded."""
    options = vars(arguments)
    match options.pop("command"):
        case "check":
            from trainlib.cli.check import check

            return check(arguments=script_arguments, **options)
        case "lr":
            from trainlib.cli.lr import find_lr

            return find_lr(arguments=script_arguments, **options) is not None
        case "inspect":
            from trainlib.cli.inspect import inspect

            return inspect(**options)
        case "new":
            from trainlib.cli.new import new

            new(**options)
        case "replay":
            from trainlib.cli.replay import replay

            replay(**options)
        case "compare":
            from trainlib.cli.compare import compare

            compare(**options)
    return True


class _Escaping(codecs.StreamWriter):
    """A text stream that escapes control characters, since a run's files may be anyone's.

    The base class passes all else on to the wrapped stream. Its stubs expect bytes there.
    """

    def write(self, text: str) -> None:
        self.stream.write(escape_controls(text))  # type: ignore[arg-type]


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser. A subcommand's options are named as its function's parameters are."""
    parser = argparse.ArgumentParser(
        prog="trainlib",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"trainlib {_version()}")
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    new = commands.add_parser("new", help="start a project: train.py, a recipe and its configs")
    new.add_argument("folder", type=_path)
    new.add_argument(
        "--recipe",
        default="images",
        help="images (the default), depth, navigation, frame_order, anticipation, language, blank",
    )
    check = commands.add_parser(
        "check",
        help="test whether a recipe keeps the promises",
        description="Run a few steps of a recipe in several ways, in a scratch folder, and compare "
        "the results. All other arguments go to train.py, such as --config and --recipe.",
        allow_abbrev=False,
    )
    lr = commands.add_parser(
        "lr",
        help="find the learning rates over which the loss falls",
        description="Train briefly in a scratch folder while the rate rises, and draw the loss. "
        "All other arguments go to train.py, such as --config and --recipe.",
        allow_abbrev=False,
    )
    for command in (check, lr):
        command.add_argument("--script", type=_path, default="train.py", help="default: train.py")
    lr.add_argument("--min-lr", type=float, default=1e-6, help="default: 1e-6")
    lr.add_argument("--max-lr", type=float, default=10.0, help="default: 10")
    lr.add_argument("--steps", type=int, default=141, help="default: 141")
    lr.add_argument("--plot", type=_path, default="lr.png", help="default: lr.png")
    inspect = commands.add_parser("inspect", help="verify and describe a run or a checkpoint")
    inspect.add_argument("path", type=_path)
    compare = commands.add_parser("compare", help="tabulate how runs differ, and plot their curves")
    compare.add_argument("folders", metavar="runs", type=_path, nargs="+")
    compare.add_argument("--plot", type=_path, default="compare.png", help="default: compare.png")
    compare.add_argument("--each", action="store_true", help="do not group the seeds")
    compare.add_argument("--diff", action="store_true", help="show how the runs' code differs")
    replay = commands.add_parser(
        "replay",
        help="train one step of a run again, and show its samples and layers",
        description="Train up to a step again, in a scratch folder, and report on its samples and "
        "layers. The run is only read.",
    )
    replay.add_argument("run", type=_path)
    replay.add_argument("--step", type=int, help="default: where it died, or its worst spike")
    replay.add_argument("--to", type=_path, metavar="DIR", help="default: replays/<run>-step-<N>")
    replay.add_argument("--pdb", action="store_true", help="stop inside compute_loss at the step")
    replay.add_argument("--script", type=_path, help="default: the one that trained the run")
    replay.add_argument("--processes", type=int, help="default: as many as the run had")
    return parser


def _version() -> str:
    try:
        return metadata.version("trainlib")
    except metadata.PackageNotFoundError:  # `python -m trainlib` in a clone.
        return "(not installed)"


def _path(text: str) -> Path:
    return Path(text).expanduser()
