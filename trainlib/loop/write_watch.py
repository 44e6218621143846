"""Learn of a write to a weight just before it happens, so that no copy is needed until then."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.data.nested import leaves
from trainlib.internals.tensors import as_plain_parameters, shares_memory

_listeners: dict[int, list[Callable[[], None]]] = {}


class Watched(nn.Parameter):
    """To take a view of it, such as its `.data`, counts as a write: that can be written unseen."""

    def __new__(cls, *arguments: Any) -> Any:  # A copy of it is not watched.
        return nn.Parameter(*arguments)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return as_plain_parameters(function, *args, **kwargs)
        weights = [each for each in leaves([args, kwargs]) if type(each) is cls]
        _tell(weights if _writes(function.__name__, kwargs) else [])
        if others := [each for each in types if each not in (cls, Tensor)]:  # An input's own class.
            result = others[0].__torch_function__(function, others, args, kwargs)
        else:
            result = as_plain_parameters(function, *args, **kwargs)
        views = [each for each in leaves([result]) if type(each) is Tensor]
        _tell([each for each in weights if any(shares_memory(each, view) for view in views)])
        return result


def _writes(name: str, options: dict[str, Any]) -> bool:
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_asked = "out" in options or options.get("inplace") or options.get("max_norm")
    return bool(is_in_place or is_asked or name.startswith(("__i", "__set", "numpy")))


def _tell(weights: list[Any]) -> None:
    for weight in weights:
        for listener in _listeners[id(weight)]:
            listener()


@contextmanager
def watching(weight: Tensor, before_write: Callable[[], None]) -> Iterator[None]:
    _listeners.setdefault(id(weight), []).append(before_write)
    weight.__class__ = Watched
    try:
        yield
    finally:
        _listeners[id(weight)].remove(before_write)
        if not _listeners[id(weight)]:
            del _listeners[id(weight)]
            weight.__class__ = nn.Parameter
