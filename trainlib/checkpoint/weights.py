"""Files that hold a model's weights alone: ours, and other trainers'."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from trainlib.checkpoint import store
from trainlib.checkpoint.encoding import decode, encode
from trainlib.checkpoint.files import replacing, surviving
from trainlib.distributed.fsdp import local_tensor, shard_like
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import RunError, UserError, name_some
from trainlib.internals import own_buffers

log = logging.getLogger("trainlib")


@dataclass(frozen=True)
class LoadReport:
    """Keys by their fate. The missing and the mis-shaped keep the values that they had."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    misshaped: list[str]

    def __str__(self) -> str:
        odd = {"missing": self.missing, "unexpected": self.unexpected, "mis-shaped": self.misshaped}
        return "; ".join(f"{kind}: {name_some(keys)}" for kind, keys in odd.items() if keys)


def must_be_finite(model: nn.Module) -> list[str]:
    """Other buffers and frozen parameters are left out: a mask may well hold infinities."""
    model = unwrap(model)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    names += [n for n, _ in model.named_buffers() if n.endswith(("running_mean", "running_var"))]
    return [plain_name(name) for name in names]


def check_finite(state: Mapping[str, Any], keys: list[str]) -> None:
    tensors = {key: local_tensor(state[key]) for key in keys if key in state}
    # A sum is much faster than the test of each value, but it can overflow by itself.
    if bad := [k for k, t in tensors.items() if not (t.sum().isfinite() or t.isfinite().all())]:
        raise RunError(
            f"Not saving weights that are no longer finite: {name_some(bad)}. Try a lower lr."
        )


def write_weights(file: Path, state: Mapping[str, Any], facts: Mapping[str, Any]) -> None:
    """Write a state dict under its own keys. `facts` go to the file's metadata."""
    tree, tensors = encode(state, "model")
    rest = {key: node for key, node in tree.items() if node != {"$tensor": key}}
    with replacing(file) as scratch:
        metadata = {"format_version": store.FORMAT_VERSION, **facts, "other_state": rest}
        store.write_tensors(scratch, tensors, metadata)


def _locate(path: str | Path) -> Path:
    """A weights file, or a checkpoint's folder."""
    path = surviving(Path(path).expanduser())
    if path.is_dir() and not store.is_checkpoint(path) and (path / "model.safetensors").is_file():
        return path / "model.safetensors"
    if found := path if path.is_file() else store.find_checkpoint(path):
        return found
    raise UserError(f"{path} holds no weights." if path.exists() else f"{path} does not exist.")


def read_facts(path: str | Path) -> dict[str, Any]:
    """What was stored with the weights: "info" and "progress". Empty for others' files."""
    file = _locate(path)
    folder = file if file.is_dir() else file.parent
    if store.is_checkpoint(folder):
        store.verify(folder)
        extra = store.read_state(folder, "_extra")
        return dict(extra.get("trainlib", {})) if isinstance(extra, dict) else {}
    return _metadata(file) if file.suffix.lower() == ".safetensors" else {}


def read_info(path: str | Path) -> dict[str, Any]:
    """The facts from the recipe's `describe`, with which the model can be built again."""
    return dict(read_facts(path).get("info", {}))


def _metadata(file: Path) -> dict[str, Any]:
    try:
        with safe_open(file, "pt") as opened:
            metadata: dict[str, Any] = json.loads((opened.metadata() or {}).get("trainlib", "{}"))
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"{file} is not a whole safetensors file: {error}") from None
    store.check_version(metadata.get("format_version", 0), file)
    return metadata


def _read(path: Path) -> dict[str, Any]:
    if path.is_dir():
        if "model" not in store.stored_names(path):
            raise UserError(f"{path} holds no 'model'. Name one of its .safetensors files.")
        return dict(store.read_state(path, "model"))
    if path.suffix.lower() != ".safetensors":
        return _read_pickle(path)
    if (path.parent / store.SHARDS).is_dir() and path.stem in store.stored_names(path.parent):
        return {k: v for k, v in store.read_state(path.parent, path.stem).items() if k != "#notes"}
    rest, tensors = _metadata(path).get("other_state", {}), load_file(path)
    own = {k: t for k, t in tensors.items() if not any(k.startswith(f"{r}.") for r in rest)}
    return own | dict(decode(rest, tensors))


