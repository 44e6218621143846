"""What epoch hooks set on a dataset. They fire once, so a resume must set it again."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from trainlib.data.attributes import MOST_MEMBERS, AttributePath, dotted, members, walk

log = logging.getLogger("trainlib")

_DEPTH, _ABSENT = 5, object()


class Changes:
    """The latest value of each attribute that was set while it was `noting`."""

    def __init__(self) -> None:
        self.values: dict[AttributePath, Any] = {}
        self._has_warned = False

    @contextmanager
    def noting(self, roots: dict[str, Any]) -> Iterator[None]:
        before = dict(walk(roots, _DEPTH))
        yield
        replaced: list[AttributePath] = []
        for path, value in walk(roots, _DEPTH):
            old = before.get(path, _ABSENT)
            if value is old or (_is_setting(old) and _is_setting(value) and old == value):
                continue
            if any(path[: len(outer)] == outer for outer in replaced):
                continue
            replaced.append(path)
            if _is_setting(value) and _can_set(_owner(roots, path), path[-1]):
                self.values.pop(path, None)  # So that they are applied in their order.
                self.values[path] = deepcopy(value)
            elif not self._has_warned:
                self._has_warned = True
                log.warning(
                    f"A hook has replaced {dotted(path)}, which no checkpoint holds, so a resumed "
                    "run would differ. Switch it by a flag, or set it in on_run_before too."
                )

    def apply(self, roots: dict[str, Any], values: dict[AttributePath, Any]) -> None:
        self.values = dict(values)
        for path, value in values.items():
            if _can_set(owner := _owner(roots, path), path[-1]):
                table: Any = owner if isinstance(owner, dict | list) else vars(owner)
                table[path[-1]] = deepcopy(value)


def _is_setting(value: Any) -> bool:
    """Whether it is a number, a text or the like, or a short list of those."""
    if type(value) in (list, tuple):
        return len(value) <= MOST_MEMBERS and all(map(_is_setting, value))
    return type(value) in (bool, int, float, str, type(None))


def _owner(roots: dict[str, Any], path: AttributePath) -> Any:
    owner: Any = roots
    for key in path[:-1]:
        owner = members(owner).get(key)
    return owner


def _can_set(owner: Any, key: Any) -> bool:
    if isinstance(owner, list):
        return key in range(len(owner))
    is_object = hasattr(owner, "__dict__") and not inspect.isfunction(owner)
    return type(key) in (str, int) and (is_object or isinstance(owner, dict))
