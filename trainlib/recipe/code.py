"""A run's code: the script, the recipe, and the project's own modules that those import."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from trainlib.modules import SourceLoader, redirects
from trainlib.recipe.git_ignore import ignored_by_git
from trainlib.recipe.importing import RECIPE, SCRIPT

_TRAINLIB = Path(__file__).resolve().parent.parent
_MOST_FILES = 300  # Another project that lies in this one and has more is taken for a library.
_HARMLESS_DECORATORS = re.compile(r"no_grad|inference_mode|dataclass|cache")
_ONLY_LOOK = ("predict", "compute_metrics", "analyze", "export")
_STEER = ("on_", "build_", "compute_", "describe", "count_items")


@dataclass
class SourceFile:
    name: str  # The module's, or SCRIPT.
    path: Path
    text: bytes

    @property
    def place(self) -> Path:
        """Where a run keeps it in code/."""
        return place_of(self.name, self.path)


class Code:
    """The sources as they were at the launch, under RECIPE, SCRIPT and the other modules' names."""

    def __init__(self, recipe: ModuleType, script: Path | None, loaded_before: set[str]) -> None:
        self.files: dict[str, SourceFile] = {}
        self.digests: dict[str, str] = {}
        self._searched, self._loaded_before = {recipe.__name__}, loaded_before
        file = Path(redirects().get(recipe.__name__, [recipe.__file__ or ""])[0]).resolve()
        self._roots = [Path.cwd(), *([script.resolve().parent] if script else [])]
        if not {"site-packages", "dist-packages"} & set(file.parts):
            depth = recipe.__name__.count(".") + (file.stem == "__init__")
            self._roots += file.parents[depth:][:1]
            self.add(self._read(RECIPE, recipe.__name__, file))
        if script:
            self.add(self._read(SCRIPT, SCRIPT, script.resolve()))
        self.add_imported()

    def add_imported(self) -> None:
        """Add the modules that were imported by a computed name, such as that of a setting."""
        self._searched = {file.name for file in self.files.values()}  # sys.path may have grown.
        for name in sorted(sys.modules.keys() - self._loaded_before):
            loader = getattr(sys.modules[name], "__dict__", {}).get("__loader__")
            if not isinstance(loader, SourceLoader):  # That loads another run's, as a teacher's.
                self.add([name])

    def add(self, names: Iterable[str]) -> None:
        """Add those of these modules that are the project's own, and all that they import."""
        waiting = sorted(names)
        for name in waiting:
            if name not in self._searched:
                self._searched.add(name)
                waiting.append(name.rpartition(".")[0])
                if (file := _find(name, self._roots)) is not None:
                    waiting += self._read(name, name, file)

    def _read(self, key: str, name: str, file: Path) -> list[str]:
        """Note a file's source, and return the names that it imports."""
        if not file.is_file():
            return []
        text = file.read_bytes()
        self.files[key] = SourceFile(name, file, text)
        self.digests[key] = digest_of(text)
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        return [package, *_imports(text, package)]

    def to_store(self) -> dict[str, SourceFile]:
        """Return the files of which a run keeps a copy. Of the others, it has only the digests."""
        self.add_imported()
        ignored = ignored_by_git(file.path for file in self.files.values())
        return {key: file for key, file in self.files.items() if file.path not in ignored}

    def changed_since(self, digests: dict[str, str]) -> list[str]:
        """The names of the files that now differ. A new one comes with a change to another."""
        self.add(digests)
        changed = [key for key in digests if self.digests.get(key, digests[key]) != digests[key]]
        return list(dict.fromkeys(str(self.files[key].place) for key in changed))


def place_of(name: str, path: Path) -> Path:
    if name == SCRIPT:
        return Path(path.name)
    parts = name.split(".")
    return Path(*parts, path.name) if path.stem == "__init__" else Path("/".join(parts) + ".py")


