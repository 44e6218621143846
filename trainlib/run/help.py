"""What a training script prints for `--help`."""

import shutil
import textwrap
from inspect import formatannotation
from pathlib import Path
from typing import Any

from trainlib.config.environment import without_secrets
from trainlib.config.fields import show, to_plain, walk
from trainlib.config.parse import read_config
from trainlib.config.schema import Config
from trainlib.errors import escape_controls, hide_secrets
from trainlib.recipe.importing import hiding_earlier_recipes, import_recipe

_NOTATION = (
    "The defaults below are overridden by each --config file in turn, and then by the command "
    "line. With neither --config nor --recipe, configs/default.yaml is used. Intervals are written "
    "500 (steps), 2ep or 10%. Keys inside a mapping are dotted: --optimizer.lr 3e-4, or "
    "optimizer.lr=3e-4."
)
_TITLES = {
    "": "General",
    "train": "Training",
    "eval": "Validation, and the modes eval, predict and export",
    "checkpoint": "Checkpoints",
    "analyze": "Analysis",
    "log": "Logging",
}


def print_help(schema: type[Config], script: Path | None, arguments: list[str]) -> None:
    """Print the schema's settings, and then those of the recipe, if the arguments name one."""
    name = script.name if script else "train.py"
    _print(f"usage: accelerate launch {name} [--config FILE]... [--KEY VALUE]...")
    print()
    _print(_NOTATION)
    sections: dict[str, list[tuple[str, str]]] = {}
    for key, default, rules in walk(schema()):
        option = f"--{key} {show(default)}"
        sections.setdefault(key.rpartition(".")[0], []).append((option, rules.get("help", "")))
    for section, options in sections.items():
        print(f"\n{_TITLES.get(section, section)}:")
        for option, text in options:
            _print_option(option, text)
    print(flush=True)  # The recipe may take seconds to import.

    keys = {word.removeprefix("--").partition("=")[0] for word in arguments}
    if keys.isdisjoint({"recipe", "config"}):
        _print("To list a recipe's own settings too, add its --recipe or --config.")
        return
    try:
        _print_recipe(read_config(schema, script, arguments))
    except Exception as error:
        _print(f"The recipe's own settings cannot be listed. {type(error).__name__}: {error}")


def _print_recipe(cfg: Config) -> None:
    """Print the settings of the recipe's functions, with their types and the config's values."""
    from trainlib.recipe.settings import settings_of  # It imports torch.

    with hiding_earlier_recipes():
        sections = settings_of(import_recipe(cfg.recipe, cfg.source.folders)[0])
    values: dict[str, Any] = without_secrets(cfg)
    _print(f"The recipe {cfg.recipe}:")
    for section, parameters in sections.items():
        for name, parameter in parameters.items():
            notes = []
            if parameter.annotation is not parameter.empty:
                notes.append(formatannotation(parameter.annotation))
            if name in values[section]:
                notes.append(f"(set to {show(values[section][name])})")
            is_required = parameter.default is parameter.empty
            default = "(required)" if is_required else show(to_plain(parameter.default))
            _print_option(f"--{section}.{name} {default}", " ".join(notes))


def _print_option(option: str, text: str) -> None:
    """Print an option, and its text in a column beside it or, if it is too long, below it."""
    column = " " * min(38, shutil.get_terminal_size().columns * 2 // 5)
    first = f"  {option}  ".ljust(len(column))
    if len(first) > len(column) or not text:
        _print(option, "  ", "      ")
        first = column
    _print(text, first, column)


def _print(text: str, first_indent: str = "", indent: str = "") -> None:
    """Print a text in lines that fit the terminal."""
    lines = textwrap.wrap(
        escape_controls(hide_secrets(text)),
        shutil.get_terminal_size().columns - 1,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
    )
    for line in lines:
        print(line)
