"""Write a damaged file that checkpoints share anew, from its second source."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import encode
from trainlib.checkpoint.files import beside, fingerprint, link_or_copy, replacing, writing
from trainlib.checkpoint.fitting import fit_weights
from trainlib.checkpoint.weights import read_weights
from trainlib.config.schema import Config
from trainlib.distributed.unwrapping import plain_state_dict
from trainlib.errors import RunError, UserError
from trainlib.run.recipe import Recipe

log = logging.getLogger("trainlib")


def saved_best(folder: Path) -> Path:
    """While the run's best weights are newer than its checkpoints, this file has theirs."""
    return folder / ".saved-best.safetensors"


def keep_saved_best(folder: Path) -> None:
    """Call it before best.safetensors is replaced."""
    if not saved_best(folder).exists():
        with suppress(OSError):
            os.link(folder / "best.safetensors", saved_best(folder))


def mend(checkpoint: Path, cfg: Config, recipe: Recipe) -> None:
    """Only a file that has the manifest's checksum again is taken."""
    folder = checkpoint.absolute().parent.parent
    with suppress(OSError, ValueError, KeyError):  # Without these, nothing says what is right.
        manifest, shared = store.read_manifest(checkpoint), store.read_sharing(checkpoint)
        for name, content in shared.get("contents", {}).items():
            file = checkpoint / f"{name}.safetensors"
            if not (fault := store.mismatch(file, manifest[file.name])):
                continue
            metadata = {"is_partial": True} if name in shared["references"] else None
            for title, state in _sources(folder, cfg, recipe):
                tensors = {key: state.get(key) for key in content["keys"]}
                if _write_again(file, tensors, metadata, manifest[file.name]):
                    log.warning(f"In {checkpoint}, {fault}. It is restored from {title}.")
                    _hand_on(file, manifest[file.name])
                    break


def _sources(folder: Path, cfg: Config, recipe: Recipe) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in (folder / "best.safetensors", saved_best(folder), folder / "model.safetensors"):
        with suppress(UserError, RunError):
            yield file.name, read_weights(file).state or {}
    with suppress(UserError, RunError):
        model = recipe.build_model(whole=True)
        if cfg.init_from:
            weights = read_weights(cfg.init_from)
            fit_weights(model, weights.state or {}, weights, strict=False)
        yield "the model as it is built", plain_state_dict(model)


def _write_again(file: Path, tensors: dict[str, Any], metadata: Any, expected: Any) -> bool:
    trial = beside(file, "trial")
    try:
        with replacing(trial) as scratch:
            store.write_tensors(scratch, encode(tensors, file.stem)[1], metadata)
        if is_right := fingerprint(trial) == expected:
            with writing(file):
                trial.replace(file)
        return bool(is_right)
    finally:
        trial.unlink(missing_ok=True)


def _hand_on(file: Path, expected: Any) -> None:
    """To the other checkpoints that shared the damaged file."""
    for other in store.by_step(file.parent.parent).values():
        with suppress(OSError, ValueError, KeyError):
            theirs = other / file.name
            if store.read_manifest(other)[file.name] == expected and store.mismatch(
                theirs, expected
            ):
                with replacing(theirs) as scratch:
                    link_or_copy(file, scratch)
