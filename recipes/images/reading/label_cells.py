"""Warn of cells in a label column that are probably not the name of one class."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

log = logging.getLogger("trainlib")

# What R, pandas, SQL, spreadsheets and people write where there is no value.
_NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|null|\\n|#(value|ref|div/0)!|#name\?)|None|[-?]+|\[\]")
_LIST_SIGNS = r"[,;|]"
_ANY_SIGNS = r"\sand\s|[,;|/+&\s]"  # These also occur in the names of single classes.


def warn_of_odd_labels(labels: Iterable[str | None]) -> None:
    counts = Counter(label for label in labels if label is not None)
    if blanks := [label for label in counts if _NO_VALUE.fullmatch(label)]:
        log.warning(
            f"{_count(blanks, counts)} may mean 'no label', and is trained as a class. If it is "
            "none, empty those cells and set --data.skip_bad true."
        )
    if lists := _lists(list(counts)):
        log.warning(
            f"{_count(lists, counts)} seems to hold several labels. This recipe gives each image "
            "one class, so every combination is trained as a class of its own."
        )


def _count(labels: list[str], counts: Counter[str]) -> str:
    examples = ", ".join(map(repr, labels[:3])) + (", ..." if len(labels) > 3 else "")
    return f"The label cell of {sum(counts[label] for label in labels)} image(s) ({examples})"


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
