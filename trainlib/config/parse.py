"""Defaults, then config files, then the command line."""

import re
import zlib
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainlib.config.environment import find_secrets, resolved
from trainlib.config.fields import Keys, build, flatten, to_plain, walk
from trainlib.config.reading import (
    ConfigFile,
    check_expansion,
    check_utf8,
    check_writable,
    load_yaml,
    read_file,
)
from trainlib.config.run_config import (
    find_config,
    is_as_written,
    is_run_folder,
    point_at_own_folder,
)
from trainlib.config.schema import SCORE_SETTINGS, Config, Source
from trainlib.errors import SettingError, UserError, naming_lines

C = TypeVar("C", bound=Config)

_PLAIN_VALUE = re.compile(
    r"null|true|false|[-+]?\.inf|[-+]?((0|[1-9][\d_]*)(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE
)


def read_config(schema: type[C], script: Path | None, arguments: list[str]) -> C:
    """Return the settings: the defaults, overridden by config files and then the arguments."""
    defaults = schema()
    default_values = {key: value for key, value, _ in walk(defaults)}
    flags = [key for key, value in default_values.items() if isinstance(value, bool)]
    pairs = _split_arguments(arguments, flags)
    files = [Path(value).expanduser() for key, value in pairs if key == "config"]
    as_typed = {key: value for key, value in pairs if key != "config"}
    script_folder = script.parent if script else Path()
    if not files and "recipe" not in as_typed:
        files = [_default_file(as_typed, script_folder)]

    layers = {file: read_file(file) for file in files}
    contents = {
        file.stem: _checksums(layers[file].values) for file in files if not is_as_written(file)
    }
    origins: dict[str, str] = {}
    with naming_lines(origins):
        values, secrets = _resolve(defaults, layers, as_typed, origins)
        all_keys = [*default_values, *flatten(to_plain(defaults))]
        config = build(schema, values, as_typed, all_keys)
    config.source = Source(
        name=files[-1].stem if files else Path(config.recipe).resolve().name.removesuffix(".py"),
        script=script,
        arguments=arguments,
        folders=[*(file.parent for file in reversed(files)), script_folder],
        as_typed=as_typed,
        origins=origins,
        files=files,
        secrets=secrets,
        contents=contents,
    )
    return config


def _checksums(layer: dict[str, Any]) -> dict[str, int]:
    """Return a checksum of each setting of a config file that a score depends on."""
    settings = flatten({key: layer[key] for key in SCORE_SETTINGS if layer.get(key) is not None})
    return {key: zlib.crc32(ascii(value).encode()) for key, value in settings.items()}


def inherit(cfg: Config, file: Path, keys: Collection[str]) -> None:
    """Replace these top-level settings by a stored run's, except for what the command line sets."""
    source = cfg.source
    schema = type(cfg)
    typed = {key: text for key, text in source.as_typed.items() if key.partition(".")[0] in keys}
    values, secrets = _resolve(schema(), {file: read_file(file)}, typed, {}, only=keys)
    stored = build(schema, values | {"mode": "eval"}, typed, [])  # That mode needs no eval.goal.
    for key in keys:
        setattr(cfg, key, getattr(stored, key))
    kept_secrets = {path: text for path, text in source.secrets.items() if path[0] not in keys}
    source.secrets = kept_secrets | secrets
    source.inherited = set(keys)


def _resolve(
    defaults: Config,
    layers: dict[Path, ConfigFile],
    as_typed: dict[str, str],
    origins: dict[str, str],
    only: Collection[str] | None = None,
) -> tuple[dict[str, Any], dict[Keys, Any]]:
    """Merge the defaults, the files and the command line, and resolve all `${...}`.

    Args:
        defaults: The config before any file is read.
        layers: The config files, in the order in which they apply.
        as_typed: The command line's texts, by dotted key.
        origins: Is filled with the file and line that set each key last, also if this raises.
        only: The top-level keys to resolve. By default, all.

    Returns:
        The settings as nested dicts, and what `find_secrets` finds among them.
    """
    try:
        command_line = OmegaConf.create()
        for key, text in as_typed.items():
            check_utf8(key, text)
            OmegaConf.update(command_line, key, _read_value(key, text))
        merged = OmegaConf.create(to_plain(defaults))
        for file, (layer, lines) in layers.items():
            point_at_own_folder(file, layer)
            origins.update(lines)
            merged = _merge(merged, layer, defaults)
        for key in as_typed:
            origins.pop(key, None)
        merged = _merge(merged, OmegaConf.to_container(command_line), defaults)
        raw: Any = OmegaConf.to_container(merged)
        check_expansion(raw)
        values = {key: resolved(merged[key]) for key in (raw if only is None else only)}
        check_writable(values)
        return values, find_secrets(raw, values)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        key = error.full_key or "The config"
        raise SettingError(f"{key}: {cause}.", key) from None
    except RecursionError:
        raise UserError("The settings are nested too deeply.") from None


