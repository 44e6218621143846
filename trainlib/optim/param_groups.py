"""Sort a model's parameters into groups with their own learning rate and weight decay."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainlib.arguments import check_options
from trainlib.distributed.unwrapping import plain_name
from trainlib.errors import UserError, did_you_mean

_SECTION = "optimizer.paramwise_options"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


@dataclass
class Rule:
    match: str
    lr_mult: float = 1.0
    decay_mult: float | None = None
    freeze: bool = False


@dataclass
class Options:
    bias_lr_mult: float = 1.0
    bias_decay_mult: float | None = None
    norm_decay_mult: float | None = None
    embedding_decay_mult: float | None = None
    layer_decay: float | None = None
    layers: Sequence[str] | None = None
    rules: Sequence[Mapping[str, Any]] = ()


@dataclass
class _Entry:
    parameter: nn.Parameter
    names: list[str] = field(default_factory=list)  # Several, if it is tied.
    kind: str = ""  # "norm", "embedding", "bias", or none of them.

    def matches(self, pattern: str) -> bool:
        """A pattern is a glob for the whole name, or for the name of a module around it."""
        return any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in self.names)


def build_groups(
    model: nn.Module, lr: float, weight_decay: float | None, options: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """One named group for each distinct pair of multipliers. It applies the rules' `freeze`."""
    settings = Options(**check_options(Options, options, _SECTION))
    rules = [Rule(**check_options(Rule, rule, f"{_SECTION}.rules")) for rule in settings.rules]
    for owner in (settings, *rules):
        for name, value in vars(owner).items():
            if isinstance(value, float) and not value >= 0:
                raise UserError(f"{_SECTION}: {name} must be 0 or more, not {value}.")
            if name.endswith("decay_mult") and value is not None and weight_decay is None:
                raise UserError(f"{_SECTION}: {name} needs optimizer.weight_decay to be set.")
    entries = _entries(model)
    chosen = _first_rules(entries, rules)
    depths = _depths(entries, settings.layers) if settings.layer_decay else [0] * len(entries)
    exempt, top = _exempt_from_decay(model), max(depths, default=0)

    groups: dict[tuple[float, float], dict[str, Any]] = {}
    for entry, rule, depth in zip(entries, chosen, depths, strict=True):
        if rule and rule.freeze:
            entry.parameter.requires_grad_(False)
        if not entry.parameter.requires_grad:
            continue
        lr_mult = settings.bias_lr_mult if entry.kind == "bias" else 1.0
        decay_mult = getattr(settings, f"{entry.kind}_decay_mult", None)
        labels = [entry.kind] if lr_mult != 1 or decay_mult not in (None, 1) else []
        if any(map(entry.matches, exempt)):
            decay_mult, labels = 0.0, labels or ["no_decay"]
        if settings.layer_decay:
            lr_mult *= settings.layer_decay ** (top - depth)
            labels.insert(0, f"layer{depth}")
        if rule:
            lr_mult *= rule.lr_mult
            decay_mult = decay_mult if rule.decay_mult is None else rule.decay_mult
            labels.insert(0, rule.match)
        decay_mult = 1.0 if decay_mult is None or weight_decay == 0 else decay_mult
        group = groups.setdefault((lr_mult, decay_mult), {"params": [], "name": {}})
        group["params"].append((entry.names[0], entry.parameter))
        group["name"][".".join(labels) or "default"] = None

    taken: set[str] = set()
    for (lr_mult, decay_mult), group in groups.items():
        name = "+".join(group["name"])
        name += f"#{len(taken)}" if name in taken else ""
        taken.add(name)
        group.update(name=name, lr=lr * lr_mult, lr_mult=lr_mult)
        if decay_mult != 1:
            group["weight_decay"] = (weight_decay or 0.0) * decay_mult
    return list(groups.values())


def _is_norm(module: nn.Module) -> bool:
    # Not a layer that only has "Norm" in its name, such as Tacotron's ConvNorm.
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return False
    return any(re.search(r"Norm(\dd)?$", cls.__name__) for cls in type(module).__mro__)


def _entries(model: nn.Module) -> list[_Entry]:
    entries: dict[int, _Entry] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        entry = entries.setdefault(id(parameter), _Entry(parameter))
        entry.names.append(plain_name(name))
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if _is_norm(owner):
            entry.kind = "norm"
        elif isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            entry.kind = "embedding"
        elif re.fullmatch(r"bias|bias_\w+|\w+_bias", leaf):  # RNNs and attention have the others.
            entry.kind = entry.kind or "bias"
    return list(entries.values())


def _no_match(what: str, pattern: str, entries: list[_Entry]) -> UserError:
    names = [name for entry in entries for name in entry.names]
    modules = list(dict.fromkeys(name.partition(".")[0] for name in names))
    hint = did_you_mean(pattern, modules + names)
    hint = hint if hint.startswith("Did") else did_you_mean(pattern, modules)
    return UserError(f"{_SECTION}: the {what} '{pattern}' matches no parameter. {hint}")


def _first_rules(entries: list[_Entry], rules: list[Rule]) -> list[Rule | None]:
    chosen = [next((rule for rule in rules if e.matches(rule.match)), None) for e in entries]
    for rule in rules:
        if not any(entry.matches(rule.match) for entry in entries):
            raise _no_match("rule", rule.match, entries)
        if not any(rule is used for used in chosen):
            raise UserError(
                f"{_SECTION}: earlier rules take all that '{rule.match}' matches. Move it up."
            )
    return chosen


def _depths(entries: list[_Entry], layers: Sequence[str] | None) -> list[int]:
    """Each parameter's layer, counted from the input."""
    if layers is not None:  # What no pattern matches lies on top.
        for pattern in layers:
            if not any(entry.matches(pattern) for entry in entries):
                raise _no_match("layer", pattern, entries)
        return [
            next((i for i, p in enumerate(layers) if e.matches(p)), len(layers)) for e in entries
        ]
    # Each numbered block (blocks.3, layer2.0) is a layer, as are all before and all after them.
    found = [re.match(r"(.*?\.)??\d+\.", entry.names[0]) for entry in entries]
    blocks = [match[0] if match else None for match in found]
    if not any(blocks):
        blocks = [entry.names[0].partition(".")[0] for entry in entries]
    last = max((index for index, block in enumerate(blocks) if block), default=0)
    depths: dict[str, int] = {}
    result, current = [], "(stem)"
    for index, block in enumerate(blocks):
        current = "(head)" if index > last else block or current
        result.append(depths.setdefault(current, len(depths)))
    return result


def _exempt_from_decay(model: nn.Module) -> list[str]:
    return [
        plain_name(f"{path}.{name}" if path else name)
        for path, module in model.named_modules()
        if callable(listing := getattr(module, "no_weight_decay", None))
        for name in listing()
    ]
