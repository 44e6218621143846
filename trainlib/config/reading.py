"""Read one config file, as people save them, and note the line of each setting."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from trainlib.errors import UserError, did_you_mean
from trainlib.text import open_text

_MOST_BYTES, _MOST_LEVELS, _MOST_VALUES = 2**20, 20, 100_000
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([^${}:]+?)\s*\}")
_HINTS = {
    "cannot start any token|tab": "Indent with spaces, not tabs, and quote text with ` @ or %.",
    "escape|hex": "Write a path with backslashes in 'single quotes'.",
}


def read_file(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and for each dotted key, "file, line N"."""
    text = _read_text(file)
    try:
        if file.suffix.lower() == ".json":  # YAML reads most JSON, but no tabs or surrogates.
            content, text = json.loads(text), re.sub(r"\t|\\u[dD]", " ", text)
        else:
            content = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
        tree = yaml.compose(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(". ")[0].rstrip(".")
        hints = [hint for sign, hint in _HINTS.items() if re.search(sign, problem)]
        raise UserError(" ".join([f"{file}{line}: {problem}.", *hints])) from None
    except RecursionError:
        raise UserError(f"{file} is nested more than {_MOST_LEVELS} levels deep.") from None
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    return content, dict(_lines(tree, file, "", 0))


def _read_text(file: Path) -> str:
    if not file.is_file():
        others = [str(other) for other in sorted(file.parent.glob("*.y*ml"))]
        hint = did_you_mean(file, others) if others else ""
        raise UserError(f"The config file {file} does not exist. {hint}".strip())
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise UserError(f"{file} is over 1 MB, which is too large for a config.")
        with open_text(file) as stream:
            return stream.read()
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None


def _lines(node: Any, file: Path, key: str, level: int) -> Iterator[tuple[str, str]]:
    """On the way, it refuses what YAML would read as something else than was meant."""
    if node is None:
        return
    where = f"{file}, line {node.start_mark.line + 1}"
    if level > _MOST_LEVELS:
        raise UserError(f"{where}: this is nested more than {_MOST_LEVELS} levels deep.")
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?(0\d\d+|.*:.*)", node.value):
            raise UserError(
                f"{where}: YAML takes {node.value} for a number in base 8 or 60. "
                "If it is text, put it in quotes."
            )
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _lines(item, file, key, level + 1)
    else:
        seen = set()
        for name, value in node.value:
            inner = f"{key}.{name.value}".lstrip(".")
            where = f"{file}, line {name.start_mark.line + 1}"
            if inner in seen and name.value != "<<":
                raise UserError(f"{where}: found duplicate key {name.value}.")
            if node.flow_style and str(name.value)[:1].isdigit() and value.value == "":  # {lr: 0,1}
                raise UserError(f"{where}: write decimals with a point, not a comma.")
            seen.add(inner)
            yield inner, where
            yield from _lines(value, file, inner, level + 1)


def _places(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*path, str(name)))


def check_expansion(settings: Any) -> None:
    """References to references can multiply until memory runs out."""
    pending = list(_places(settings, ()))
    places = dict(pending)
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        path, value = pending.pop()
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target = (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
            pending += _places(places.get(target), target)
    raise UserError("The config's ${...} refer to each other in a circle, or expand without end.")
