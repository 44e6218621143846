"""Notice other data without a `content_hash`, by a few samples and the files that are named."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from trainlib.checkpoint.weight_files import weight_paths
from trainlib.config.fields import flatten
from trainlib.config.schema import Config
from trainlib.data.fetching import Fetcher, Task, fetch_all, is_stream
from trainlib.data.hashing import hash_files
from trainlib.distributed.collectives import gather
from trainlib.errors import RunError, UserError, name_some
from trainlib.run.folder import as_list, is_a_path
from trainlib.run.sample_summary import Block, checksum, differing_fields, summarize
from trainlib.run.summary import Record
from trainlib.seeding import CPU, keeping_generators

CAUSES = (
    "Either the data or the code that reads them were edited, or build_data gives other data each "
    "time. The cause may be the order of a set or of os.listdir (sort them), a shuffle "
    "or a generator with no seed, or splitting by rank, which trainlib does itself."
)
_BLOCKS = 4
_BLOCK_SIZE = 8  # Samples.
_MAX_FILES = 200  # For each setting.
_MAX_BYTES = 2**27
_IS_WRITTEN_TO = re.compile(r"cache|(^|[._])(te?mp|scratch|logs?|out|output)($|_)")

ReadBlocks = Callable[[], list[Block]]


@dataclass
class Fingerprint:
    """Summaries of a few samples and files. Only what two fingerprints both have is compared.

    Attributes:
        samples: The summaries of each split's samples. A run stores only these and `files`.
        files: The checksum of each file's content, by the words that name it in a message.
        readers: For each split that is not a stream, a function that summarizes it again.
        streams: The splits that are streams, and so are left to `compare_stream`.
        compared: The keys of `samples` that `compare_stream` has compared in this launch.
    """

    samples: dict[str, list[Block]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    readers: dict[str, ReadBlocks] = field(default_factory=dict)
    streams: set[str] = field(default_factory=set)
    compared: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, cfg: Config, data: Mapping[str, Any]) -> "Fingerprint":
        """Read the fingerprint on all processes, and raise if they have different data.

        No stream is read here, since that could use up its items: see `compare_stream`.
        """
        found = cls()
        unhashed = {k: v for k, v in data.items() if getattr(v, "content_hash", None) is None}
        for split, dataset in unhashed.items():
            if is_stream(dataset):
                found.streams.add(split)
            else:
                found.readers[split] = partial(_read_blocks, dataset, cfg.train.num_workers)
                found.samples[split] = found.readers[split]()
        for name, file in _named_files(cfg) if unhashed else ():
            found.files[name] = _hash_file(file)
        if cfg.init_from and cfg.mode == "train":
            with suppress(UserError, RunError):  # A resume does without weights that are gone.
                found.files["of init_from"] = hash_files(*weight_paths(cfg.init_from))
        _refuse_differences_between_processes(found.differences(gather(found.to_text())[0]))
        return found

    def to_text(self) -> str:
        """Return what a run stores. Of a file's name, that has only a checksum."""
        files = {checksum(repr(name)): content for name, content in self.files.items()}
        return json.dumps([self.samples, files], separators=(",", ":"))

    def differences(self, stored: str | None) -> dict[str, str]:
        """Return what differs from a stored `to_text`, under "file NAME" and "samples of SPLIT"."""
        samples, files = json.loads(stored or "[{}, {}]")
        found = {}
        for name, content in self.files.items():
            if files.get(checksum(repr(name)), content) != content:
                found[f"file {name}"] = f"the file {name}"
        for split, read_again in self.readers.items():
            found |= _compare(split, self.samples[split], samples.get(split, []), read_again)
        return found

    def expect_streams(self, record: Record) -> None:
        """Take over what an earlier launch has read of the streams, for `compare_stream`."""
        self.samples = json.loads(record.get("fingerprint", "[{}]"))[0] | self.samples

    def compare_stream(
        self, split: str, purpose: str, epoch: int, items: list[Any], read_again: Callable[[], Any]
    ) -> dict[str, str]:
        """Record the first items of a pass over a stream. Call it on all processes.

        At a launch's first pass for each `purpose`, such as "train" or "eval", it also compares
        them. It raises if they differ from those of process 0, and returns how they differ from
        those of `expect_streams`. `read_again` reads the same items from a copy of the stream.
        """

        def summarize_items(read: Callable[[], list[Any]]) -> list[Block]:
            # The label keeps the items of different passes or batch sizes from being compared.
            with suppress(Exception):  # The stream may not be copyable.
                first = read()[:_BLOCK_SIZE]
                label = f"of the first {len(first)} in pass {epoch + 1}"
                return [{f"{name} {label}": value for name, value in summarize(first).items()}]
            return []

        if split not in self.streams:
            return {}
        key = f"{split}, read to {purpose}"
        blocks = summarize_items(items.copy)
        if key not in self.compared:
            self.compared.add(key)
            again = partial(summarize_items, read_again)
            _refuse_differences_between_processes(_compare(split, blocks, gather(blocks)[0], again))
            # All processes take the result of process 0, so that they stop together.
            if changes := gather(_compare(split, blocks, self.samples.get(key, []), again))[0]:
                return changes
        self.samples[key] = blocks
        return {}


