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
_SCALARS = (bool, int, float, str, type(None))


class Changes:
    """The latest value of each attribute that was set while it was `noting`."""

    def __init__(self) -> None:
        self.values: dict[AttributePath, Any] = {}
        self._has_warned = False

    @contextmanager
    def noting(self, roots: dict[str, Any]) -> Iterator[None]:
        # Settings are copied, since a hook may change a list of them in place.
        before = {path: deepcopy(v) if _is_setting(v) else v for path, v in walk(roots, _DEPTH)}
        yield
        after = dict(walk(roots, _DEPTH))
        replaced: list[AttributePath] = []
        for path in after | before:
            old, new = before.get(path, _ABSENT), after.get(path, _ABSENT)
            is_same = new is old or (_is_setting(old) and _is_setting(new) and old == new)
            if not is_same and not any(path[: len(outer)] == outer for outer in replaced):
                replaced.append(path)
                self._note(path, new, can_set=_can_set(_owner(roots, path), path[-1]))

    def _note(self, path: AttributePath, value: Any, *, can_set: bool) -> None:
        if can_set and _is_setting(value):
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
        return len(value) <= MOST_MEMBERS and all(type(item) in _SCALARS for item in value)
    return type(value) in _SCALARS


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