def _read_pickle(file: Path) -> dict[str, Any]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A file that is not torch's can fail in any way.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{file} holds a pickled {refused[1]}, and loading that could run code. If you "
                "trust the file, open it yourself and save only its state_dict."
            ) from None
        raise UserError(f"{file} is damaged, or neither a torch nor a safetensors file.") from None
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not any(isinstance(v, Tensor) for v in content.values()):
        raise UserError(f"{file} holds no weights: not bare, nor under 'model' or 'state_dict'.")
    return dict(content)


def load_weights(model: nn.Module, path: str | Path, *, strict: bool = True) -> LoadReport:
    """Load a .safetensors, .pt or .pth file, a checkpoint, or a run's last weights.

    With `strict=False` it takes what fits and reports the rest, so a new head is fine. Loading
    nothing at all is always an error. Pickles are read with `weights_only=True`.
    """
    found = _locate(path)
    report = fit_weights(model, _read(found), found, strict=strict)
    level = logging.WARNING if str(report) else logging.INFO
    log.log(level, f"Loaded {len(report.loaded)} tensors from {found}. {report}".strip())
    return report


def fit_weights(
    model: nn.Module, state: dict[str, Any], source: Path, *, strict: bool
) -> LoadReport:
    model = unwrap(model)
    own = plain_state_dict(model)
    state = {plain_name(str(key)): value for key, value in state.items()}
    bare = {key.removeprefix("module."): value for key, value in state.items()}
    if len(bare.keys() & own.keys()) > len(state.keys() & own.keys()):
        state = bare
    reshaped = _buffers_to_reshape(model, state, strict=strict)
    own |= {key: state[key] for key in reshaped}
    fitting = {k: v for k, v in state.items() if k in own and _shape(own[k]) in (None, _shape(v))}
    # Others store a tied weight under one of its names, and old files have no batch counters.
    tied = {address(own[key]) for key in fitting} - {None}
    absent = [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    report = LoadReport(
        loaded=list(fitting),
        missing=[key for key in absent if address(own[key]) not in tied],
        unexpected=[key for key in state if key not in own],
        misshaped=[key for key in state if key in own and key not in fitting],
    )
    if (own and not fitting) or (strict and str(report)):
        extent = "do not fit" if fitting else "have nothing in common with"
        advice = ""
        if fitting and report.unexpected and not (report.missing or report.misshaped):
            advice = " If it makes a buffer as it runs, register that as None from the start."
        raise UserError(f"The weights in {source} {extent} this model ({report}).{advice}")
    for key, (module, leaf) in reshaped.items():
        like = next(
            (t for t in (getattr(module, leaf), *model.parameters()) if t is not None), None
        )
        device = "cpu" if like is None else like.device
        setattr(module, leaf, torch.empty_like(state[key], device=device))
    target = model.state_dict()  # It has the real keys, and the versions that some layers ask for.
    for key in list(target):
        if plain_name(key) in fitting:
            target[key] = shard_like(fitting[plain_name(key)], target[key])
        else:
            del target[key]
    model.load_state_dict(target, strict=False)
    return report


def _buffers_to_reshape(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool
) -> dict[str, tuple[nn.Module, str]]:
    """Buffers that took another shape as the saved model ran, each with its module and its name.

    Unless it must be the same model, only those count that are still None or empty.
    """
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "track_running_stats"):  # A norm layer's shapes are settings.
            continue
        for leaf, buffer in own_buffers(module).items():
            key = plain_name(f"{path}.{leaf}".lstrip("."))
            is_lazy = buffer is not None and nn.parameter.is_lazy(buffer)
            if is_lazy or not isinstance(state.get(key), Tensor):
                continue
            is_blank = buffer is None or not buffer.numel()
            if _shape(buffer) != state[key].shape and (strict or is_blank):
                found[key] = module, leaf
    return found


def _shape(value: Any) -> tuple[int, ...] | None:
    """None for what has no shape to compare: extra state, and the tensors of lazy layers."""
    is_known = isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if is_known else None
