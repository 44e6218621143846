"""The commands that messages give users to copy. Each names the folder of its run."""

import shlex
import sys
from pathlib import Path

from trainlib.config.fields import escape
from trainlib.config.schema import Config, Source
from trainlib.distributed.launcher import launcher_command, was_launched
from trainlib.distributed.signals import is_interactive
from trainlib.recipe.importing import NOTEBOOK


def continue_command(cfg: Config, folder: Path, **options: str) -> str:
    """Return the command that continues the run in `folder`, with `options` added or replaced."""
    if cfg.resume == "never":
        options.setdefault("resume", "auto")
    return command_for(cfg.source, folder, **options)


def command_for(source: Source, folder: Path, **options: str) -> str:
    """Return this launch's command for the run in `folder`, with `options` added or replaced."""
    words = []
    for file in source.files:
        words += ["--config", str(file)]
    typed = {key: text for key, text in source.as_typed.items() if key not in options}
    for key, text in {**typed, "output_dir": escape(str(folder)), **options}.items():
        words += [f"--{key}", text]
    if is_interactive() or typed.get("recipe") == NOTEBOOK:  # No shell has those functions.
        return f"train.main({words})"
    return shlex.join([*_words_before_the_arguments(source), *words])


def _words_before_the_arguments(source: Source) -> list[str]:
    """Return how this script was started, as in `accelerate launch --multi_gpu train.py`."""
    words = launcher_command() if was_launched() else sys.orig_argv
    count = len(words) - len(source.arguments)
    if sys.argv[1:] == source.arguments == words[count:] and sys.argv[0] in words:
        return words[:count]
    return ["python", str(source.script or "train.py")]  # `main` was called from Python.
