"""Read one config file, as people save them, and note the line of each setting."""

import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from omegaconf import OmegaConf

from trainlib.arguments import parameters
from trainlib.errors import SettingError, UserError, did_you_mean
from trainlib.text import open_text

_MAX_LEVELS = 20
# Only what aliases and references add is bounded: a run's own config.yaml can have any size.
_MAX_ALIASED = 10_000
_MAX_REFERENCED = 100_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# omegaconf 2.4 limits a file's size. 2.3, which Hydra needs, has no such limit and no such option.
_ANY_SIZE = dict.fromkeys({"max_yaml_expanded_nodes"} & parameters(OmegaConf.load)[0].keys())
# A `${key}` or `${oc.resolver:key}`. Its groups are the leading dots, and the key.
_REFERENCE = re.compile(
    r"""(?<!\\)\$\{\s*(?:oc\.[\w.]+\s*:[\s'"]*)?(\.*)([^${}:,'"]+?)[\s'"]*[,}]"""
)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_NOT_YAML = re.compile(r"[\t\x7f-\x9f\u2028\u2029\ufffe\uffff]|\\u[dD]")  # But valid in JSON.
_HINTS = {  # By a pattern in PyYAML's message.
    "cannot start any token|tab": "Indent with spaces, not tabs, and quote text with ` @ or %.",
    "escape|hex": "Write a path with backslashes in 'single quotes'.",
}


class ConfigFile(NamedTuple):
    values: dict[str, Any]  # Nested, with their `${...}` unresolved.
    origins: dict[str, str]  # For each dotted key: "file, line N".


def read_file(file: Path) -> ConfigFile:
    """Read a YAML or JSON config. Any mistake in it is a `UserError`, with its line if known."""
    if not file.is_file():
        others = [str(other) for other in sorted(file.parent.glob("*.y*ml"))]
        hint = did_you_mean(file, others) if others else ""
        raise UserError(f"The config file {file} does not exist. {hint}".strip())
    try:
        with open_text(file) as stream:
            text = stream.read()
        if file.suffix.lower() == ".json":
            content = json.loads(text)
            text = _NOT_YAML.sub(" ", text)  # It is parsed as YAML only for the line numbers.
        else:
            content = load_yaml(text)
        origins = dict(_origins(yaml.compose(text, _LOADER), file, ""))
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).partition(". ")[0].rstrip(".")
        hints = [hint for pattern, hint in _HINTS.items() if re.search(pattern, problem)]
        raise UserError(" ".join([f"{file}{line}: {problem}.", *hints])) from None
    except RecursionError:
        raise UserError(f"{file} is nested more than {_MAX_LEVELS} levels deep.") from None
    except (yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"Cannot read {file}: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    return ConfigFile(content, origins)


def load_yaml(text: str) -> Any:
    """Parse YAML as OmegaConf does, and leave its `${...}` unresolved."""
    _check_size(text)
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text), **_ANY_SIZE))


def _check_size(text: str) -> None:
    """Refuse YAML whose aliases would fill the memory, or whose nesting would fill the stack."""
    count = 0.0  # The values so far, with all aliases expanded.
    size_of_anchor: dict[str | None, float] = {}
    open_collections = []  # Each with its anchor, and the count at its start.
    for event in yaml.parse(text, _LOADER):
        match event:
            case yaml.AliasEvent(anchor=anchor):
                count += size_of_anchor.get(anchor, 1)
            case yaml.CollectionStartEvent(anchor=anchor):
                open_collections.append((anchor, count))
                size_of_anchor[anchor] = math.inf  # An alias from inside it would never end.
                count += 1
            case yaml.CollectionEndEvent():
                anchor, count_at_start = open_collections.pop()
                size_of_anchor[anchor] = count - count_at_start
            case _:
                count += 1
        if len(open_collections) > 10 * _MAX_LEVELS:  # Less is refused later, with its line.
            raise RecursionError
        if count > len(text) + _MAX_ALIASED:  # A written value takes a character or more.
            raise yaml.YAMLError(f"the aliases' expansion exceeds {_MAX_ALIASED:,} values.")


def _origins(node: yaml.Node | None, file: Path, key: str) -> Iterator[tuple[str, str]]:
    """Yield each dotted key below a YAML node, with its "file, line N".

    On the way, it refuses what YAML would silently misread: duplicate keys, 010 and {lr: 0,1}.
    """
    if isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":int") and re.fullmatch(r"[-+]?(0\d\d+|.*:.*)", node.value):
            raise UserError(
                f"{file}, line {node.start_mark.line + 1}: YAML takes {node.value} for a number "
                "in base 8 or 60. If it is text, put it in quotes."
            )
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _origins(item, file, key)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for name, value in node.value:
            inner = f"{key}.{name.value}".lstrip(".")
            where = f"{file}, line {name.start_mark.line + 1}"
            if inner in seen and name.value != "<<":
                raise UserError(f"{where}: found duplicate key {name.value}.")
            # In {lr: 0,1}, YAML sees a second key, 1, that has no value.
            has_no_value = value.value == "" and not value.style
            if node.flow_style and str(name.value)[:1].isdigit() and has_no_value:
                raise UserError(f"{where}: write decimals with a point, not a comma.")
            seen.add(inner)
            yield inner, where
            yield from _origins(value, file, inner)


def _descendants(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield a value and everything nested in it, each with its path of keys and indices."""
    yield path, value
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for name, child in children:
            yield from _descendants(child, (*path, str(name)))


def check_writable(settings: Any) -> None:
    """Refuse what the run could not write to its config.yaml, or could not read back from it."""
    for path, value in _descendants(settings, ()):
        key = ".".join(path)
        if len(path) > _MAX_LEVELS:
            top = ".".join(path[:2])
            raise SettingError(f"{top} is nested more than {_MAX_LEVELS} levels deep.", top)
        if isinstance(value, bytes):
            raise SettingError(f"{key} is binary data, which no setting takes.", key)
        for text in (*path[-1:], value):  # Its own name, if it has one, and its value.
            if isinstance(text, str):
                check_utf8(key, text)


def check_utf8(key: str, text: str) -> None:
    """Refuse a text with bytes that are not UTF-8. Python holds those as lone surrogates."""
    if _SURROGATE.search(text):
        key, shown = (_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", each) for each in (key, text))
        raise SettingError(
            f"{key} holds bytes that are not UTF-8: {shown[:200]}. Type it as UTF-8. If it is a "
            "path, rename the file or folder, or link to it under another name.",
            key,
        )


def check_expansion(settings: Any) -> None:
    """Refuse `${...}` that refer to each other in a circle, or multiply until memory runs out."""
    pending = list(_descendants(settings, ()))
    by_path = dict(pending)
    for _ in range(len(by_path) + _MAX_REFERENCED):
        if not pending:
            return
        path, value = pending.pop()
        if not isinstance(value, str):
            continue
        for dots, key in _REFERENCE.findall(value):
            start = path[: -len(dots)] if dots else ()  # `${..a}` is relative, and `${a}` is not.
            target = (*start, *re.findall(r"[^.\[\]]+", key))
            pending += _descendants(by_path.get(target), target)
    raise UserError("The config's ${...} refer to each other in a circle, or expand without end.")
