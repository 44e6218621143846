"""Checksums of a notebook's variables, which stand in for the source file that it lacks.

A function counts by its bytecode, a class by its members, and anything else as pickle would see it.
So a checksum is the same after a cell has run again, and in a new kernel.
"""

import copyreg
import dis
import hashlib
import json
import pkgutil
import random
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from datetime import date, timedelta
from pickle import PickleBuffer
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, default_generator, nn, strided

from trainlib.checkpoint.encoding import as_bytes
from trainlib.config.environment import digest_of
from trainlib.errors import UserError
from trainlib.recipe.attributes import is_for_logging

_PLAIN = (type(None), bool, int, float, complex, str)
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
# Attributes that say nothing of what an object does, and that differ between kernels or with use.
_IGNORED = {
    *("__doc__", "__firstlineno__", "__slotnames__", "__annotations__"),
    *("_backward_cls", "_torchdynamo_wrapper_id"),  # torch's serial numbers.
    *("_original_object_hash", "deprecation_warnings"),  # Of transformers.
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
}
# Functions like `random_split` refer to these generators. A run seeds them, which is no edit.
_SEEDED = (random.random.__self__, np.random.random.__self__, default_generator)  # type: ignore[attr-defined]


class Variables:
    """Finds the variables of a notebook that some of its functions use, directly or not.

    Args:
        namespace: The notebook's globals.
        names: The functions to start from.

    Attributes:
        checksums: One for each of these functions and variables, by name.
        names: Those names, and the ones that the functions use and that have no value yet.
        modules: The names of the modules that they use or come from.
        weights: For each name, the checksums of the parameters that the variable holds.
    """

    def __init__(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self.checksums: dict[str, str] = {}
        self.modules: set[str] = set()
        self.weights: dict[str, list[str]] = {}
        self._namespace = namespace
        self.names = list(names)
        for name in self.names:  # It grows on the way.
            if name in namespace and name not in self.checksums:
                self._add(name)

    def _add(self, name: str) -> None:
        """Note the checksums of one variable."""
        # By id. It also holds each object, or else a temporary one's id could be reused.
        self._seen = {id(each): (each, "seeded") for each in _SEEDED}
        value = self._namespace[name]
        try:
            checksum = self._checksum(value)
        except RecursionError:
            raise UserError(f"'{name}' is nested too deeply. Build it in a function.") from None
        # A value may hold a password, which a fast hash would give away to guessing.
        self.checksums[name] = checksum if callable(value) else digest_of(checksum)
        self.weights[name] = [
            text for each, text in self._seen.values() if isinstance(each, nn.Parameter)
        ]

    def _checksum(self, value: object) -> str:
        """Return a text that is the same for equal values, whichever objects they share."""
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "itself"  # For a value that contains itself.
            text = ascii([type(value).__name__, *map(self._checksum, self._parts(value))])
            self._seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()[:16]
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Iterable[object]:
        """Return what makes up a value."""
        if type(value) in (list, tuple) or isinstance(value, MappingView):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return [item for item in value.items() if item[0] not in _IGNORED]
        match value:
            case set() | frozenset():  # Their order differs between processes.
                return sorted(map(self._checksum, value))
            case bytes() | PickleBuffer():
                return [hashlib.sha256(value).hexdigest()]
            case np.memmap():  # It may not fit in memory. A run compares samples of its data too.
                return value.filename, value.shape, np.array(value.flat[:: value.size // 1000 + 1])
            case ModuleType():
                self.modules.add(value.__name__)
                return [value.__name__]
            case FunctionType():
                return self._function_parts(value)
            case CodeType():
                return _code_parts(value)
            case type():
                return self._class_parts(value)
            case property():
                return value.fget, value.fset
        with suppress(Exception):
            return _contents(value)
        return type(value), getattr(value, "__dict__", None)  # Such as a lock or a connection.

    def _function_parts(self, function: FunctionType) -> Iterable[object]:
        """Return a function's parts, and note the notebook's variables that it names."""
        self.modules.add(str(function.__module__))
        if function.__globals__ is self._namespace:
            names = set(_global_names(function.__code__))
            if names & {"globals", "eval", "exec"}:
                raise UserError(
                    f"{function.__qualname__} uses globals, eval or exec, so an edit of what it "
                    "finds that way would go unnoticed. Name those things, for example in a dict."
                )
            self.names += sorted(names)
        defaults = function.__defaults__, function.__kwdefaults__
        return (
            function.__module__,
            function.__code__,
            defaults,
            function.__closure__,
            vars(function),
        )

    def _class_parts(self, cls: type) -> Iterable[object]:
        """Return the name of a class that a module has, and the members of any other."""
        self.modules.add(cls.__module__)
        name = f"{cls.__module__}:{cls.__qualname__}"
        with suppress(ValueError, ImportError, AttributeError):
            if cls.__module__ != "__main__" and pkgutil.resolve_name(name) is cls:
                return [name]
        return name, type(cls), cls.__bases__, vars(cls)


def _contents(value: Any) -> Iterable[object]:
    """Return what a value holds. It raises for one that cannot be pickled."""
    match value:
        case Tensor() if value.layout != strided:
            sparse = value.to_sparse().coalesce()
            return value.shape, sparse.indices(), sparse.values()
        case Tensor():
            flat = as_bytes(value.detach().cpu())
            checksum = hashlib.sha256(flat.numpy().data).hexdigest()
            return [f"{value.dtype} {value.shape} {value.requires_grad} {checksum}"]
        case CellType():
            return [value.cell_contents]
        case staticmethod() | classmethod():
            return [value.__func__]
    if type(value).__module__ == "tokenizers":  # It also keeps the padding of its last call.
        return [json.loads(value.to_str()) | {"padding": None, "truncation": None}]
    if is_for_logging(value) and not isinstance(value, date | timedelta):
        return []
    reduce = copyreg.dispatch_table.get(type(value))  # As for a regular expression.
    reduced = reduce(value) if reduce else value.__reduce_ex__(5)
    if isinstance(reduced, str):  # Only a name, as for a function with `functools.cache`.
        return reduced, getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _code_parts(code: CodeType) -> Iterable[object]:
    """Return a function's parameters and instructions, without its file, lines and docstring."""
    parameters = code.co_varnames, code.co_argcount, code.co_kwonlyargcount
    instructions = [(each.opname, each.argval) for each in dis.get_instructions(code)]
    # Before Python 3.13, `argval` does not hold the keywords of a call.
    keywords = [constant for constant in code.co_consts if isinstance(constant, tuple)]
    return parameters, instructions, keywords, code.co_exceptiontable


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global variables that a function, or one nested in it, reads or assigns."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_ACCESS:
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)
