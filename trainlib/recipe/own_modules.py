"""Find a module's source file without importing it, and tell a project's files from libraries'."""

import ast
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from trainlib.modules import redirects

_TRAINLIB = Path(__file__).resolve().parent.parent
_STANDARD_LIBRARY = Path(ast.__file__).resolve().parent
_MAX_FILES = 300  # A project that lies inside the user's and has more files is taken for a library.


def find_own_source(name: str, roots: list[Path]) -> Path | None:
    """Return the .py file of the module with that name, if it belongs to the user's project.

    Args:
        name: The module's dotted name.
        roots: The current folder, and the folders of the script and the recipe.
    """
    if not name.partition(".")[0].isidentifier():
        return None
    if name in redirects():
        return Path(redirects()[name][0])
    with suppress(ValueError, ImportError):
        for file in _possible_files(name):
            if file.suffix == ".py" and file.is_file():
                target_and_link = (file.resolve(), file.absolute())  # Either may be in the project.
                return next((path for path in target_and_link if _is_own(path, roots)), None)
    return None


def _possible_files(name: str) -> Iterator[Path]:
    """Yield the files that a module may be in, in the order in which Python tries them."""
    top_level, *rest = name.split(".")
    spec = importlib.util.find_spec(top_level)  # With a dotted name, it would import the parents.
    if spec is None:
        return
    if not rest:
        yield Path(spec.origin or "")
        return
    for folder in spec.submodule_search_locations or ():
        if "site-packages" not in str(folder):
            stem = Path(folder, *rest)
            yield stem / "__init__.py"
            yield stem.with_suffix(".py")


def _is_own(file: Path, roots: list[Path]) -> bool:
    """Return whether a file lies below a root or in a root's project, and not in a library."""
    if file.is_relative_to(_TRAINLIB) or file.is_relative_to(_STANDARD_LIBRARY):
        return False
    for folder in file.parents:
        if folder in roots:
            return True
        if folder.name.endswith("-packages"):
            return False
        if (folder / "pyproject.toml").exists() or (folder / "setup.py").exists():
            if any(root.is_relative_to(folder) for root in roots):
                return True
            if _has_too_many_files(folder):
                return False
    return False


@cache
def _has_too_many_files(project: Path) -> bool:
    files_over_the_limit = islice(project.rglob("*.py"), _MAX_FILES, None)
    return any(files_over_the_limit)