def _find(name: str, roots: list[Path]) -> Path | None:
    """The module's file, if it is the project's own. Nothing is imported."""
    top, *rest = name.split(".")
    if name in redirects() and top.isidentifier():
        return Path(redirects()[name][0])
    with suppress(ValueError, ImportError):
        if top.isidentifier() and (spec := importlib.util.find_spec(top)) is not None:
            places = [*map(str, spec.submodule_search_locations or ())]
            stems = [Path(place, *rest) for place in places if "site-packages" not in place]
            files = [f for stem in stems for f in (stem / "__init__.py", stem.with_suffix(".py"))]
            for file in files if rest else [Path(spec.origin or "")]:
                if file.suffix == ".py" and file.is_file():
                    return next(
                        (f for f in (file.resolve(), file.absolute()) if _is_own(f, roots)), None
                    )
    return None


def _is_own(file: Path, roots: list[Path]) -> bool:
    """It is if it lies below a root, or in the project of one, and in no installed library."""
    if file.is_relative_to(_TRAINLIB) or file.is_relative_to(Path(ast.__file__).resolve().parent):
        return False
    for folder in file.parents:
        if folder in roots:
            return True
        if folder.name.endswith("-packages"):
            return False
        if (folder / "pyproject.toml").exists() or (folder / "setup.py").exists():
            if any(root.is_relative_to(folder) for root in roots):
                return True
            if _is_large(folder):
                return False
    return False


@cache
def _is_large(project: Path) -> bool:
    return any(islice(project.rglob("*.py"), _MOST_FILES, None))


def _parse(text: bytes) -> ast.Module:
    """A module that is not Python stands for its bytes."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([ast.Expr(ast.Constant(text))], [])


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Also those inside functions, which a launch may never reach and another mode may need."""
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def digest_of(text: bytes) -> str:
    """Comments, docstrings and layout do not count, and neither does Python's version."""
    with suppress(RecursionError):  # Generated code may be nested without bounds.
        text = repr(_outline(_parse(text))).encode()
    return hashlib.sha256(text).hexdigest()[:16]


def has_digest(file: Path, digest: str) -> bool:
    return file.is_file() and digest_of(file.read_bytes()) == digest


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if name != "kind"}
    return type(node).__name__, {k: v for k, v in fields.items() if v is not None and v != []}


def _is_docstring(node: Any) -> bool:
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant and isinstance(node.value.value, str)


def has_same_model(old: bytes, new: bytes, is_recipe: bool) -> bool:
    """Whether the edits only define new names, or concern a recipe's functions like `predict`."""
    may_differ = _ONLY_LOOK if is_recipe else ()
    before, after = _statements(old, may_differ), _statements(new, may_differ)
    taken = _names_in(before) | {name for each in before for name in _bound_by(each)}
    used = _names_in(_parse(new).body)

    def is_new(statement: ast.stmt) -> bool:
        """An import that nothing uses, or a decorator, may register or patch something."""
        names, decorators = _bound_by(statement), getattr(statement, "decorator_list", ())
        if isinstance(statement, ast.Import | ast.ImportFrom) and names[0] not in used:
            return False
        if not all(_HARMLESS_DECORATORS.search(ast.unparse(each)) for each in decorators):
            return False
        return bool(names) and not any(name in taken or name.startswith(_STEER) for name in names)

    with suppress(RecursionError):
        return repr(_outline(before)) == repr(_outline([s for s in after if not is_new(s)]))
    return False


def _names_in(statements: list[ast.stmt]) -> set[str]:
    return {n.id for each in statements for n in ast.walk(each) if isinstance(n, ast.Name)}


def _statements(text: bytes, without: Iterable[str]) -> list[ast.stmt]:
    """Those at the top level, with one for each imported name."""
    statements: list[ast.stmt] = []
    for node in _parse(text).body:
        if isinstance(node, ast.ImportFrom):
            statements += [ast.ImportFrom(node.module, [name], node.level) for name in node.names]
        elif isinstance(node, ast.Import):
            statements += [ast.Import([name]) for name in node.names]
        else:
            statements.append(node)
    uncalled = set(without) - _names_in(statements)
    return [each for each in statements if uncalled.isdisjoint(_bound_by(each))]


def _bound_by(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign):
        return [*_names_in([ast.Expr(each) for each in statement.targets])]
    return (
        [*_names_in([ast.Expr(statement.target)])] if isinstance(statement, ast.AnnAssign) else []
    )
