"""Class names and split names as people write them, with their typos."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain

_SPLITS = {
    "train": ("train", "training", "trn"),
    "val": ("val", "valid", "validation", "validate", "dev", "eval"),
    "test": ("test", "testing", "t10k"),
}
# What R, pandas, SQL, spreadsheets and people write where there is no value.
NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|null|\\n|#[a-z/0]+[!?])|None|[-?]+|\[\]")
_LIST_SIGNS = r"[,;|]"
_ANY_SIGNS = r"\sand\s|[,;|/+&\s]"  # These also occur in the names of single classes.


def odd_labels(labels: Iterable[str | None], *, are_cells: bool) -> dict[str, str]:
    """Return the labels that are probably no classes, each with the reason.

    Only a table's cells can be lists or stand for no label. A folder's name can only be misspelt.
    """
    counts = Counter(label for label in labels if label is not None)
    odd = {}
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        usual = spellings.setdefault(_plain(label), label)
        if usual != label:
            odd[label] = f"looks like another spelling of '{usual}'"
    if are_cells:
        odd |= dict.fromkeys(_lists(list(counts)), "seems to hold several labels")
        odd |= dict.fromkeys(filter(NO_VALUE.fullmatch, counts), "stands for no label")
    if "+" in counts:  # Then "-" is a class, and no missing value.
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
    """Return the labels that are made of others, unlike "hot dog" or "tench, Tinca tinca"."""
    items = {label: _parts(label, _LIST_SIGNS) for label in labels}
    words = {label: _parts(label, _ANY_SIGNS) for label in labels}
    alone = {item for parts in items.values() if len(parts) == 1 for item in parts}
    uses = Counter(item for parts in items.values() for item in parts)

    def is_list(label: str) -> bool:
        if len(parts := items[label]) > 1:
            return bool(parts & alone) or all(uses[item] > 1 for item in parts)
        return len(words[label]) > 1 and words[label] <= alone

    return [label for label in labels if is_list(label)]


@lru_cache  # A table asks for each of its rows.
def split_named(name: str) -> str | None:
    """Return the split that a name means: "val" for Valid or val2017, and None for test_tube."""
    fillers = ("", "set", "data", "images", "imgs", "split", "seg", "labels", "list")
    name = unicodedata.normalize("NFKC", name)
    words = [
        word
        for word in re.split(r"[\W_]+", re.sub(r"\d+$", "", name.lower()))
        if word not in fillers
    ]
    word = words[0].removesuffix("set") if len(words) == 1 else None
    return next((split for split, names in _SPLITS.items() if word in names), None)


def split_mentioned(name: str) -> str | None:
    """Return the last split that a path names, as "test" in data/test-00000-of-00002.parquet."""
    words = reversed(re.split(r"[\W_]+", name))
    return next(filter(None, map(split_named, words)), None)


def is_misspelt_split(name: str) -> bool:
    """True for trian, tr or NA, and False for a split of the user's own, such as test_night."""
    usual = list(chain(*_SPLITS.values()))
    word = name.lower()
    if word == "all" or split_mentioned(word):
        return False
    similar = [each for each in usual if len(word) <= len(each) + 1]
    is_cut = any(each.startswith(word) for each in usual)
    return is_cut or bool(NO_VALUE.fullmatch(name) or get_close_matches(word, similar, cutoff=0.66))


def clean(text: str) -> str:
    """One spelling for an accented letter: macOS stores it as two characters."""
    return unicodedata.normalize("NFC", text).strip()
