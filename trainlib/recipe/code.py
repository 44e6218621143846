"""A run's code, and whether it has changed: the script, the recipe, and the modules they import.

Only the project's own modules count. Sources are compared by their syntax trees.
"""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from trainlib.modules import SourceLoader, redirects
from trainlib.recipe.git_ignore import ignored_by_git
from trainlib.recipe.importing import NOTEBOOK, RECIPE, SCRIPT
from trainlib.recipe.own_modules import find_own_source

_HARMLESS_DECORATORS = re.compile(r"no_grad|inference_mode|dataclass|cache")
# The recipe functions that only read the model, and the prefixes of those that affect training.
READ_ONLY_FUNCTIONS = ("predict", "compute_metrics", "analyze", "export")
_TRAINING_PREFIXES = ("on_", "build_", "compute_", "describe", "count_items")


@dataclass
class SourceFile:
    name: str  # The module's, or SCRIPT.
    path: Path
    text: bytes

    @property
    def place(self) -> Path:
        """The path of its copy inside a run's code/ folder."""
        return place_of(self.name, self.path)


class Code:
    """The sources as they were at the launch.

    Args:
        recipe: The imported recipe, or a `Notebook`.
        script: The training script, if there is one.
        loaded_before: The names in `sys.modules` before the recipe was imported.

    Attributes:
        files: The sources, under the keys RECIPE, SCRIPT and the other modules' names.
        digests: The `digest_of` each, under the same keys. A notebook has no file, and gives the
            digests of its variables instead.
    """

    def __init__(self, recipe: ModuleType, script: Path | None, loaded_before: set[str]) -> None:
        self.files: dict[str, SourceFile] = {}
        self.digests: dict[str, str] = {}
        self._loaded_before = loaded_before
        name = recipe.__name__
        self._searched = {name}
        self._roots = [Path.cwd()]
        if script:
            script = script.resolve()
            self._roots.append(script.parent)
        if name == NOTEBOOK and not hasattr(recipe, "__file__"):
            self.digests |= recipe.digests
            self.add(recipe.modules)
        else:
            self._add_recipe(recipe)
        if script:
            self.add(self._read(SCRIPT, SCRIPT, script))
        self._add_imported()
        if script and script.stem in {f.name for f in self.files.values() if f.path != script}:
            self.files[SCRIPT].name = f"script.{script.stem}"  # A module's copy takes its place.

    def _add_recipe(self, recipe: ModuleType) -> None:
        """Add the recipe's file and all that it imports, unless it is part of a library."""
        name = recipe.__name__
        source = redirects()[name][0] if name in redirects() else recipe.__file__
        file = Path(source or "").resolve()
        if {"site-packages", "dist-packages"}.isdisjoint(file.parts):
            depth = name.count(".") + (file.stem == "__init__")
            self._roots += file.parents[depth : depth + 1]  # The folder it is imported from.
            self.add(self._read(RECIPE, name, file))

    def _add_imported(self) -> None:
        """Add the modules that no import statement names, such as one that a setting names."""
        # Modules that were not found are searched for again, since sys.path may have grown.
        self._searched = {NOTEBOOK, *(file.name for file in self.files.values())}
        for name in sorted(sys.modules.keys() - self._loaded_before):
            # `getattr` on the module could make a lazy one load.
            loader = getattr(sys.modules[name], "__dict__", {}).get("__loader__")
            if not isinstance(loader, SourceLoader):  # That loads another run's, as a teacher's.
                self.add([name])

    def add(self, names: Iterable[str]) -> None:
        """Add those of these modules that are the project's own, and all that they import."""
        queue = sorted(names)
        for name in queue:  # It grows on the way.
            if name in self._searched:
                continue
            self._searched.add(name)
            queue.append(name.rpartition(".")[0])  # Its package is imported with it.
            file = find_own_source(name, self._roots)
            if file:
                queue += self._read(name, name, file)

    def _read(self, key: str, name: str, file: Path) -> list[str]:
        """Record the source of the module `name` under `key`, and return the names it imports."""
        if not file.is_file():
            return []
        text = file.read_bytes()
        self.files[key] = SourceFile(name, file, text)
        self.digests[key] = digest_of(text)
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        return [package, *_imported_names(text, package)]

    def to_store(self) -> dict[str, SourceFile]:
        """Return the files of which a run keeps a copy. Of the others, it has only the digests."""
        self._add_imported()
        ignored = ignored_by_git(file.path for file in self.files.values())
        return {key: file for key, file in self.files.items() if file.path not in ignored}

    def changed_since(self, digests: dict[str, str]) -> list[str]:
        """Return the files, or a notebook's variables, that differ from these stored digests.

        A new or removed file is not listed, since the file that imports it has changed too.
        """
        self.add(digests)
        changed = [
            str(self.files[key].place) if key in self.files else key.replace(RECIPE, NOTEBOOK)
            for key, stored in digests.items()
            if self.digests.get(key, stored) != stored
        ]
        return list(dict.fromkeys(changed))  # One file can be there under two keys.


