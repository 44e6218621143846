"""Load a state dict into a model, report what does not fit, and check that weights are finite."""

from cmath import isfinite
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, is_lazy

from trainlib.checkpoint.encoding import Checksum, signature
from trainlib.distributed.fsdp import local_tensor, shard_like
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict, unwrap
from trainlib.errors import Diverged, UserError, name_some
from trainlib.internals.modules import own_buffers


@dataclass(frozen=True)
class LoadReport:
    """The keys of a load, by outcome. Missing and mis-shaped tensors keep their old values."""

    loaded: list[str]
    missing: list[str]
    unexpected: list[str]
    misshaped: list[str]

    def __str__(self) -> str:
        """List the keys that were not loaded. The text is empty if everything fitted."""
        problems = {
            "missing": self.missing,
            "unexpected": self.unexpected,
            "mis-shaped": self.misshaped,
        }
        return "; ".join(f"{kind}: {name_some(keys)}" for kind, keys in problems.items() if keys)


def load_matching_weights(
    model: nn.Module, state: dict[str, Any], source: Path, *, strict: bool
) -> LoadReport:
    """Load the entries of a state dict that fit the model, and report on all keys.

    Unlike `load_state_dict`, it sees through DDP and `torch.compile`, drops a prefix from the
    keys, resizes buffers, and shards tensors for FSDP. If it raises UserError, nothing is loaded.

    Args:
        model: The model to load into.
        state: The state dict to load.
        source: Where `state` was read from, for messages.
        strict: Whether every key must fit. Without it, it is still an error if most of `state` is
            unused while a part of the model gets no weights.
    """
    model = unwrap(model)
    expected = plain_state_dict(model)
    state = {plain_name(str(key)): value for key, value in state.items()}
    state = _without_prefix(state, expected)
    resized = _buffers_to_resize(model, state, strict=strict)
    expected |= {key: state[key] for key in resized}

    report = _compare(state, expected)
    is_incomplete = report.missing or report.misshaped
    if strict and (is_incomplete or report.unexpected):
        advice = ""
        if report.loaded and not is_incomplete:
            advice = " If it makes a buffer as it runs, register that as None from the start."
        raise UserError(f"The weights in {source} do not fit this model ({report}).{advice}")
    if is_incomplete and _is_mostly_unused(state, report):
        extent = "are mostly of no use to" if report.loaded else "have nothing in common with"
        raise UserError(
            f"The weights in {source} {extent} this model ({report}). If only a part of them is "
            "meant, load it in build_model, under the name that it has in the file: "
            'tl.load_weights(nn.ModuleDict({"encoder": model.backbone}), FILE, strict=False).'
        )

    if changed := changed_frozen({key: state[key] for key in report.loaded}, expected):
        base = next(
            filter(None, (getattr(m, "name_or_path", "") for m in model.modules())), "model"
        )
        raise UserError(
            f"{source} holds only checksums of its frozen weights, and the base {base} has "
            f"other values now, in {name_some(changed, 3)}. Build it as in training, from the "
            "same files."
        )

    for key, (module, name) in resized.items():
        # A buffer that is still None has no device, so it goes where the parameters are.
        candidates = (getattr(module, name), *model.parameters())
        device = next((tensor.device for tensor in candidates if tensor is not None), "cpu")
        setattr(module, name, torch.empty_like(state[key], device=device))

    # Start from the model's own state dict. It has the real keys of compiled submodules, and the
    # version metadata that some layers read while they load.
    to_load = model.state_dict()
    loaded = {key for key in report.loaded if not isinstance(state[key], Checksum)}
    for key in list(to_load):
        if plain_name(key) in loaded:
            to_load[key] = shard_like(state[plain_name(key)], to_load[key])
        else:
            del to_load[key]
    model.load_state_dict(to_load, strict=False)
    return report


