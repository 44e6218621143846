"""Keep what a launch would overwrite, in the run's `replaced/`."""

import logging
import os
import shutil
from itertools import count
from pathlib import Path

from trainlib.checkpoint.files import replacing, writing
from trainlib.errors import name_some
from trainlib.run.folder import LINKABLE_FOLDERS
from trainlib.run.summary import read_record

log = logging.getLogger("trainlib")


class Backup:
    """The next unused one of a run's folders replaced/1, replaced/2 and so on.

    The folder is created only when something is moved or copied to it.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self._saved_names: list[str] = []
        # In a folder that holds no run, the files are the user's own, so they get a warning.
        self._log_level = logging.INFO if read_record(run) else logging.WARNING
        parents = [run, *(run / name for name in LINKABLE_FOLDERS)]
        # A link could lead anywhere, so beside one the folders are replaced-1, replaced-2, ...
        is_linked = any((parent / "replaced").is_symlink() for parent in parents)
        for number in count(1):
            self._subfolder = f"replaced-{number}" if is_linked else f"replaced/{number}"
            if not any(os.path.lexists(parent / self._subfolder) for parent in parents):
                break

    def move(self, *paths: Path) -> None:
        """Move those of these paths that exist. What lies on a linked disk stays on that disk."""
        for path in filter(os.path.lexists, paths):
            name = str(path.relative_to(self._run))
            target = self._run / self._subfolder / name
            if path.parent != self._run and path.parent.is_symlink():
                target = path.parent / self._subfolder / path.name
                name += f" (to {target.parent})"
            with writing(target):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
            self._saved_names.append(name)

    def copy(self, *files: Path) -> None:
        """Copy those of these files that exist."""
        for file in filter(Path.is_file, files):
            with replacing(self._run / self._subfolder / file.name) as scratch:
                shutil.copyfile(file, scratch)
            self._saved_names.append(file.name)

    def report(self) -> None:
        """Log what has been backed up, if anything has."""
        if self._saved_names:
            log.log(
                self._log_level,
                f"What this launch would have overwritten is now in "
                f"{self._run / self._subfolder}: {name_some(self._saved_names, 20)}.",
            )
