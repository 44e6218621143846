"""Read one config file, as people save them, and note the line of each setting."""

import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from trainlib.arguments import parameters
from trainlib.errors import SettingError, UserError, did_you_mean
from trainlib.text import open_text

_MOST_LEVELS = 20
# Only what aliases and references add is bounded: a run's own config.yaml can have any size.
_MOST_ALIASED, _MOST_REFERENCED = 10_000, 100_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# omegaconf 2.4 limits a file's size. 2.3, which Hydra needs, has no such limit and no such option.
_ANY_SIZE = dict.fromkeys({"max_yaml_expanded_nodes"} & parameters(OmegaConf.load)[0].keys())
_REFERENCE = re.compile(
    r"""(?<!\\)\$\{\s*(?:oc\.[\w.]+\s*:[\s'"]*)?(\.*)([^${}:,'"]+?)[\s'"]*[,}]"""
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_YAML = re.compile(r"[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]|\\u[dD]")  # But valid in JSON.
_HINTS = {
    "cannot start any token|tab": "Indent with spaces, not tabs, and quote text with ` @ or %.",
    "escape|hex": "Write a path with backslashes in 'single quotes'.",
}


def read_file(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The settings, and for each dotted key, "file, line N"."""
    text = _read_text(file)
    try:
        if file.suffix.lower() == ".json":  # YAML is asked only for its lines.
            content, text = json.loads(text), _NOT_YAML.sub(" ", text)
        else:
            content = load_yaml(text)
        tree = yaml.compose(text, _LOADER)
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


def load_yaml(text: str) -> Any:
    _check_size(text)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text), **_ANY_SIZE))


def _check_size(text: str) -> None:
    """Aliases of aliases can multiply until memory runs out, and nesting can fill the stack."""
    values, sizes, opened = 0.0, dict[str | None, float](), []
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = math.inf  # That of an alias to it from inside.
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        else:
            values += 1
        if len(opened) > 10 * _MOST_LEVELS:  # Less is refused later, with its line.
            raise RecursionError
        if values > len(text) + _MOST_ALIASED:  # A written value takes a character or more.
            raise yaml.YAMLError(f"the aliases' expansion exceeds {_MOST_ALIASED:,} values.")


def _read_text(file: Path) -> str:
    if not file.is_file():
        others = [str(other) for other in sorted(file.parent.glob("*.y*ml"))]
        hint = did_you_mean(file, others) if others else ""
        raise UserError(f"The config file {file} does not exist. {hint}".strip())
    try:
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
            is_bare = value.value == "" and not value.style
            if node.flow_style and str(name.value)[:1].isdigit() and is_bare:  # {lr: 0,1}
                raise UserError(f"{where}: write decimals with a point, not a comma.")
            seen.add(inner)
            yield inner, where
            yield from _lines(value, file, inner, level + 1)


def _places(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(item, (*path, str(name)))


def check_writable(settings: Any) -> None:
    """Refuse what the run could not write to its config.yaml, or could not read back from it."""
    for path, value in _places(settings, ()):
        if len(path) > _MOST_LEVELS:
            raise UserError(f"{'.'.join(path[:2])} is nested more than {_MOST_LEVELS} levels deep.")
        if isinstance(value, bytes):
            key = ".".join(path)
            raise SettingError(f"{key} is binary data, which no setting takes.", key)
        for text in (*path[-1:], value):
            if isinstance(text, str):
                check_utf8(".".join(path), text)


def check_utf8(key: str, text: str) -> None:
    """Python holds a byte that is not UTF-8 as a lone surrogate, which no file can store."""
    if _SURROGATE.search(text):
        key, shown = (_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", each) for each in (key, text))
        raise SettingError(
            f"{key} holds bytes that are not UTF-8: {shown[:200]}. Type it as UTF-8. If it is a "
            "path, rename the file or folder, or link to it under another name.",
            key,
        )


def check_expansion(settings: Any) -> None:
    """References to references can multiply until memory runs out."""
    pending = list(_places(settings, ()))
    places = dict(pending)
    for _ in range(len(places) + _MOST_REFERENCED):
        if not pending:
            return
        path, value = pending.pop()
        for dots, name in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target = (*(path[: -len(dots)] if dots else ()), *re.findall(r"[^.\[\]]+", name))
            pending += _places(places.get(target), target)
    raise UserError("The config's ${...} refer to each other in a circle, or expand without end.")
