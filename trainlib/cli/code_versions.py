"""The files and the lines in which the code of runs differs. None of that code is run."""

import difflib
from pathlib import Path

from trainlib.checkpoint.store import inside
from trainlib.recipe.code import has_digest, place_of
from trainlib.run.summary import Record


class StoredCode:
    """The script, the recipe and the modules of a run's last launch, by their keys in `Code`."""

    def __init__(self, run: Path, record: Record) -> None:
        self.run = run
        self.digests: dict[str, str] = record.get("code", {})
        self._files: dict[str, list[str]] = record.get("launches", [{}])[-1].get("files", {})

    def __eq__(self, other: object) -> bool:
        """Compare the files' contents, whatever their names."""
        assert isinstance(other, StoredCode)
        return sorted(self.digests.values()) == sorted(other.digests.values())

    def name(self, key: str) -> str:
        """Return a file's path in the project. Of a file that git ignores, only the key is kept."""
        return self._files[key][1] if key in self._files else key.replace("#", "the ")

    def lines(self, key: str) -> list[str] | None:
        """Return a file's lines, which are none if it was not used, or None if it has no copy."""
        if key not in self.digests:
            return []
        if key in self._files:
            module, path = self._files[key]
            copy = inside(self.run / "code", str(place_of(module, Path(path))))
            if has_digest(copy, self.digests[key]):
                return copy.read_text("utf-8", "replace").splitlines()
        return None


def print_differences(versions: list[StoredCode], *, diff: bool) -> None:
    """Say in which files each version differs from the first. With `diff`, show the lines too."""
    for number, new in enumerate(versions[1:], 2):
        old = versions[0]
        names = {}
        for key in old.digests | new.digests:
            if old.digests.get(key) != new.digests.get(key):
                names[key] = (new if key in new.digests else old).name(key)
        hint = "" if diff else " --diff shows how."
        print(f"Code v{number} differs from v1 in {', '.join(names.values())}.{hint}")
        if diff:
            for key in names:
                _print_diff(old, new, key)


def _print_diff(old: StoredCode, new: StoredCode, key: str) -> None:
    """Print a unified diff of one file."""
    before = old.lines(key)
    after = new.lines(key)
    if before is None or after is None:
        lacking = old if before is None else new
        print(f"{lacking.run} has no copy of {lacking.name(key)} as it was trained.")
        return
    titles = f"{old.run}: {old.name(key)}", f"{new.run}: {new.name(key)}"
    print(*difflib.unified_diff(before, after, *titles, lineterm=""), "", sep="\n")
