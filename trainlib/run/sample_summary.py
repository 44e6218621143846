"""A few numbers and checksums that stand for some samples of a dataset."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import torch

from trainlib.data.attributes import members

_TOLERANCE = 1e-3  # Machines differ in their rounding, and in how they decode a JPEG.
_LOOKS_LIKE_A_PATH = re.compile(r"/.*|\S*/\S*")

Block = dict[str, Any]  # For each field of some samples, a checksum or two means.


def differing_fields(ours: list[Block], theirs: list[Block]) -> set[str]:
    """Return the names of the fields that both sides have, and that differ in some block."""
    names = set()
    for one, other in zip(ours, theirs, strict=False):
        names |= {name for name in one if _differ(one[name], other.get(name, one[name]))}
    return names


def summarize(samples: Any) -> Block:
    """Return a short value for each field of the samples, by which to compare them later.

    Integers and text get a checksum. Floats and pixels are compared with a tolerance, so they get
    two numbers: their mean, weighted by position, and their mean absolute value.
    """
    columns: dict[str, list[Any]] = defaultdict(list)
    for sample in samples if isinstance(samples, list) else [samples]:
        for name, value in _fields(sample, "", 5):
            columns[name].append(value)
    block: Block = {}
    for name, values in islice(columns.items(), 32):
        if all(map(_is_rounded, values)):
            # About 2**16 numbers of each. An odd stride does not keep to one channel of an image.
            thinned = np.concatenate([v.flat[:: v.size // 2**16 | 1] for v in values])
            numbers = np.nan_to_num(thinned.astype(float), posinf=0, neginf=0)
            weighted = numbers * np.linspace(0, 2, len(numbers))  # So that their order counts.
            block[name] = [float(f"{each.mean():.6g}") for each in (weighted, abs(numbers))]
        else:
            block[name] = checksum(*(v if isinstance(v, str) else v.tobytes() for v in values))
    return block


def _is_rounded(value: Any) -> bool:
    """Return whether a field may differ a little between machines, as floats and pixels may."""
    if isinstance(value, str):
        return False
    return bool(value.dtype.kind == "f" or (value.dtype == np.uint8 and value.ndim > 1))


def _is_array(value: Any) -> bool:
    """Return whether a value counts as one array: a number, tensor, image or list of numbers."""
    if isinstance(value, list | tuple):
        return len(value) > 8 and all(isinstance(each, Number) for each in value)
    return isinstance(value, Number | torch.Tensor) or hasattr(value, "__array_interface__")


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield a sample's texts and arrays down to this depth, each with a name such as `['y'][0]`.

    Texts that look like paths are left out, since data may move.
    """
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.layout != torch.strided:  # A GPU draws other numbers.
            return
        value = (value.float() if value.is_floating_point() else value).detach()
    if isinstance(value, str | bytes):
        if not _LOOKS_LIKE_A_PATH.fullmatch(str(value)):
            yield name, repr(value)
    elif _is_array(value):
        if (array := np.asarray(value)).size and array.dtype.kind in "biufU":
            yield name, array
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):  # From the eighth on, they share one name.
            yield from _fields(item, f"{name}[{min(index, 7)}]", depth - 1)
    elif depth:
        entries = value if isinstance(value, Mapping) else members(value)
        for key in sorted(entries, key=str):
            yield from _fields(entries[key], f"{name}[{key!r}]", depth - 1)


def _differ(ours: Any, theirs: Any) -> bool:
    """Compare two checksums exactly, or two pairs of means relative to the mean magnitude."""
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return bool(ours != theirs)
    return not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * ours[1])


def checksum(*parts: str | bytes) -> str:
    content = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return f"{zlib.crc32(content):08x}"