def place_of(name: str, path: Path) -> Path:
    """Return where a run's code/ folder keeps the module `name`, whose source is at `path`."""
    if name == SCRIPT:
        return Path(path.name)
    stem = name.replace(".", "/")
    return Path(stem, path.name) if path.stem == "__init__" else Path(f"{stem}.py")


def _parse(text: bytes) -> ast.Module:
    """Return a source's syntax tree. What is not valid Python becomes one constant."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([ast.Expr(ast.Constant(text))], [])


def _imported_names(text: bytes, package: str) -> Iterator[str]:
    """Yield the absolute names that a source imports.

    Imports inside functions count too: this launch may never reach them, but another mode may.
    """
    for node in ast.walk(_parse(text)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):
                    parent = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from (f"{parent}.{alias.name}" for alias in aliases)


def digest_of(text: bytes) -> str:
    """Return a source's checksum, which ignores comments, docstrings, layout and Python's version.

    Stored runs are compared with it, so its values must never change.
    """
    with suppress(RecursionError):  # Generated code may be nested without bounds.
        text = repr(_outline(_parse(text))).encode()
    return hashlib.sha256(text).hexdigest()[:16]


def has_digest(file: Path, digest: str) -> bool:
    return file.is_file() and digest_of(file.read_bytes()) == digest


def _outline(node: object) -> object:
    """Return a syntax tree as plain data, without docstrings.

    Empty fields are left out too, since new versions of Python add such fields.
    """
    if isinstance(node, list):
        return [_outline(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return node
    fields = {}
    for name, child in ast.iter_fields(node):
        outline = _outline(child)
        if name != "kind" and outline not in (None, []):  # "kind" is the u of u"text".
            fields[name] = outline
    return type(node).__name__, fields


def _is_docstring(node: object) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def has_same_model(old: bytes, new: bytes, is_recipe: bool) -> bool:
    """Return whether an edit of a source cannot have changed the model or its training.

    That holds if it only defines new names, or changes a recipe's functions like `predict`.
    """
    may_differ = READ_ONLY_FUNCTIONS if is_recipe else ()
    before = _top_level_statements(old, may_differ)
    after = _top_level_statements(new, may_differ)
    old_names = _names_in(before).union(*map(_names_bound_by, before))
    used_names = _names_in([_parse(new)])

    def is_harmless_addition(statement: ast.stmt) -> bool:
        names = _names_bound_by(statement)
        # An import that nothing uses, or a decorator, may register or patch something.
        if isinstance(statement, ast.Import | ast.ImportFrom) and names.isdisjoint(used_names):
            return False
        for decorator in getattr(statement, "decorator_list", ()):
            if not _HARMLESS_DECORATORS.search(ast.unparse(decorator)):
                return False
        if any(name in old_names or name.startswith(_TRAINING_PREFIXES) for name in names):
            return False
        return bool(names)

    with suppress(RecursionError):
        remaining = [statement for statement in after if not is_harmless_addition(statement)]
        return repr(_outline(before)) == repr(_outline(remaining))  # `==` alone takes 1 for 1.0.
    return False


def _top_level_statements(text: bytes, without: Iterable[str]) -> list[ast.stmt]:
    """Return a source's top-level statements, with a separate one for each imported name.

    The definitions of the names in `without` are left out, unless the source refers to them.
    """
    statements: list[ast.stmt] = []
    for node in _parse(text).body:
        match node:
            case ast.ImportFrom(module=module, names=aliases, level=level):
                statements += [ast.ImportFrom(module, [alias], level) for alias in aliases]
            case ast.Import(names=aliases):
                statements += [ast.Import([alias]) for alias in aliases]
            case _:
                statements.append(node)
    left_out = set(without) - _names_in(statements)
    return [each for each in statements if left_out.isdisjoint(_names_bound_by(each))]


def _names_in(trees: Sequence[ast.AST]) -> set[str]:
    """Return the variables that these trees read or assign."""
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _names_bound_by(statement: ast.stmt) -> set[str]:
    """Return the names that a statement defines, imports or assigns to."""
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return {alias.asname or alias.name.partition(".")[0] for alias in aliases}
        case ast.Assign(targets=targets):
            return _names_in(targets)
        case ast.AnnAssign(target=target):
            return _names_in([target])
    return set()
