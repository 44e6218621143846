"""Settings that come from `${oc.env:NAME}`. Their references are stored, and not their values."""

import hashlib
import json
import os
import re
from contextlib import suppress
from functools import cache, reduce
from operator import getitem
from typing import Any

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainlib.config.fields import Keys, Reference, flatten, leaves, map_texts, show, to_plain
from trainlib.config.schema import Config
from trainlib.errors import SECRETS

_DIGEST = re.compile(r"(?<= with the digest )[0-9a-f]{8}$")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?")
_NEVER_SECRET = ("output_dir", "resume", "recipe")  # A run has to name these.


def find_secrets(raw: dict[str, Any], values: dict[str, Any]) -> dict[Keys, Any]:
    """Return the unresolved text of each setting whose value depends on the environment.

    The variables' values are also added to `SECRETS`, which hides them in messages.

    Args:
        raw: All settings, with their `${...}` unresolved.
        values: The resolved settings to look at.
    """
    texts = dict(leaves(raw))
    direct = [keys for keys, text in texts.items() if "oc.env" in str(text)]
    if not direct:
        return {}
    # A setting depends on the environment if it cannot be resolved the same way without these.
    without_environment = OmegaConf.create(raw)
    for keys in direct:
        _look_up(without_environment, keys[:-1])[keys[-1]] = MISSING
    secrets = {}
    for keys, text in texts.items():
        section = keys[0]
        if section not in values or section in _NEVER_SECRET or "${" not in str(text):
            continue
        value = _look_up(values, keys)
        with suppress(OmegaConfBaseException):
            if resolved(_look_up(without_environment, keys)) == value:
                continue
        # Our own numeric settings are stored: the seed may be a job array's index, and the run
        # could not be repeated without it.
        if section in ("data", "model", "loss", "predict") or not _NUMBER.fullmatch(str(value)):
            secrets[keys] = map_texts(Reference, text)
    for name in re.findall(r"oc\.env:\W*(\w+)", str(list(secrets.values()))):
        secret = os.environ.get(name, "")
        if len(secret) >= 6:  # A shorter one is part of any text.
            SECRETS[secret] = f"${{oc.env:{name}}}"
    return secrets


def _look_up(settings: Any, keys: Keys) -> Any:
    return reduce(getitem, keys, settings)


def resolved(node: Any) -> Any:
    """Return a value of an OmegaConf config as plain data, with all `${...}` resolved."""
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def without_secrets(cfg: Config, *, with_digests: bool = False) -> dict[str, Any]:
    """Return the config as nested dicts, with each secret's reference in place of its value.

    `with_digests` adds a checksum to each reference, so that a change of its value still shows.
    """
    plain: dict[str, Any] = to_plain(cfg)
    for keys, text in cfg.source.secrets.items():
        with suppress(KeyError):  # The script may have taken it out.
            section = _look_up(plain, keys[:-1])
            if with_digests:
                text = f"{show(text)} with the digest {digest_of(section[keys[-1]])}"
            section[keys[-1]] = text
    return plain


def flat_settings(cfg: Config) -> dict[str, Any]:
    """Return the settings by dotted key, in the form that a run stores and compares."""
    return flatten(without_secrets(cfg, with_digests=True))


def is_secret(stored: object) -> bool:
    """Return whether a value of `flat_settings` stands for a secret."""
    return isinstance(stored, str) and bool(_DIGEST.search(stored))


def digest_of(value: Any) -> str:
    """Return a value's checksum. A value that stands for a secret already ends in it."""
    return value[-8:] if is_secret(value) else _slow_digest(json.dumps(value, default=str))


@cache
def _slow_digest(text: str) -> str:
    """Hash a text with scrypt, which is slow, so that a password cannot be found by guessing."""
    return hashlib.scrypt(text.encode(), salt=b"trainlib", n=2**14, r=8, p=1, dklen=4).hex()
