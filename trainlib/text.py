"""Open a text file in the encoding that it was saved in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from trainlib.errors import UserError

log = logging.getLogger("trainlib")

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_BLOCK = 2**20


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open a file of UTF-8, UTF-16 or, with a warning, Windows-1252. It need not fit in memory."""
    file = Path(path)
    sample = _sample(file)
    found = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False
    )
    encoding, errors = found["encoding"] or "utf-8", "strict"
    if encoding == "cp1252":
        log.warning(f"{file} is not UTF-8: reading it as Windows-1252. Check its accented letters.")
        errors = "replace"  # Five bytes have no letter there.
    try:
        with file.open(encoding=encoding, errors=errors) as stream:
            yield stream
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")[-30:]
        raise UserError(
            f"{file} is not text in {encoding} after {before!r}. If it is compressed, unpack it; "
            "otherwise save it again as UTF-8."
        ) from None


def _sample(file: Path) -> bytes:
    """A large file may be plain ASCII for long, and that tells no encoding from another."""
    with file.open("rb") as stream:
        first = block = stream.read(_BLOCK)
        while block and block.isascii():
            block = stream.read(_BLOCK)
        return block + stream.read(_BLOCK) if block else first