def changed_frozen(state: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    """Return the keys at which `state` has a checksum that a model's `own` state does not match."""
    return [
        key
        for key, value in state.items()
        if isinstance(value, Checksum) and value.digest != signature(own[key].to(value.dtype))
    ]


def _compare(state: Mapping[str, object], expected: Mapping[str, object]) -> LoadReport:
    """Return the report of loading `state` into a model whose state dict is `expected`."""
    report = LoadReport(loaded=[], missing=[], unexpected=[], misshaped=[])
    for key, value in state.items():
        if key not in expected:
            report.unexpected.append(key)
        elif _shape(expected[key]) in (None, _shape(value)):
            report.loaded.append(key)
        else:
            report.misshaped.append(key)

    # Two kinds of absent keys do not count as missing. Other libraries store a tied weight under
    # only one of its names, and old files have no batch counters for BatchNorm.
    loaded_addresses = {address(expected[key]) for key in report.loaded} - {None}
    for key, value in expected.items():
        is_absent = key not in state and address(value) not in loaded_addresses
        if is_absent and not key.endswith("num_batches_tracked"):
            report.missing.append(key)
    return report


def _without_prefix(state: dict[str, Any], expected: Mapping[str, object]) -> dict[str, Any]:
    """Return the state without the key prefix whose removal makes the most keys match `expected`.

    The candidates are no prefix, DDP's "module.", and each dotted start that all keys share.
    """
    candidates = ["", "module."]
    first_key = next(iter(state), "")
    for prefix in accumulate(f"{part}." for part in first_key.split(".")):  # "a.", "a.b.", ...
        if all(key.startswith(prefix) for key in state):
            candidates.append(prefix)

    def count_matches(prefix: str) -> int:
        return sum(key.removeprefix(prefix) in expected for key in state)

    best = max(candidates, key=count_matches)
    return {key.removeprefix(best): value for key, value in state.items()}


def _is_mostly_unused(state: Mapping[str, object], report: LoadReport) -> bool:
    """Return whether under half of the keys are loaded, or over half of the elements unexpected.

    The elements of mis-shaped tensors do not count as unused, since an old head can be very large.
    """
    if 2 * len(report.loaded) < max(len(state), 1):
        return True
    sizes = {key: value.numel() for key, value in state.items() if isinstance(value, Tensor)}
    unexpected_size = sum(sizes.get(key, 0) for key in report.unexpected)
    return 2 * unexpected_size > sum(sizes.values())


def _buffers_to_resize(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool
) -> dict[str, tuple[nn.Module, str]]:
    """Return the buffers that must take the shape in `state`, as `{key: (module, buffer name)}`.

    A buffer such as a cache can change its shape while the model runs. Without `strict`, the state
    may be another model's, so only buffers that are still None or empty are resized.
    """
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "track_running_stats"):  # A norm layer's buffers have a fixed shape.
            continue
        for name, buffer in own_buffers(module).items():
            key = plain_name(f"{path}.{name}".lstrip("."))
            # A lazy layer resizes its own buffers as it loads.
            if isinstance(buffer, UninitializedBuffer) or not isinstance(state.get(key), Tensor):
                continue
            is_empty = buffer is None or not buffer.numel()
            if _shape(buffer) != state[key].shape and (strict or is_empty):
                found[key] = module, name
    return found


def _shape(value: Any) -> tuple[int, ...] | None:
    """Return a tensor's shape, or None for a lazy layer's tensor and for what is no tensor."""
    is_tensor = isinstance(value, Tensor) and not is_lazy(value)
    return value.shape if is_tensor or isinstance(value, Checksum) else None


def keys_that_must_be_finite(model: nn.Module) -> list[str]:
    """Return the state-dict keys of the trainable parameters and the running norm statistics.

    Other buffers and frozen parameters are left out: a mask may well hold infinities.
    """
    model = unwrap(model)
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    for name, _ in model.named_buffers():
        if name.endswith(("running_mean", "running_var")):
            names.append(name)
    return [plain_name(name) for name in names]


def check_finite(state: Mapping[str, Any], keys: list[str]) -> None:
    """Raise `Diverged` if a tensor under one of these keys holds NaN or infinity."""
    not_finite = []
    for key in keys:
        if torch.is_tensor(state.get(key)):
            tensor = local_tensor(state[key])
            # A finite sum is a fast proof. The slow test is needed only because a sum can overflow.
            if not (isfinite(tensor.sum()) or tensor.isfinite().all()):
                not_finite.append(key)
    if not_finite:
        raise Diverged(
            f"Not saving weights that are no longer finite: {name_some(not_finite)}. "
            "Try a lower lr."
        )
