"""The recipe `__main__` where it has no file: the functions of a notebook or a prompt.

Only the recipe's functions and the variables that they use are part of it.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from trainlib.config.environment import flat_settings
from trainlib.config.schema import Config
from trainlib.data.attributes import digest
from trainlib.distributed.signals import is_interactive
from trainlib.errors import UserError, name_some
from trainlib.loop.hooks import LOOKS_LIKE_A_HOOK
from trainlib.recipe.code import READ_ONLY_FUNCTIONS
from trainlib.recipe.importing import NOTEBOOK, RECIPE
from trainlib.recipe.settings import FUNCTIONS
from trainlib.recipe.variables import Variables

_PREFIX = f"{NOTEBOOK}:"  # Of a variable's key among a run's digests.
# They are no recipe functions, but `refuse_uncalled` has to see them to say so.
_LOOKALIKES = ("build_optimizer", "configure_optimizers", "build_scheduler", "build_sampler")

# A hook that appends to a list does not edit the recipe. So for an object that a run has changed,
# this maps its id and its checksum after the run to its checksum before.
_before_a_run: dict[tuple[int, str], str] = {}
_trained: set[tuple[int, str]] = set()  # Those keys, if the run has changed the object's weights.
# For each run under way, its variables, each with its checksums. A recipe may call `load_run`.
_in_use: list[dict[str, tuple[object, str, list[str]]]] = [{}]


def is_notebook(recipe: ModuleType) -> bool:
    """Return whether the recipe is `__main__`, and no script whose file holds all of its code."""
    if recipe.__name__ != NOTEBOOK:
        return False
    return is_interactive() or not Path(getattr(recipe, "__file__", "")).is_file()


class Notebook(ModuleType):
    """Stands in for the module `__main__`. Its attributes are the recipe's functions alone.

    Attributes:
        digests: A checksum for each function and variable, as `Code.digests` has for each file.
        modules: The names of the modules that they use.
        trained: The variables that hold weights which an earlier run has changed.
    """

    def __init__(self, cfg: Config) -> None:
        super().__init__(NOTEBOOK)
        namespace = vars(sys.modules[NOTEBOOK])
        functions = [name for name, value in namespace.items() if _is_function(name, value)]
        if "build_model" not in functions:
            raise UserError(
                "The recipe __main__ means the functions of the notebook that calls "
                "train.main, and it has no build_model. Run that cell first, or name a file."
            )
        # A setting can name a class of the notebook, as in `--optimizer.type __main__.Lion`.
        settings = map(str, flat_settings(cfg).values())
        in_settings = [text[len(_PREFIX) :] for text in settings if text.startswith(NOTEBOOK)]
        roots = [*functions, *in_settings, "loss_per_micro_batch"]
        found, self.trained = _read(roots)
        for name, checksum in found.checksums.items():
            _in_use[-1][name] = namespace[name], checksum, found.weights[name]

        unused = set(_LOOKALIKES) - found.checksums.keys()
        for name in namespace.keys() & {*functions, *unused, "loss_per_micro_batch"}:
            setattr(self, name, namespace[name])
        self.digests = {_PREFIX + name: each for name, each in found.checksums.items()}
        self.digests[RECIPE] = digest(" ".join(sorted(self.digests)))[:16]  # For a new function.
        self.modules = found.modules
        self._functions = functions
        self._globals = _Selection(namespace, ["__name__", *found.names])

    def __dir__(self) -> list[str]:
        return self._functions

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """The variables that the functions use, so that what hooks do to those is saved."""
        return self._globals  # type: ignore[return-value]


class _Selection(MutableMapping[str, Any], dict[str, Any]):  # type: ignore[misc, metaclass]
    """Some entries of another dict, read and written there. `Attributes` takes it for a dict."""

    def __init__(self, entries: dict[str, Any], keys: Iterable[str]) -> None:
        self._entries = entries
        self._keys = list(dict.fromkeys(keys))

    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return filter(self._entries.__contains__, self._keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_function(name: str, value: object) -> bool:
    """Return whether a variable is a recipe function or a hook, and not a result of that name."""
    has_the_name = name in FUNCTIONS or bool(LOOKS_LIKE_A_HOOK.fullmatch(name))
    return has_the_name and callable(value) and not isinstance(value, nn.Module)


def _read(names: Iterable[str]) -> tuple[Variables, list[str]]:
    """Return these variables and those that they use, as they were before any run changed them.

    It also returns the names of those whose weights a run has changed.
    """
    namespace = vars(sys.modules[NOTEBOOK])
    found = Variables(namespace, names)
    trained = []
    for name, checksum in found.checksums.items():
        key = id(namespace[name]), checksum
        found.checksums[name] = _before_a_run.get(key, checksum)
        if key in _trained:
            trained.append(name)
    return found, trained


def refuse_trained_variables(recipe: ModuleType) -> None:
    """Raise if a new run would begin with the weights that an earlier one has left behind."""
    if isinstance(recipe, Notebook) and recipe.trained:
        raise UserError(
            f"An earlier run has changed the weights in {name_some(recipe.trained)}, so this one "
            "would not start where that did. Run that variable's cell again, or let build_model "
            "return a new model or a copy. To start from a run's weights, use --init_from."
        )


@contextmanager
def excusing_own_changes() -> Iterator[None]:
    """Keep what the run in this block does to the notebook's objects from counting as an edit."""
    own: dict[str, tuple[object, str, list[str]]] = {}
    _in_use.append(own)
    try:
        yield
    finally:
        _in_use.pop()
        namespace = vars(sys.modules[NOTEBOOK])
        after = Variables(namespace, own)
        for name, (value, before, weights) in own.items():
            # A variable that was assigned another object cannot be told from one that was edited.
            if name in after.checksums and value is namespace[name]:
                key = id(value), after.checksums[name]
                _before_a_run[key] = before
                if after.weights[name] != weights:
                    _trained.add(key)


def edited_for_scoring(digests: Mapping[str, str], needed: str = "") -> list[str]:
    """Return the variables that a stored run's scores depend on, and that are not as they were.

    Args:
        digests: The run's. If its recipe was a file, the result is empty.
        needed: A function's name, if only that one and what it uses count.
    """
    stored = {k.removeprefix(_PREFIX): v for k, v in digests.items() if k.startswith(_PREFIX)}
    roots = [
        name
        for name in stored
        if (name in FUNCTIONS and name not in READ_ONLY_FUNCTIONS) or name.startswith("on_eval")
    ]
    roots = [name for name in roots if needed in ("", name)]
    now = _read(roots)[0].checksums
    return sorted(name for name in {*roots, *now} if now.get(name) != stored.get(name))


def refuse_other_functions(digests: Mapping[str, str], needed: str) -> None:
    """Raise unless this process has the functions with which a stored run was trained."""
    edited = edited_for_scoring(digests, needed)
    if edited:
        raise UserError(
            "The run was trained with the functions of a notebook or a prompt, and has no copy of "
            f"them. Here, these are missing or differ: {name_some(edited)}. Define them as they "
            "were, or name the code to use with --recipe (recipe= for load_run): a file, or "
            "__main__ for the functions as they are now. Such a run cannot be replayed."
        )
