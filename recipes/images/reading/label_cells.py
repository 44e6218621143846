"""Find the labels that are probably not the name of one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from .listing import NO_VALUE

_LIST_SIGNS = r"[,;|]"
_ANY_SIGNS = r"\sand\s|[,;|/+&\s]"  # These also occur in the names of single classes.


def odd_labels(labels: Iterable[str | None], *, are_cells: bool) -> dict[str, str]:
    """What is wrong with each. A folder's name can only be another spelling of a class."""
    counts = Counter(label for label in labels if label is not None)
    odd, spellings = {}, dict[str, str]()
    for label, _ in counts.most_common():
        if (usual := spellings.setdefault(_plain(label), label)) != label:
            odd[label] = f"looks like another spelling of '{usual}'"
    if are_cells:
        odd |= dict.fromkeys(_lists(list(counts)), "seems to hold several labels")
        odd |= dict.fromkeys(filter(NO_VALUE.fullmatch, counts), "stands for no label")
    if "+" in counts:
        odd.pop("-", None)
    return odd


def _plain(label: str) -> str:
    if len(label) == 1:  # In character recognition, a and A are two classes.
        return label
    return re.sub(r"(?<=\d)\.0+$|[.,;]+$", "", unicodedata.normalize("NFKC", label).casefold())


def _parts(label: str, signs: str) -> frozenset[str]:
    parts = (part.strip("[](){}'\" ") for part in re.split(signs, label.casefold()))
    return frozenset(filter(None, parts))


def _lists(labels: list[str]) -> list[str]:
    """The labels that are made of others, unlike "hot dog" or "tench, Tinca tinca"."""
    items = {label: _parts(label, _LIST_SIGNS) for label in labels}
    words = {label: _parts(label, _ANY_SIGNS) for label in labels}
    alone = {item for parts in items.values() if len(parts) == 1 for item in parts}
    uses = Counter(item for parts in items.values() for item in parts)

    def is_list(label: str) -> bool:
        if len(parts := items[label]) > 1:
            return bool(parts & alone) or all(uses[item] > 1 for item in parts)
        return len(words[label]) > 1 and words[label] <= alone

    return [label for label in labels if is_list(label)]
