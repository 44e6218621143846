"""Learn of a write to a weight just before it happens, so that no copy is needed until then.

Validation must undo every write, such as loralib's merge into the frozen weight in `eval()`, but
must not copy a large frozen base that is only read.

Why this swaps a parameter's `__class__`: torch has no hook that runs before a write. A tensor's
version counter tells of it too late, and misses writes through `.data`. A `TorchFunctionMode` would
slow every operation, and not only those on these weights. To put another object in the parameter's
place would miss the references to the old one. torch's copy-on-write clone copies on the device as
soon as anything asks for the address, as compiled kernels do, and it refuses a mapped file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib.internals.dynamo import has_compiled_anything
from trainlib.internals.tensors import call_without_subclasses, shares_memory

# By the id of a weight. A weight has several callbacks while `watching` blocks are nested.
_callbacks: dict[int, list[Callable[[], None]]] = {}


@contextmanager
def watching(weight: Tensor, before_write: Callable[[], None]) -> Iterator[None]:
    """Call `before_write` whenever an operation inside this block may write to the parameter."""
    callbacks = _callbacks.setdefault(id(weight), [])
    callbacks.append(before_write)
    weight.__class__ = Watched
    try:
        yield
    finally:
        callbacks.remove(before_write)
        if not callbacks:
            del _callbacks[id(weight)]
            weight.__class__ = nn.Parameter


class Watched(nn.Parameter):
    """The class of a parameter inside `watching`, which sees each torch operation on it.

    To take a view, such as `.data`, counts as a write, since the view can be written to unseen.
    But a mixture of experts slices and transposes its weights, and `state_dict` detaches them, so
    those views are watched in turn.
    """

    def __new__(cls, *arguments: Any) -> Any:
        """Return a plain parameter, so that a deep copy is not watched."""
        return nn.Parameter(*arguments)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type[Tensor]],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run the operation, and call the callbacks of the weights that it writes to or views."""
        kwargs = kwargs or {}
        # Most operations on a base are its linear layers, which neither write nor give a view.
        only_reads = function is F.linear and types == (Watched,) and not kwargs
        if only_reads or torch.compiler.is_compiling():
            return call_without_subclasses(function, *args, **kwargs)
        name = function.__name__
        weights = _find((Watched, _View), (*args, *kwargs.values()))
        if _may_write(name, kwargs):
            for weight in weights:
                _notify(weight)

        other_types = [each for each in types if each not in (Watched, _View, Tensor)]
        if other_types:  # An input of another tensor subclass decides the result's class.
            result = other_types[0].__torch_function__(function, other_types, args, kwargs)
        else:
            result = call_without_subclasses(function, *args, **kwargs)

        if weights and _is_view_to_watch(name, weights[0], result):
            result.__class__ = _View
            vars(result)["weight"] = weights[0]
            return result
        for output in _find((Tensor,), [result]):
            for weight in weights:
                if shares_memory(weight, output):
                    _notify(weight)
        return result


class _View(Tensor):
    """A view of the watched `weight`. Its copies are plain tensors."""

    weight: Tensor
    __torch_function__ = vars(Watched)["__torch_function__"]

    def _as_plain(self) -> Tensor:
        plain: Tensor = call_without_subclasses(Tensor.detach, self)
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain

    def __deepcopy__(self, _: object) -> Tensor:
        return deepcopy(self._as_plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain().__reduce_ex__(protocol)

    def __format__(self, form: str) -> str:
        return format(self._as_plain(), form)


def _find(classes: tuple[type[Tensor], ...], values: Iterable[object]) -> list[Tensor]:
    """Return the values of exactly these classes, also from lists and tuples, as torch nests them.

    It runs twice for each operation, and the general `leaves` would take as long as a small layer.
    """
    found: list[Any] = []
    for value in values:
        if type(value) in classes:
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _find(classes, value)
    return found


def _is_view_to_watch(name: str, weight: Tensor, result: object) -> bool:
    """Return whether an operation has given a view of the two kinds that `Watched` follows."""
    if name != "detach" and not (name in ("__getitem__", "transpose") and _is_of_experts(weight)):
        return False
    # Compiled code does not take a subclass of Tensor.
    return type(result) is Tensor and shares_memory(weight, result) and not has_compiled_anything()


def _is_of_experts(weight: Tensor) -> bool:
    return type(weight) is _View or call_without_subclasses(Tensor.dim, weight) == 3


def _may_write(name: str, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a torch function of this name may write to its arguments.

    Examples: `mul_`, `add(out=)`, `embedding(max_norm=)`, `__iadd__`, `__setitem__` and `numpy`.
    """
    is_in_place = name.endswith("_") and not name.endswith("__")
    has_write_option = "out" in kwargs or kwargs.get("inplace") or kwargs.get("max_norm")
    return bool(is_in_place or has_write_option or name.startswith(("__i", "__set", "numpy")))


def _notify(weight: Tensor) -> None:
    while isinstance(weight, _View):
        weight = weight.weight
    for callback in _callbacks.get(id(weight), ()):  # A view may outlive the watch.
        callback()
