"""Checksums of a notebook's variables, which stand in for the source file that it lacks.

A function counts by its bytecode, a class by its members, and anything else as pickle would see it.
So a checksum is the same after a cell has run again, and in a new kernel.
"""

import copyreg
import dis
import hashlib
import pkgutil
import random
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from datetime import date, timedelta
from pickle import PickleBuffer
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, default_generator

from trainlib.data.attributes import digest
from trainlib.errors import UserError
from trainlib.recipe.attributes import is_for_logging

_PLAIN = (type(None), bool, int, float, complex, str)
_GLOBAL_ACCESS = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
# These only describe a class, and Python adds some of them at their first use. The last is
# what torch derives from an `autograd.Function`, with a serial number.
_NOT_CODE = ("__doc__", "__firstlineno__", "__slotnames__", "__annotations__", "_backward_cls")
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
    """

    def __init__(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self.checksums: dict[str, str] = {}
        self.modules: set[str] = set()
        self._namespace = namespace
        self.names = list(names)
        for name in self.names:  # It grows on the way.
            if name in namespace and name not in self.checksums:
                # By id. It also holds each object, or else a temporary one's id could be reused.
                self._seen = {id(each): (each, "seeded") for each in _SEEDED}
                self.checksums[name] = self._checksum([namespace[name]])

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
            return list(value.items())
        match value:
            case set() | frozenset():  # Their order differs between processes.
                return sorted(map(self._checksum, value))
            case bytes() | PickleBuffer():
                return [hashlib.sha256(value).hexdigest()]
            case np.memmap():  # It may not fit in memory. A run compares samples of its data too.
                return value.filename, value.offset, value.shape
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
        return function.__code__, defaults, function.__closure__, vars(function)

    def _class_parts(self, cls: type) -> Iterable[object]:
        """Return the name of a class that a module has, and the members of any other."""
        self.modules.add(cls.__module__)
        name = f"{cls.__module__}:{cls.__qualname__}"
        with suppress(ValueError, ImportError, AttributeError):
            if cls.__module__ != "__main__" and pkgutil.resolve_name(name) is cls:
                return [name]
        members = {key: member for key, member in vars(cls).items() if key not in _NOT_CODE}
        return name, type(cls), cls.__bases__, members


def _contents(value: Any) -> Iterable[object]:
    """Return what a value holds. It raises for one that cannot be pickled."""
    match value:
        case Tensor():
            return value.dtype, value.shape, digest(value)
        case CellType():
            return [value.cell_contents]
        case staticmethod() | classmethod():
            return [value.__func__]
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
