"""Ask git which files it ignores. Those may hold secrets, so a run keeps no copy of them."""

import os
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def ignored_by_git(files: Iterable[Path]) -> set[Path]:
    """Return those of these absolute paths that git ignores, or would after a `git init`."""
    by_folder: dict[Path, list[str]] = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file.name)
    ignored: set[Path] = set()
    with suppress(OSError), tempfile.TemporaryDirectory() as empty:  # There may be no git.
        _git(Path(empty), "init", "--bare", "--template=")
        for folder, names in by_folder.items():
            project = Path.cwd() if folder.is_relative_to(Path.cwd()) else folder
            # A project that is in no repository, or is ignored as a whole, has only its own rules.
            is_in_repository = _git(project, "check-ignore", ".").returncode == 1
            options = [] if is_in_repository else [f"--git-dir={empty}", f"--work-tree={project}"]
            listed = _git(folder, *options, "check-ignore", "--stdin", "-z", text="\0".join(names))
            ignored |= {folder / name for name in os.fsdecode(listed.stdout).split("\0")}
    return ignored


def _git(folder: Path, *arguments: str, text: str = "") -> subprocess.CompletedProcess[bytes]:
    command = ["git", *arguments]
    return subprocess.run(command, cwd=folder, input=os.fsencode(text), capture_output=True)
