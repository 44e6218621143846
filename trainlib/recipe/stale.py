"""Notice a module whose file was edited after the caller imported it, as in a notebook."""

import marshal
import sys
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from weakref import WeakKeyDictionary

import psutil

from trainlib.errors import UserError
from trainlib.modules import SourceLoader
from trainlib.recipe.code import Code, SourceFile
from trainlib.recipe.importing import SCRIPT

_HEADER_BYTES = 16  # Of a .pyc file.

# For each module that a run has used: its spec, which a reload replaces, and its source's digest.
_used: WeakKeyDictionary[ModuleType, tuple[object, str]] = WeakKeyDictionary()


def refuse_stale_modules(code: Code) -> None:
    """Stop a run that would train with one version of a module, and store another."""
    for key, file in code.files.items():
        module = sys.modules.get(file.path.stem if key == SCRIPT else file.name)
        if module is None or Path(module.__file__ or "").resolve() != file.path.resolve():
            continue
        spec, digest = _used.get(module, (None, None))
        if digest and spec is module.__spec__:
            is_stale = digest != code.digests[key]
        else:
            is_stale = _was_edited_since_import(module, file)
        if is_stale:
            raise UserError(
                f"{file.path} was edited after it was imported, so the run would not train the "
                f"code that it stores. Call importlib.reload({module.__name__}), or restart Python."
            )
        _used[module] = module.__spec__, code.digests[key]


def _was_edited_since_import(module: ModuleType, file: SourceFile) -> bool:
    """Return whether a file differs from its bytecode, or lacks a function that was loaded."""
    is_older = file.path.stat().st_mtime < psutil.Process().create_time()
    if is_older or isinstance(module.__loader__, SourceLoader):
        return False
    compiled = compile(file.text, file.path, "exec", dont_inherit=True)
    bytecode = Path(cache_from_source(str(file.path)))
    is_cached = not sys.dont_write_bytecode and bytecode.exists()
    if is_cached and marshal.loads(bytecode.read_bytes()[_HEADER_BYTES:]) != compiled:
        return True
    in_file = [compiled]
    for code in in_file:  # It grows by the functions and classes nested in each.
        in_file += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    members = list(vars(module).values())
    for value in vars(module).values():
        if isinstance(value, type):
            members += vars(value).values()
    loaded = [member.__code__ for member in members if type(member) is FunctionType]
    return any(code.co_filename == module.__file__ and code not in in_file for code in loaded)
