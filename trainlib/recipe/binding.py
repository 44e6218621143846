"""Give each function of a recipe the settings that it names, and refuse those that none names."""

import logging
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from trainlib.arguments import check_options
from trainlib.config.fields import as_meant, flatten
from trainlib.config.schema import Config
from trainlib.errors import SettingError, UserError, did_you_mean, naming_lines
from trainlib.loop.hooks import Injected
from trainlib.recipe.settings import Function, functions_of, settings_of

log = logging.getLogger("trainlib")


def bind(function: Function, cfg: Config, context: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a function with its settings bound, which also gets what it names of `context`."""
    try:
        options = options_for(function, cfg)
    except _MissingSetting as error:
        if cfg.mode == "train":
            raise
        return partial(_fail, error)  # The other modes call only some of the functions.
    supplied = [*function.positional, *options]
    injected = Injected(function.call, context, supplied=supplied, fill_kwargs=False)
    return partial(injected if injected.wants_any else function.call, **options)


class _MissingSetting(UserError):
    """The config lacks a setting that has no default."""


def _fail(error: UserError, *_: object) -> NoReturn:
    raise error


def options_for(function: Function, cfg: Config) -> dict[str, Any]:
    """Return the settings that a function takes, converted to the types of its parameters."""
    section = function.section
    if not section:
        return {}
    values = getattr(cfg, section)
    options = dict(values) if function.takes_any_key else {}
    for name, parameter in function.settings.items():
        key = f"{section}.{name}"
        if name in values:
            typed = cfg.source.as_typed.get(key)
            values[name] = as_meant(values[name], parameter.annotation, typed)  # It is stored so.
            options[name] = values[name]
        elif parameter.default is parameter.empty:
            similar = get_close_matches(name, function.supplied, n=1, cutoff=0.75)
            hint = f" Did you mean to name it '{similar[0]}'?" if similar else ""
            if name in ("step", "epoch"):
                hint = f" For the present {name}, name `progress` and read progress.{name}."
            raise _MissingSetting(
                f"The setting '{key}' is required. {function.name} has no default for it.{hint}"
            )
    with naming_lines(cfg.source.origins):
        return check_options(function.call, options, section, supplied=function.supplied)


def check_section(module: ModuleType, cfg: Config, section: str, model: object = None) -> None:
    """Raise for a key that no function takes, and mention one that several take."""
    for name, value in getattr(cfg, section).items():
        functions = functions_of(module, section, model)  # With no key, none is inspected.
        key = f"{section}.{name}"
        takers = [each for each in functions if name in each.settings or each.takes_any_key]
        if len(takers) > 1:  # Their parameters may have only the name in common.
            log.info(f"{key} goes to {' and '.join(each.name for each in takers)}.")
        if takers:
            continue
        if _is_the_stored_runs(cfg, key, value):  # Its recipe may have been another.
            log.warning(f"The run's {key} is left out, since no function of the recipe takes it.")
        elif getattr(Config(), section).get(name, ()) != value:  # Nobody has asked for a default.
            names = [other for function in functions for other in function.settings]
            elsewhere = [other for other, known in settings_of(module).items() if name in known]
            hint = did_you_mean(name, names)
            if elsewhere:
                hint = f"Did you mean '{elsewhere[0]}.{name}'?"
            with naming_lines(cfg.source.origins):
                raise SettingError(f"Unknown setting '{key}'. {hint}", key)


def _is_the_stored_runs(cfg: Config, key: str, value: object) -> bool:
    """Return whether a setting is inherited from a run, and no part of it has been typed."""
    is_typed = any(map(cfg.source.is_typed, flatten({key: value})))
    return key.partition(".")[0] in cfg.source.inherited and not is_typed
