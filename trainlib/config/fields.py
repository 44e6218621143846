"""Between plain mappings and the dataclasses: build, check, list and write settings."""

import dataclasses
import operator
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from omegaconf import OmegaConf

from trainlib.arguments import alternatives, convert
from trainlib.errors import SettingError, UserError, did_you_mean
from trainlib.intervals import parse_interval

T = TypeVar("T")
Keys = tuple[Any, ...]  # The way to a setting in nested dicts, such as ("data", "token").

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt}
_EXAMPLES = {"step": "500 (steps)", "ep": "2ep", "%": "10%", "s": "15min"}


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """Yield the dotted key, the value and the rules (see `setting`) of each setting."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata


def leaves(values: Mapping[Any, Any], keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield the keys and the value of each setting in nested mappings."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*keys, key))
        else:
            yield (*keys, key), value


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one, with dotted keys."""
    return {prefix + ".".join(map(str, keys)): value for keys, value in leaves(values)}


def as_meant(value: Any, annotation: object, typed: str | None) -> Any:
    """Return the text that was `typed` if the annotation allows only text, and otherwise `value`.

    On the command line, `--data.version 1.10` is parsed as the number 1.1, which loses a digit.
    """
    if typed is None or value is None or isinstance(value, str):
        return value
    names = {getattr(kind, "__name__", "") for kind in alternatives(annotation)}
    return typed if names <= {"str", "Path", "NoneType"} else value


def build(
    cls: type[T], values: object, as_typed: Mapping[str, str], all_keys: list[str], prefix: str = ""
) -> T:
    """Return an instance of a config dataclass, with every value converted and checked.

    Args:
        cls: `Config`, or the class of one of its sections.
        values: The settings, as nested dicts.
        as_typed: The command line's texts, by dotted key.
        all_keys: The dotted keys to suggest for a setting that is in the wrong section.
        prefix: The section's key with a dot, such as "train.".
    """
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    annotations = typing.get_type_hints(cls)
    checked: dict[str, Any] = {}
    for name, value in convert(values, dict, prefix.rstrip(".")).items():
        key = f"{prefix}{name}"
        if name not in fields:
            elsewhere = [other for other in all_keys if other.rpartition(".")[2] == name]
            hint = f"Did you mean '{elsewhere[0]}'?" if elsewhere else did_you_mean(name, fields)
            raise SettingError(f"Unknown setting '{key}'. {hint}", key)
        annotation = annotations[name]
        if dataclasses.is_dataclass(annotation):
            checked[name] = build(annotations[name], value, as_typed, all_keys, f"{key}.")
            continue
        # A list may be written without its brackets: 5, or a,b.
        if annotation == list[int] and type(value) is int:
            value = [value]
        if annotation in (list[str], list[int]) and isinstance(value, str):
            value = [word.strip() for word in value.split(",")]
        value = convert(as_meant(value, annotation, as_typed.get(key)), annotation, key)
        if value is not None:
            _check_rules(key, value, fields[name].metadata)
        checked[name] = value
    return cls(**checked)


def _check_rules(key: str, value: Any, rules: Mapping[str, Any]) -> None:
    """Raise `UserError` if a value breaks one of the rules that `setting` was given."""
    for word, holds in _BOUNDS.items():
        if word in rules and not holds(value, rules[word]):
            bound = f"{word.replace('_', ' ')} {rules[word]}"
            raise SettingError(f"{key} must be {bound}, not {value}.", key)
    for name in rules.get("supplied", ()):
        if name in value:
            raise UserError(f"{key}.{name} cannot be set: the training script supplies it.")
    if "units" in rules:
        try:
            amount, unit = parse_interval(value)
        except UserError:
            unit = ""
        if unit not in rules["units"] or not amount:
            forms = " or ".join(_EXAMPLES[each] for each in rules["units"])
            raise SettingError(
                f"{key} must be above 0 and written like {forms}, not {value!r}.", key
            )


def to_plain(config: Any) -> Any:
    """Return a config as nested dicts of what YAML and JSON can hold."""
    if dataclasses.is_dataclass(config):
        config = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if isinstance(config, Mapping):
        return {key: to_plain(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [to_plain(value) for value in config]
    return config if config is None or isinstance(config, str | int | float) else str(config)


class Reference(str):
    """A text whose `${...}` has not been resolved, and is to be stored as it is."""


def map_texts(function: Callable[[str], str], value: Any) -> Any:
    """Return a copy of nested dicts and lists, with a function applied to each text value."""
    if isinstance(value, dict):
        return {key: map_texts(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def escape(value: Any) -> Any:
    """Escape each `${` in a value's texts, so that OmegaConf reads it back as plain text."""
    return map_texts(_escape_text, value)


def _escape_text(text: str) -> str:
    if isinstance(text, Reference):
        return str(text)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)  # The backslashes before it are doubled.


def to_yaml(config: Any) -> str:
    """Return YAML that reads back as the same config."""
    return OmegaConf.to_yaml(escape(to_plain(config)))


def show(value: Any) -> str:
    """Return a value as a config file spells it, on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)
