"""Keep rows on the disk as Arrow files, so that they need not fit in memory or be made again."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import datasets
import pyarrow
from filelock import FileLock

from trainlib.data.hashing import hash_files
from trainlib.errors import UserError
from trainlib.readers import tables
from trainlib.readers.files import hash_facts

Item = TypeVar("Item", bound=Any)
Row = dict[str, Any]

_BATCH_SIZE = 2**18  # In characters or tokens.
_ITEM_SIZE = 64  # What an item counts for besides its length, so that short ones fill a batch too.


def batched(items: Iterable[Item], key: int | str) -> Iterator[list[Item]]:
    """Yield the items in lists that hold about the same length of text or tokens under `key`."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if size >= _BATCH_SIZE:
            yield batch
            batch = []
            size = 0
        batch.append(item)
        size += len(item[key] or "") + _ITEM_SIZE
    if batch:
        yield batch


def cached(rows: Iterator[Row], schema: pyarrow.Schema, key: tuple[Any, ...]) -> datasets.Dataset:
    """Return the rows as a dataset. They are read only if the cache has no undamaged copy.

    Args:
        rows: A generator, so that nothing is done until it is read.
        schema: The columns, of which the first holds the text or the tokens. A row may lack others.
        key: All that the rows depend on, except this code. It starts with the checksum of their
            file, or with None to keep them in memory.
    """
    if key[0] is None:
        return datasets.Dataset(pyarrow.Table.from_pylist(list(rows), schema))
    code = hash_files(*sorted(Path(__file__).parent.glob("*.py")), tables.__file__)
    file = Path(datasets.config.HF_DATASETS_CACHE, "trainlib", hash_facts(code, key), "rows.arrow")
    try:
        with FileLock(file.with_suffix(".lock")):
            # An empty file that is named after the checksum marks the rows as complete.
            if not (file.exists() and file.with_name(hash_files(file)).exists()):
                file.unlink(missing_ok=True)  # Another process may have it mapped.
                with pyarrow.ipc.new_stream(str(file), schema) as writer:
                    for batch in batched(rows, schema.names[0]):
                        writer.write(pyarrow.Table.from_pylist(batch, schema))
                file.with_name(hash_files(file)).touch()
            return datasets.Dataset.from_file(str(file))
    except OSError as error:
        raise UserError(
            f"Cannot write the cache in {file.parent}: {error}. Make room there, or choose another "
            "folder with HF_HOME or HF_DATASETS_CACHE."
        ) from None