def _split_arguments(arguments: list[str], flags: list[str]) -> list[tuple[str, str]]:
    """Return the keys and values of `--key value`, `--key=value` and `key=value`.

    The keys in `flags` may come without a value, which means true.
    """
    pairs = []
    rest = deque(arguments)
    while rest:
        word = rest.popleft()
        key, equals, value = word.removeprefix("--").partition("=")
        if not re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", key) or not (equals or word.startswith("--")):
            advice = f"--config {word}" if word.endswith((".yaml", ".yml")) else "--key value"
            raise UserError(f"Unexpected argument '{word}'. Write {advice}, or see --help.")
        key = key.replace("-", "_")
        if not equals:
            # After a flag, `a=b` is the next setting. After another key, it is that key's value.
            if rest and not rest[0].startswith("--") and not (key in flags and "=" in rest[0]):
                value = rest.popleft()
            elif key in flags:
                value = "true"
            else:
                raise UserError(f"{word} needs a value.")
        if key in ("configs", "conf", "confg", "cofig", "cfg"):
            raise UserError(f"Unknown option '{word}'. Did you mean '--config'?")
        pairs.append((key, value))
    return pairs


def _read_value(key: str, text: str) -> Any:
    """Parse a number, null, a boolean, a list, a mapping or a quote as YAML. All else is text."""
    is_enclosed = text[:1] + text[-1:] in ("[]", "{}", '""', "''")
    if not (is_enclosed or _PLAIN_VALUE.fullmatch(text)):
        return text
    try:
        return load_yaml(f"- {text}")[0]
    except yaml.YAMLError:
        raise UserError(
            f"--{key}: cannot read {text[:80]}. If it is text, put it in quotes."
        ) from None


def _default_file(as_typed: dict[str, str], script_folder: Path) -> Path:
    """Return the config file for a command that names neither a config nor a recipe."""
    if "output_dir" in as_typed and as_typed.get("mode", "train") != "train":
        run = Path(as_typed["output_dir"]).expanduser()
        stored = find_config(run)
        if stored:
            return stored  # A run is evaluated with the settings that it was trained with.
        if is_run_folder(run):
            raise UserError(
                f"{run} has lost its config.yaml. Its training command, with this --output_dir, "
                "restores that; or pass the --config or --recipe that it was trained with."
            )
    for folder in (script_folder, Path()):
        file = folder / "configs/default.yaml"
        if file.is_file():
            return file
    raise UserError("There is no configs/default.yaml. Pass --config FILE or --recipe FILE.")


def _merge(merged: Container, layer: Any, defaults: Config) -> Any:
    """Return the settings so far, overridden by those of one file or of the command line.

    A new `type`, as of the optimizer, drops the old type's options, apart from `outlive_type`.
    """
    kept_options = {key: rules.get("outlive_type", ()) for key, _, rules in walk(defaults)}
    current: Any = OmegaConf.to_container(merged)
    for key, value in list(layer.items()):
        section = current.get(key)
        if not isinstance(section, dict):
            continue
        if value is None:  # A heading with nothing under it.
            del layer[key]
        elif not isinstance(value, dict):
            example = f"{key}.{next(iter(section), 'name')}"
            raise SettingError(
                f"{key} is a section, and cannot be {value!r}. Set keys like "
                f"{example}, and in a file, leave a space after each colon.",
                key,
            )
        elif key == "eval" and _changes("metric", section, value):
            section.pop("goal", None)  # It was the goal of the other metric.
        elif _changes("type", section, value):
            kept = kept_options.get(key, ())
            current[key] = {name: item for name, item in section.items() if name in kept}
    return OmegaConf.merge(current, layer)


def _changes(key: str, section: dict[str, Any], update: dict[str, Any]) -> bool:
    """Return whether `update` gives a section's key another value, apart from case and "val/"."""
    if key not in section or key not in update:
        return False
    old, new = (str(each[key]).lower().removeprefix("val/") for each in (section, update))
    return old != new
