"""The order of names with numbers in them."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TypeVar

Name = TypeVar("Name", bound=str | PurePath)


def natural_sorted(names: Iterable[Name], *, dictionary_order: bool = False) -> list[Name]:
    """Sort names so that 2.png comes before 10.png, in the same way on every system.

    Args:
        names: Strings or paths.
        dictionary_order: Ignore letter case, and put a number before any other character.
    """
    prefix = "\0" if dictionary_order else ""

    def key(name: Name) -> tuple[str, str]:
        text = str(name).casefold() if dictionary_order else str(name)
        return re.sub(r"\d+", lambda number: f"{prefix}{int(number[0]):020}", text), str(name)

    return sorted(names, key=key)
