"""Notice other data without a `content_hash`, by a few samples and the files that are named."""

import copy
import json
import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from numbers import Number
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from trainlib.config.fields import flatten
from trainlib.config.schema import Config
from trainlib.data.attributes import members
from trainlib.data.build import build_loader, is_stream
from trainlib.data.hashing import hash_files
from trainlib.data.loader import Fetcher
from trainlib.distributed.collectives import gather
from trainlib.distributed.forking import in_a_fork
from trainlib.errors import UserError, name_some
from trainlib.run.folder import is_a_path
from trainlib.seeding import CPU

CAUSES = (
    "Either the data or the code that reads them were edited, or build_data gives other data each "
    "time. That comes of the order of a set or of os.listdir (sort them), of a shuffle or a "
    "generator with no seed, or of splitting by rank, which trainlib does itself."
)
_BLOCKS, _BLOCK_SIZE, _SECONDS = 4, 8, 0.25
_MOST_FILES, _MOST_BYTES = 200, 2**27
_TOLERANCE = 1e-3  # Machines differ in their rounding, and in how they decode a JPEG.
_LOOKS_LIKE_A_PATH = re.compile(r"/.*|\S*/\S*")
_IS_WRITTEN_TO = re.compile(r"cache|(^|[._])(te?mp|scratch|logs?|out|output)($|_)")
_ONE_PROCESS: Any = SimpleNamespace(num_processes=1, process_index=0, device=CPU)

Block = dict[str, Any]  # For each field of some samples, a checksum or two means.


@dataclass
class Fingerprint:
    """Only what two fingerprints both have is compared."""

    samples: dict[str, list[Block]] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # By a checksum of their names.
    names: dict[str, str] = field(default_factory=dict)  # Those names. They are not stored.

    @classmethod
    def of(cls, cfg: Config, data: Mapping[str, Any]) -> "Fingerprint":
        """Call it on all processes. It raises if they have different data."""
        unhashed = {k: v for k, v in data.items() if getattr(v, "content_hash", None) is None}
        found = cls()
        if unhashed:
            found.samples = in_a_fork(partial(_sample_all, unhashed)) or {}
            for name, file in _named_files(cfg):
                key = _checksum(repr(name))
                found.files[key], found.names[key] = _hash_file(file), name
        differences = found.differences(gather(found.to_text())[0])
        for which in filter(None, gather(name_some(differences.values()))):
            raise UserError(f"The processes have different data: {which}. {CAUSES}")
        return found

    def to_text(self) -> str:
        return json.dumps([self.samples, self.files], separators=(",", ":"))

    def differences(self, stored: str | None) -> dict[str, str]:
        """Under the keys "file NAME" and "samples of SPLIT", what differs from that `to_text`."""
        samples, files = json.loads(stored or "[{}, {}]")
        edited = [self.names[k] for k, now in self.files.items() if files.get(k, now) != now]
        found = {f"file {name}": f"the file {name}" for name in edited}
        for split in sorted(self.samples.keys() & samples.keys()):
            pairs = zip(self.samples[split], samples[split], strict=False)
            fields = {k for a, b in pairs for k in a.keys() & b.keys() if _differ(a[k], b[k])}
            if fields:
                where = name_some(f"sample{name}" for name in sorted(fields))
                found[f"samples of {split}"] = f"the samples of '{split}', in {where}"
        return found


def _sample_all(data: Mapping[str, Any]) -> dict[str, list[Block]]:
    """Slow data get fewer samples, and the splits other than `train` may then get none."""
    samples, deadline = {}, time.monotonic() + 4 * _SECONDS
    for split in sorted(data, key=lambda split: split != "train"):
        if time.monotonic() < deadline:
            samples[split] = _sample(data[split])
    return samples


def _sample(dataset: Any) -> list[Block]:
    """Each block is read twice, and what even that does not repeat is left out."""
    blocks, deadline = [], time.monotonic() + _SECONDS
    with suppress(Exception):  # It may need what the training has yet to set, or not be copyable.
        for first, second in zip(_blocks(dataset), _blocks(dataset), strict=True):
            blocks.append({k: v for k, v in first.items() if not _differ(v, second.get(k))})
            if time.monotonic() > deadline:
                break
    return blocks


