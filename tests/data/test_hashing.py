import hashlib
import os
import shutil
from pathlib import Path

import pytest

import trainlib as tl
from trainlib.data import hashing


@pytest.fixture
def folder():
    for name, text in {"a/1.txt": "one", "a/2.txt": "two", "b/1.txt": "uno"}.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)
    return Path("data")


@pytest.fixture
def reads(monkeypatch):
    """The files that are read, with every file old enough to be remembered."""
    monkeypatch.setattr(hashing, "_SETTLED_NS", -1)
    seen, digest = [], hashing.hashlib.file_digest

    def spy(stream, kind):
        seen.append(Path(stream.name).name)
        return digest(stream, kind)

    monkeypatch.setattr(hashing.hashlib, "file_digest", spy)
    return seen


def test_place_times_and_hidden_files_do_not_count(folder):
    before = tl.hash_files(folder)
    shutil.copytree(folder, "elsewhere", copy_function=shutil.copy)
    Path("elsewhere/.DS_Store").write_text("x")
    Path("elsewhere/a/loop").symlink_to("..")
    assert tl.hash_files("elsewhere") == before
    assert tl.hash_files("data/a/1.txt") == tl.hash_files(shutil.copy("data/a/1.txt", "renamed"))


def test_content_names_and_order_count(folder):
    seen = {tl.hash_files(folder)}
    (folder / "a/1.txt").write_text("eno")
    seen.add(tl.hash_files(folder))
    (folder / "a/2.txt").rename(folder / "b/2.txt")
    seen.add(tl.hash_files(folder))
    seen.add(tl.hash_files("data/a/1.txt", "data/b/1.txt"))
    seen.add(tl.hash_files("data/b/1.txt", "data/a/1.txt"))
    assert len(seen) == 5


def test_only_changed_files_are_read_again(folder, reads):
    before = tl.hash_files(folder)
    assert len(reads) == 3
    assert tl.hash_files(folder) == before and len(reads) == 3

    file = folder / "a/2.txt"
    times = file.stat()
    while file.stat().st_ctime_ns == times.st_ctime_ns:  # Until the system's clock has ticked.
        file.write_text("owt")
        os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))  # As `cp -p` and rsync do.
    assert tl.hash_files(folder) != before
    assert reads[3:] == ["2.txt"]


def test_a_damaged_or_unwritable_cache_costs_only_time(folder, reads, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    before = tl.hash_files(folder)
    (cache,) = Path("cache").rglob("*.json")
    cache.write_bytes(b"\0" * 10)
    assert tl.hash_files(folder) == before
    monkeypatch.setenv("XDG_CACHE_HOME", str((folder / "a/1.txt").absolute()))
    assert tl.hash_files(folder) == before


def test_equal_relative_paths_in_two_folders_are_other_files(folder, reads, monkeypatch):
    for name, text in {"a": b"one", "b": b"uno"}.items():
        with monkeypatch.context() as patch:
            patch.chdir(folder / name)
            found = hashing.file_checksums(["1.txt", "gone.txt"], ignored=(OSError,))
        assert found == {"1.txt": hashlib.sha256(text).hexdigest()[:32]}


def test_a_missing_file_is_named():
    with pytest.raises(tl.UserError, match="Cannot read .*gone.txt: No such file"):
        tl.hash_files("gone.txt")
