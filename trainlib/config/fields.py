"""Between plain mappings and the dataclasses: build, check, list and write settings."""

import dataclasses
import operator
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

from trainlib.arguments import alternatives, convert
from trainlib.errors import SettingError, UserError, did_you_mean
from trainlib.intervals import parse_interval

_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt}
_EXAMPLES = {"step": "500 (steps)", "ep": "2ep", "%": "10%", "s": "15min"}


def walk(config: Any, prefix: str = "") -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
    """The dotted key, the value and the rules of each setting."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, value, field.metadata


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def as_meant(value: Any, annotation: Any, typed: str | None) -> Any:
    """Where only text is wanted, take a command-line value as it was typed: 1.10 is not 1.1."""
    kinds = set(alternatives(annotation)) - {type(None)}
    wants_text = bool(kinds) and all(getattr(k, "__name__", "") in ("str", "Path") for k in kinds)
    is_misread = typed is not None and value is not None and not isinstance(value, str)
    return typed if wants_text and is_misread else value


def build(
    cls: Any, values: Any, as_typed: Mapping[str, str], every_key: list[str], prefix: str = ""
) -> Any:
    """An instance of a config dataclass, with every value converted and checked."""
    fields, hints = {f.name: f for f in dataclasses.fields(cls)}, typing.get_type_hints(cls)
    checked = {}
    for name, value in convert(values, dict, prefix.rstrip(".")).items():
        key = f"{prefix}{name}"
        if name not in fields:
            elsewhere = [other for other in every_key if other.rpartition(".")[2] == name]
            hint = f"Did you mean '{elsewhere[0]}'?" if elsewhere else did_you_mean(name, fields)
            raise SettingError(f"Unknown setting '{key}'. {hint}", key)
        if dataclasses.is_dataclass(hints[name]):
            checked[name] = build(hints[name], value, as_typed, every_key, f"{key}.")
            continue
        if hints[name] == list[int] and type(value) is int:
            value = [value]
        if hints[name] in (list[str], list[int]) and isinstance(value, str):
            value = [word.strip() for word in value.split(",")]
        checked[name] = convert(as_meant(value, hints[name], as_typed.get(key)), hints[name], key)
        if checked[name] is not None:
            _check_rules(key, checked[name], fields[name].metadata)
    return cls(**checked)


def _check_rules(key: str, value: Any, rules: Mapping[str, Any]) -> None:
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
    """The config as nested dicts of what YAML and JSON can hold."""
    if dataclasses.is_dataclass(config):
        config = {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}
    if isinstance(config, Mapping):
        return {key: to_plain(value) for key, value in config.items()}
    if isinstance(config, list | tuple):
        return [to_plain(value) for value in config]
    return config if config is None or isinstance(config, str | int | float) else str(config)


class Reference(str):
    """A text whose `${...}` has not been resolved, and is to be stored as it is."""


def escape(value: Any) -> Any:
    """So that a text which holds `${` is read back as that text."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    if isinstance(value, Reference):
        return str(value)
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(config: Any) -> str:
    """YAML that reads back as the same config."""
    return OmegaConf.to_yaml(OmegaConf.create(escape(to_plain(config))))


def show(value: Any) -> str:
    """A value as a config spells it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def describe_settings(config: Any) -> str:
    lines = []
    for key, value, rules in walk(config):
        head = f"  --{key} {show(value)}"
        text = textwrap.wrap(rules.get("help", ""), 62) or [""]
        lines += [f"{head:<38}{text.pop(0)}".rstrip() if len(head) < 37 else head]
        lines += [" " * 38 + line for line in text]
    return "\n".join(lines)