def _blocks(dataset: Any) -> Iterator[Block]:
    if is_stream(dataset):  # One that cannot be copied may have a source that is read only once.
        options: Any = {"batch_size": _BLOCK_SIZE, "collate_fn": _as_it_is, "seed": 0}
        loader = build_loader(copy.deepcopy(dataset), _ONE_PROCESS, **options)
        for batch in islice(loader.global_batches(purpose="eval"), _BLOCKS):
            yield _summarise(batch.micro_batches[0].data())
        return
    fetcher = Fetcher(dataset, _as_it_is, CPU, None, counts=False)
    spread = np.linspace(0, len(dataset) - 1, _BLOCKS * _BLOCK_SIZE).astype(int).tolist()
    for number in range(_BLOCKS):
        yield _summarise(fetcher[spread[number::_BLOCKS], number, {}][0]())


def _as_it_is(samples: Any) -> Any:
    """The loader takes a function for one item, and does not look inside."""
    return lambda: samples


def _summarise(samples: Any) -> Block:
    """Whole numbers and texts must agree exactly, and other numbers in their means."""
    columns: dict[str, list[Any]] = defaultdict(list)
    for sample in samples if isinstance(samples, list) else [samples]:
        for name, value in _fields(sample, "", 5):
            columns[name].append(value)
    block: Block = {}
    for name, values in islice(columns.items(), 32):
        if all(map(_is_rounded, values)):
            thinned = np.concatenate([v.flat[:: v.size // 2**16 | 1] for v in values])
            numbers = np.nan_to_num(thinned.astype(float), posinf=0, neginf=0)
            weighted = numbers * np.linspace(0, 2, len(numbers))
            block[name] = [float(f"{each.mean():.6g}") for each in (weighted, abs(numbers))]
        else:
            block[name] = _checksum(*(v if isinstance(v, str) else v.tobytes() for v in values))
    return block


def _is_rounded(value: Any) -> bool:
    if isinstance(value, str):
        return False
    return bool(value.dtype.kind == "f" or (value.dtype == np.uint8 and value.ndim > 1))


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 8 and all(isinstance(each, Number) for each in value)
    return isinstance(value, Number | torch.Tensor) or hasattr(value, "__array_interface__")


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """A sample's texts and arrays. Paths are left out, since data may move."""
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.layout != torch.strided:  # A GPU draws other numbers.
            return
        value = value.detach().float() if value.is_floating_point() else value.detach()
    if isinstance(value, str | bytes):
        if not _LOOKS_LIKE_A_PATH.fullmatch(str(value)):
            yield name, repr(value)
    elif _is_array(value):
        if (array := np.asarray(value)).size and array.dtype.kind in "biufU":
            yield name, array
    elif depth and isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _fields(item, f"{name}[{min(index, 7)}]", depth - 1)
    elif depth:
        entries = value if isinstance(value, Mapping) else members(value)
        for key in sorted(entries, key=str):
            yield from _fields(entries[key], f"{name}[{key!r}]", depth - 1)


def _differ(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return bool(ours != theirs)
    return not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * ours[1])


def _checksum(*parts: str | bytes) -> str:
    content = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return f"{zlib.crc32(content):08x}"


def _named_files(cfg: Config) -> Iterator[tuple[str, Path]]:
    """The files that the `data` settings name, and the first of those in a folder that they name.

    What this launch has written is taken for a cache. A folder that holds the project or the run
    holds much else.
    """
    others = [Path.cwd(), Path(cfg.output_dir or "runs").expanduser().resolve()]
    for key, value in flatten(cfg.data, "data.").items():
        for number, text in enumerate(value if isinstance(value, list) else [value]):
            if not is_a_path(text) or _IS_WRITTEN_TO.search(key):
                continue
            path = Path(text).expanduser().resolve()
            if any(other.is_relative_to(path) for other in others):
                continue
            title, size = f"{key}[{number}]" if isinstance(value, list) else key, 0
            for file in islice(_files_below(path), _MOST_FILES):
                if size < _MOST_BYTES and (facts := file.stat()).st_mtime < cfg.source.began:
                    size += facts.st_size
                    name = file.relative_to(path).as_posix()
                    yield f"of {title}" if file == path else f"{name} of {title}", file


def _files_below(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name[0] not in "._")
        files = (Path(folder, name) for name in sorted(names) if name[0] != ".")
        yield from (file for file in files if file.suffix != ".py" and file.is_file())


def _hash_file(file: Path) -> str:
    """A large one is known by its size."""
    with suppress(UserError):  # One that cannot be read is no data of this run.
        if file.stat().st_size <= _MOST_BYTES:
            return hash_files(file)[:8]
    return str(file.stat().st_size)