def _compare(
    split: str, blocks: list[Block], expected: list[Block], read_again: ReadBlocks
) -> dict[str, str]:
    """Describe the fields that differ, except those that differ at each read, as a UUID does.

    A second read tells the two kinds apart. If that fails, no field counts as different.
    """
    fields = differing_fields(blocks, expected)
    if fields:
        again = read_again()
        fields = (fields - differing_fields(blocks, again)) if again else set()
    where = name_some(f"sample{name}" for name in sorted(fields))
    return {f"samples of {split}": f"the samples of '{split}', in {where}"} if fields else {}


def _refuse_differences_between_processes(differences: dict[str, str]) -> None:
    """Raise on all processes if any of them has found that it differs from process 0."""
    for which in filter(None, gather(name_some(differences.values()))):
        raise UserError(f"The processes have different data: {which}. {CAUSES}")


def _read_blocks(dataset: Any, workers: int) -> list[Block]:
    """Read samples from all over a dataset as the run does: in a worker, if it has workers."""
    fetcher = Fetcher(dataset, summarize, CPU, None, counts=False)
    with suppress(Exception), keeping_generators(CPU):  # It may need what a hook has yet to set.
        spread = np.linspace(0, len(dataset) - 1, _BLOCKS * _BLOCK_SIZE).astype(int).tolist()
        tasks: list[Task] = [(spread[number::_BLOCKS], number, {}) for number in range(_BLOCKS)]
        return [block for block, _ in fetch_all(fetcher, tasks, min(workers, 1), CPU)]
    return []


def _named_files(cfg: Config) -> Iterator[tuple[str, Path]]:
    """Yield the files that the `data` settings name or contain, each with a name for messages."""
    # A folder that holds the project or the runs holds much more than data.
    not_data = [Path.cwd(), Path(cfg.output_dir or "runs").expanduser().resolve()]
    for key, value in flatten(cfg.data, "data.").items():
        for number, text in enumerate(as_list(value)):
            if not is_a_path(text) or _IS_WRITTEN_TO.search(key):
                continue
            path = Path(text).expanduser().resolve()
            if any(folder.is_relative_to(path) for folder in not_data):
                continue
            setting = f"{key}[{number}]" if isinstance(value, list) else key
            total_bytes = 0
            for file in islice(_files_below(path), _MAX_FILES):
                stat = file.stat()
                # What this launch has written itself is taken for a cache.
                if total_bytes < _MAX_BYTES and stat.st_mtime < cfg.source.began:
                    total_bytes += stat.st_size
                    name = "" if file == path else f"{file.relative_to(path).as_posix()} "
                    yield f"{name}of {setting}", file


def _files_below(path: Path) -> Iterator[Path]:
    """Yield the path if it is a file, or else the data files below it, in a fixed order."""
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name[0] not in "._")
        files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (file for file in files if file.suffix != ".py" and file.is_file())


def _hash_file(file: Path) -> str:
    """Return a file's checksum, or its size if it is large or cannot be read."""
    with suppress(UserError):
        if file.stat().st_size <= _MAX_BYTES:
            return hash_files(file)[:8]
    return str(file.stat().st_size)
