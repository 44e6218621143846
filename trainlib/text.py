"""Open a text file that is in UTF-8 or UTF-16."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trainlib.errors import UserError

_FAULT = "\udfff"  # It stands for bytes that cannot be decoded. No text has it, unlike U+FFFD.
codecs.register_error("trainlib.mark", lambda error: (_FAULT, error.end))


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open a text file for reading, in a `with` block. It need not fit in memory.

    Args:
        path: A file in UTF-8 or UTF-16. Other bytes raise a `UserError` that names their line.
    """
    file = Path(path)
    with file.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with file.open(encoding=encoding) as stream:
            yield stream
    except UnicodeDecodeError:
        with file.open(encoding=encoding, errors="trainlib.mark") as stream:
            for number, line in enumerate(stream, 1):
                if _FAULT in line:
                    raise UserError(
                        f"{file}, line {number} is not text in {encoding}. Save it again as UTF-8. "
                        "If it is compressed, unpack it. If a character was cut, mend that place."
                    ) from None
        raise
