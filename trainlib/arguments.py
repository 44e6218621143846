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

if sys.version_info >= (3, 14):  # There, `signature` raises at an annotation it cannot resolve.
    from annotationlib import Format

    read_signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    read_signature = inspect.signature

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# The types that a config can express, and what an error message calls them.
_TYPE_DESCRIPTIONS: dict[Any, str] = {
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
    """Return the members of a union, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def convert(value: Any, annotation: Any, key: str) -> Any:
    """Return the value as the annotated type, or raise a `SettingError` that names `key`.

    A value is left unchecked if the annotation allows a type that no config can express.
    """
    members = alternatives(annotation)
    if type(value) in members:
        return value
    bad_item = None
    for member in members:
        try:
            with suppress(ValueError, KeyError, OverflowError):
                return _convert_to(member, value, key)
        except SettingError as error:  # Another kind of list may still fit.
            bad_item = error
    if bad_item:
        raise bad_item

    choices: list[str] = []
    descriptions = []
    for member in members:
        base = typing.get_origin(member) or member
        if base is Literal:
            choices += map(str, typing.get_args(member))
        elif base in _TYPE_DESCRIPTIONS:
            descriptions.append(_TYPE_DESCRIPTIONS[base])
        else:
            return value
    expected = " or ".join(choices + descriptions)
    hint = " Write decimals with a point." if re.fullmatch(r"-?\d*,\d+", str(value)) else ""
    dotted_key = key.rpartition(" ")[2]  # For a list's item, `key` is "each of a.b".
    raise SettingError(f"{key} must be {expected}, not {value!r}.{hint}", dotted_key)


def _convert_to(annotation: Any, value: Any, key: str) -> Any:
    """Convert a value to a type that is not a union.

    A value that does not fit raises one of the errors that `convert` catches: KeyError for an
    unknown choice or boolean, OverflowError for a huge number, and otherwise ValueError. A bad item
    of a list raises its own `SettingError`.
    """
    base = typing.get_origin(annotation) or annotation
    type_args = typing.get_args(annotation)
    if base is Literal:
        choices = {str(choice).lower(): choice for choice in type_args}
        return choices[str(value).lower()]
    if base is bool:
        return bool(value) if value in (0, 1) else _BOOLEANS[str(value).lower()]
    # `Real` covers NumPy's numbers, and `str` covers text such as "1e-3".
    may_be_number = isinstance(value, Real | str) and not isinstance(value, bool)
    if base is float and may_be_number:
        return float(value)
    if base is int and may_be_number and float(value).is_integer():
        return int(float(value))
    if base in (str, Path) and type(value) in (int, str):
        return Path(str(value)).expanduser() if base is Path else str(value)
    if base in (list, tuple, Sequence) and isinstance(value, list | tuple):
        item_types = type_args or (Any,)
        has_fixed_length = base is tuple and type_args and ... not in type_args
        if not has_fixed_length:
            item_types = item_types[:1] * len(value)
        pairs = zip(value, item_types, strict=True)  # A wrong length raises ValueError.
        items = [convert(item, item_type, f"each of {key}") for item, item_type in pairs]
        return tuple(items) if base is tuple else items
    if base in (dict, Mapping) and isinstance(value, Mapping):
        return value
    raise ValueError


def parameters(function: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], bool]:
    """Return the parameters that can be passed by name, and whether the function has `**kwargs`."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, AttributeError):  # An annotation that only a type checker can resolve.
        signature = read_signature(function)
    all_parameters = signature.parameters.values()
    named = {p.name: p for p in all_parameters if p.kind in _KEYWORD_KINDS}
    return named, any(p.kind is p.VAR_KEYWORD for p in all_parameters)


def check_options(
    function: Callable[..., Any],
    options: Mapping[str, Any],
    section: str,
    *,
    supplied: Collection[str] = (),
    also: Collection[str] = (),
) -> dict[str, Any]:
    """Return the options converted to the annotated types. Unknown and missing ones are errors.

    Args:
        function: The function that will be called with the options.
        options: The settings to check, by parameter name.
        section: The settings' prefix in messages, such as "optimizer".
        supplied: The parameters that the caller fills by itself, which no option may set.
        also: The section's other keys, to suggest for a misspelt one.
    """
    named, takes_kwargs = parameters(function)
    named = {name: parameter for name, parameter in named.items() if name not in supplied}
    checked = {}
    for name, value in options.items():
        key = f"{section}.{name}"
        if name not in named and (not takes_kwargs or name in supplied):
            hint = did_you_mean(name, [*named, *also])
            raise SettingError(f"Unknown setting '{key}'. {hint}", key)
        # A default of None allows None, whatever the annotation says.
        if name in named and (value is not None or named[name].default is not None):
            value = convert(value, _expected_type(named[name], value), key)
        checked[name] = value
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in options:
            raise UserError(f"The setting '{section}.{name}' is required.")
    return checked


def _expected_type(parameter: inspect.Parameter, value: Any) -> Any:
    """Return the type to convert a value to: the parameter's annotation, if it has one.

    Without one, only text is converted, and only if the default is a number or a bool.
    """
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    if isinstance(value, str) and isinstance(parameter.default, int | float):
        return bool if isinstance(parameter.default, bool) else int | float
    return Any


def find_class(name: str, module: types.ModuleType, base: type, key: str, *also: str) -> Any:
    """Return the subclass of `base` in `module` that has this name, in any letter case.

    A name such as "package.Class" is imported instead. An error names the setting `key`, and may
    suggest one of `also`.
    """
    if "." in name or ":" in name:
        return import_object(name, key)
    class_names = []
    for class_name, member in vars(module).items():
        if isinstance(member, type) and issubclass(member, base) and member is not base:
            if class_name.lower() == name.lower():
                return member
            class_names.append(class_name)
    hint = did_you_mean(name, [*also, *class_names])
    raise SettingError(f"Unknown {key} '{name}'. {hint}", key)


def import_object(path: str, key: str) -> Any:
    """Import what a path such as "package.module:name" names. An error names the setting `key`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingError(f"{key}: cannot import '{path}' ({error}).", key) from None
