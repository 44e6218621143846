"""Settings that come from `${oc.env:NAME}`. Their references are stored, and not their values."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, reduce
from operator import getitem
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainlib.config.fields import Reference, flatten, show, to_plain
from trainlib.config.schema import Config
from trainlib.errors import SECRETS

Keys = tuple[Any, ...]
_DIGEST = re.compile(r"(?<= with the digest )[0-9a-f]{8}$")
_PLACES = ("output_dir", "resume", "recipe")  # A run has to name these.


def find_secrets(raw: dict[str, Any], values: dict[str, Any]) -> dict[Keys, Any]:
    """For each of the resolved `values` that depends on the environment, its text in `raw`."""
    texts = dict(_leaves(raw))
    direct = [keys for keys, text in texts.items() if "oc.env" in str(text)]
    if not direct:
        return {}
    without = OmegaConf.create(raw)
    for keys in direct:
        reduce(getitem, keys[:-1], without)[keys[-1]] = "???"
    secrets = {}
    for keys, text in texts.items():
        if keys[0] not in values or keys[0] in _PLACES or "${" not in str(text):
            continue
        value = reduce(getitem, keys, values)
        with suppress(OmegaConfBaseException):
            if resolved(reduce(getitem, keys, without)) == value:
                continue
        if keys[0] in ("data", "model", "loss") or not _is_a_number(value):
            secrets[keys] = _as_reference(text)
    for name in re.findall(r"oc\.env:\W*(\w+)", str([*secrets.values()])):
        if len(secret := os.environ.get(name, "")) >= 6:  # A shorter one is part of any text.
            SECRETS[secret] = f"${{oc.env:{name}}}"
    return secrets


def _leaves(values: dict[str, Any], keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*keys, key))
        else:
            yield (*keys, key), value


def resolved(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _is_a_number(value: Any) -> bool:
    """Such as a job array's index as the seed, without which the run could not be repeated."""
    return bool(re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", str(value)))


def _as_reference(text: Any) -> Any:
    if isinstance(text, dict):
        return {key: _as_reference(item) for key, item in text.items()}
    if isinstance(text, list):
        return [_as_reference(item) for item in text]
    return Reference(text) if isinstance(text, str) else text


def without_secrets(cfg: Config, *, with_digests: bool = False) -> dict[str, Any]:
    """The config as nested dicts. With the digests, it still shows that a value has changed."""
    plain: dict[str, Any] = to_plain(cfg)
    for keys, text in cfg.source.secrets.items():
        with suppress(KeyError):  # The script may have taken it out.
            section = reduce(getitem, keys[:-1], plain)
            if with_digests:
                text = f"{show(text)} with the digest {digest_of(section[keys[-1]])}"
            section[keys[-1]] = text
    return plain


def flat_settings(cfg: Config) -> dict[str, Any]:
    return flatten(without_secrets(cfg, with_digests=True))


def is_secret(stored: Any) -> bool:
    return isinstance(stored, str) and bool(_DIGEST.search(stored))


def digest_of(value: Any) -> str:
    """It is slow to compute, so that a password cannot be found by trying many."""
    return value[-8:] if is_secret(value) else _slow_digest(json.dumps(value, default=str))


@cache
def _slow_digest(text: str) -> str:
    return hashlib.scrypt(text.encode(), salt=b"trainlib", n=2**14, r=8, p=1, dklen=4).hex()
