"""Open a text file in the encoding that it was saved in."""

import codecs
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from trainlib.errors import UserError

log = logging.getLogger("trainlib")

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLOCK = 2**20
_FAULT = "\udfff"  # It stands for bytes that cannot be decoded. No text has it, unlike U+FFFD.
codecs.register_error("trainlib.mark", lambda error: (_FAULT, error.end))


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open a text file for reading, in a `with` block. It need not fit in memory.

    Reading a damaged place, such as half a character, raises a `UserError` that names it.

    Args:
        path: A file in UTF-8, in UTF-16 or, with a warning, in Windows-1252.
    """
    file = Path(path)
    sample = _sample(file)
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding, errors = found["encoding"] or "utf-8", "strict"
    if encoding == "cp1252" and _is_mostly_utf_8(file):
        encoding = "utf-8"
    if encoding == "cp1252":
        log.warning(
            f"{file} is not UTF-8 {_first_fault(file, 'utf-8')}: reading it as Windows-1252. "
            "Check its accented letters."
        )
        errors = "replace"  # Five bytes have no letter there.
    try:
        with file.open(encoding=encoding, errors=errors) as stream:
            yield stream
    except UnicodeDecodeError:
        raise UserError(
            f"{file} is not text in {encoding} {_first_fault(file, encoding)}. If it was cut "
            "inside a character, mend that place. If it is compressed, unpack it. Otherwise save "
            "it again as UTF-8."
        ) from None


def _sample(file: Path) -> bytes:
    """A large file may be plain ASCII for long, and that tells no encoding from another."""
    with file.open("rb") as stream:
        first = block = stream.read(_BLOCK)
        while block and block.isascii():
            block = stream.read(_BLOCK)
        return block + stream.read(_BLOCK) if block else first


def _marked_blocks(file: Path, encoding: str) -> Iterator[str]:
    with file.open(encoding=encoding, errors="trainlib.mark") as stream:
        while block := stream.read(_BLOCK):
            yield block


def _is_mostly_utf_8(file: Path) -> bool:
    """chardet rules UTF-8 out for one bad byte, and nearly any bytes are valid Windows-1252.

    But the accents of real Windows-1252 seldom form a character of UTF-8.
    """
    characters = faults = 0
    for block in _marked_blocks(file, "utf-8"):
        if not block.isascii():
            characters += len(block) - len(block.encode("ascii", "ignore")) - block.count(_FAULT)
            faults += len(re.findall(f"{_FAULT}+", block))
    return characters >= faults


def _first_fault(file: Path, encoding: str) -> str:
    line, before = 1, ""
    for block in _marked_blocks(file, encoding):
        text, fault, _ = block.partition(_FAULT)
        line += text.count("\n")
        before = (before + text)[-30:]
        if fault:
            break
    return f"in line {line}, after {before!r}" if before else "in line 1, at its first byte"
