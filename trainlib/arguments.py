"""Check settings against the signature of the function that will receive them."""

import inspect
import pkgutil
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from trainlib.errors import SettingError, UserError, did_you_mean

if sys.version_info >= (3, 14):  # It evaluates annotations, whose names may not be imported.
    from annotationlib import Format

    read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    read_signature = inspect.signature

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text (in quotes, if it looks like something else)",
    Path: "a path",
    list: "a list",
    tuple: "a list",
    Sequence: "a list",
    dict: "a mapping",
    Mapping: "a mapping",
    type(None): "null",
}


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def convert(value: Any, annotation: Any, key: str) -> Any:
    """The value as the annotated type. Types that no config can express are left unchecked."""
    kinds = alternatives(annotation)
    if type(value) in kinds:
        return value
    for kind in kinds:
        with suppress(ValueError, KeyError, OverflowError):
            return _convert_to(kind, value, key)
    choices = [c for k in kinds if typing.get_origin(k) is Literal for c in typing.get_args(k)]
    words = [_WORDS[base] for kind in kinds if (base := typing.get_origin(kind) or kind) in _WORDS]
    if len(words) < len(kinds) - bool(choices):
        return value
    wanted = " or ".join(map(str, choices + words))
    hint = " Write decimals with a point." if re.fullmatch(r"-?\d*,\d+", str(value)) else ""
    raise SettingError(f"{key} must be {wanted}, not {value!r}.{hint}", key.rpartition(" ")[2])


def _convert_to(kind: Any, value: Any, key: str) -> Any:
    base, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if base is Literal:
        return {str(choice).lower(): choice for choice in inner}[str(value).lower()]
    if base is bool:
        return _BOOLEANS[str(value).lower()] if value not in (0, 1) else bool(value)
    is_number = isinstance(value, Real | str) and not isinstance(value, bool)  # NumPy's too.
    if base is float and is_number:
        return float(value)
    if base is int and is_number and float(value).is_integer():
        return int(float(value))
    if base in (str, Path) and type(value) in (int, str):
        return Path(str(value)).expanduser() if base is Path else str(value)
    if base in (list, Sequence) and isinstance(value, list | tuple):
        return [convert(item, inner[0] if inner else Any, f"each of {key}") for item in value]
    if base is tuple and isinstance(value, list | tuple):
        is_of_any_length = not inner or ... in inner
        each = (inner[0] if inner else Any,) * len(value) if is_of_any_length else inner
        return tuple(convert(v, k, f"each of {key}") for v, k in zip(value, each, strict=True))
    if base in (dict, Mapping) and isinstance(value, Mapping):
        return value
    raise ValueError


def parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be passed by name, and whether it takes any other name too."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, AttributeError):  # An annotation that only a type checker can resolve.
        signature = read_signature(function)
    every = signature.parameters.values()
    named = {p.name: p for p in every if p.kind in _NAMED}
    return named, any(p.kind is p.VAR_KEYWORD for p in every)


def takes_positionally(function: Callable[..., Any], count: int) -> bool:
    try:
        read_signature(function).bind_partial(*range(count))
    except TypeError:
        return False
    return True


def check_options(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    section: str,
    *,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> dict[str, Any]:
    """The options, converted to the annotated types. Unknown and missing ones are errors.

    The caller passes the `supplied` parameters itself. `also` are the section's other keys.
    """
    named, takes_any = parameters(function)
    named = {name: parameter for name, parameter in named.items() if name not in supplied}
    checked = {}
    for name, value in options.items():
        key = f"{section}.{name}"
        if name not in named and (not takes_any or name in supplied):
            hint = did_you_mean(name, [*named, *also])
            raise SettingError(f"Unknown setting '{key}'. {hint}", key)
        if name in named and not (value is None and named[name].default is None):
            value = convert(value, expected_type(named[name], value), key)
        checked[name] = value
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in options:
            raise UserError(f"The setting '{section}.{name}' is required.")
    return checked


def expected_type(parameter: inspect.Parameter, value: Any) -> Any:
    """The annotation. Without one, a number or a truth value as the default rules out text."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if isinstance(value, str) and isinstance(parameter.default, int | float):
        return bool if isinstance(parameter.default, bool) else int | float
    return Any


def find_class(name: str, module: types.ModuleType, base: type, key: str, *also: str) -> Any:
    """A subclass of `base` in `module`, in any letter case, or whatever an import path names."""
    if "." in name or ":" in name:
        return import_object(name, key)
    classes = {
        title: member
        for title, member in vars(module).items()
        if isinstance(member, type) and issubclass(member, base) and member is not base
    }
    for title, member in classes.items():
        if title.lower() == name.lower():
            return member
    hint = did_you_mean(name, [*also, *classes])
    raise SettingError(f"Unknown {key} '{name}'. {hint}", key)


def import_object(path: str, key: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(f"{key}: cannot import '{path}' ({error}).", key) from None
