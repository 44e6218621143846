"""Sort a model's parameters into groups with their own learning rate and weight decay."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer

from trainlib.arguments import check_options
from trainlib.distributed.unwrapping import plain_name
from trainlib.errors import UserError, did_you_mean

_SECTION = "optimizer.paramwise_options"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
# Parts side by side are towers, unless the name shows a stem, a head, or a next stage.
_ONE_LAYER = r"^embed|(^|_)(stem|patch_embed|head|classifier|proj\w*|predictor|fc)s?\d*$"
_NEXT_STAGE = (
    r"^(block|layer|stage|body|encoder$|neck|mid|up|down|fc|out)|decoder|(res|conv|enc|dec)_?\d"
)

Layer = set[nn.Parameter]


@dataclass
class Rule:
    match: str
    lr_mult: float = 1.0
    decay_mult: float | None = None
    freeze: bool = False
    optimizer: Literal["muon", "rest"] | None = None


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
class Entry:
    """A parameter, and how it is to be trained."""

    parameter: nn.Parameter
    names: list[str] = field(default_factory=list)  # Several, if it is tied.
    kind: str = ""  # "norm", "embedding", "bias", or none of them.
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    label: str = "default"  # What has set those two.
    optimizer: str = "muon"  # Which of the two gets it, where there is `rest`.

    def matches(self, pattern: str) -> bool:
        """A pattern is a glob for the whole name, or for the name of a module around it."""
        return any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in self.names)


def sort_parameters(
    model: nn.Module, options: Mapping[str, Any], *, has_decay: bool, has_rest: bool
) -> list[Entry]:
    """What `paramwise_options` make of each parameter. It applies the rules' `freeze`."""
    settings = Options(**check_options(Options, options, _SECTION))
    rules = [Rule(**check_options(Rule, rule, f"{_SECTION}.rules")) for rule in settings.rules]
    for owner in (settings, *rules):
        for name, value in vars(owner).items():
            if isinstance(value, float) and not value >= 0:
                raise UserError(f"{_SECTION}: {name} must be 0 or more, not {value}.")
            if name.endswith("decay_mult") and value is not None and not has_decay:
                raise UserError(f"{_SECTION}: {name} needs optimizer.weight_decay to be set.")
            if name == "optimizer" and value is not None and not has_rest:
                raise UserError(f"{_SECTION}: a rule's `optimizer` needs optimizer.rest to be set.")
    entries = _entries(model)
    chosen = _first_rules(entries, rules)
    for entry, rule in zip(entries, chosen, strict=True):
        if rule and rule.freeze:
            entry.parameter.requires_grad_(False)
    heights = _heights(model, entries, settings.layers) if settings.layer_decay else {}
    exempt, deepest = _exempt_from_decay(model), max(heights.values(), default=0)
    hidden = _hidden_matrices(model, entries) if has_rest else set()

    for entry, rule in zip(entries, chosen, strict=True):
        entry.optimizer = "muon" if id(entry) in hidden else "rest"
        entry.lr_mult = settings.bias_lr_mult if entry.kind == "bias" else 1.0
        decay_mult = getattr(settings, f"{entry.kind}_decay_mult", None)
        labels = [entry.kind] if entry.lr_mult != 1 or decay_mult not in (None, 1) else []
        if any(map(entry.matches, exempt)):
            decay_mult, labels = 0.0, labels or ["no_decay"]
        if settings.layer_decay:
            entry.lr_mult *= settings.layer_decay ** heights[entry.parameter]
            labels.insert(0, f"layer{deepest - heights[entry.parameter]}")
        if rule:
            entry.lr_mult *= rule.lr_mult
            entry.optimizer = rule.optimizer or entry.optimizer
            decay_mult = decay_mult if rule.decay_mult is None else rule.decay_mult
            labels.insert(0, rule.match)
        entry.decay_mult = 1.0 if decay_mult is None else decay_mult
        entry.label = ".".join(labels) or "default"
    return entries


def build_groups(
    entries: list[Entry], lr: float | None, weight_decay: float | None, default_decay: Any
) -> list[dict[str, Any]]:
    """One group for each distinct pair of multipliers. Those with something to train come first."""
    members: dict[tuple[float, float], list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: not entry.parameter.requires_grad):
        decay_mult = 1.0 if weight_decay == 0 else entry.decay_mult
        members.setdefault((entry.lr_mult, decay_mult), []).append(entry)
    if weight_decay is None:
        weight_decay = default_decay if isinstance(default_decay, float) else 0.0

    groups: list[dict[str, Any]] = []
    for (lr_mult, decay_mult), own in members.items():
        trainable = [entry for entry in own if entry.parameter.requires_grad]
        name = "+".join(dict.fromkeys(entry.label for entry in trainable or own))
        if any(group["name"] == name for group in groups):
            name += f"#{len(groups)}"
        groups.append({"name": name, "params": [(e.names[0], e.parameter) for e in own]})
        if lr is not None:
            groups[-1].update(lr=lr * lr_mult, lr_mult=lr_mult)
        elif lr_mult != 1:
            raise UserError(f"{_SECTION}: the rate of '{name}' is a multiple of lr, which is null.")
        if decay_mult != 1:
            groups[-1]["weight_decay"] = weight_decay * decay_mult
    return groups


def add_group(optimizer: Optimizer, model: nn.Module, param_group: dict[str, Any]) -> None:
    """torch's `add_param_group`, which needs no names, and takes from the group that has them."""
    groups, given = optimizer.param_groups, param_group["params"]
    listed = [given] if isinstance(given, Tensor) else given
    moving = dict.fromkeys(entry[1] if isinstance(entry, tuple) else entry for entry in listed)
    if any(group.get("added") and moving.keys() == set(group["params"]) for group in groups):
        return  # A resume has brought this very group back.
    for group in groups:
        held = zip(group.get("param_names", ()), group["params"], strict=True)
        kept = {name: parameter for name, parameter in held if parameter not in moving}
        group.update(param_names=list(kept), params=list(kept.values()))
    known = {id(parameter): plain_name(name) for name, parameter in model.named_parameters()}
    names = [known.get(id(p), f"#{len(groups)}.{index}") for index, p in enumerate(moving)]
    added = {"params": list(moving), "param_names": names, "added": True}
    type(optimizer).add_param_group(optimizer, param_group | added)


def _hidden_matrices(model: nn.Module, entries: list[Entry]) -> set[int]:
    """The ids of the entries for Muon: matrices and kernels, but no embedding or output layer."""

    def is_matrix(entry: Entry) -> bool:
        leaf = entry.names[0].rpartition(".")[2].lower()
        is_bare_embedding = "weight" not in leaf and re.search("emb|pos|tok|cls", leaf)
        return entry.parameter.ndim >= 2 and not entry.kind and not is_bare_embedding

    matrices = list(filter(is_matrix, entries))
    # transformers and timm name the output layer. Otherwise it is the last, or the head's last.
    getters = [getattr(model, name, None) for name in ("get_output_embeddings", "get_classifier")]
    heads = [getter() for getter in getters if callable(getter)]
    heads += [getattr(model, name, None) for name in ("lm_head", "head", "classifier")]
    head = next((each for each in heads if isinstance(each, nn.Module)), model)
    in_head = {id(parameter) for parameter in head.parameters()}
    output = [entry for entry in entries if id(entry.parameter) in in_head]
    output = [entry for entry in output if entry.parameter.ndim >= 2 and entry.kind != "norm"][-1:]
    return {id(entry) for entry in matrices} - set(map(id, output))


def is_norm(module: nn.Module) -> bool:
    # Not a layer that only has "Norm" in its name, such as Tacotron's ConvNorm.
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return False
    return any(re.search(r"Norm(\dd)?$", cls.__name__) for cls in type(module).__mro__)


def _entries(model: nn.Module) -> list[Entry]:
    entries: dict[int, Entry] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        entry = entries.setdefault(id(parameter), Entry(parameter))
        entry.names.append(plain_name(name))
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if is_norm(owner):
            entry.kind = "norm"
        elif isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            entry.kind = "embedding"
        elif re.fullmatch(r"bias|bias_\w+|\w+_bias", leaf):  # RNNs and attention have the others.
            entry.kind = entry.kind or "bias"
    return list(entries.values())


def _no_match(what: str, pattern: str, entries: list[Entry]) -> UserError:
    names = [name for entry in entries for name in entry.names]
    modules = list(dict.fromkeys(name.partition(".")[0] for name in names))
    hint = did_you_mean(pattern, modules + names)
    hint = hint if hint.startswith("Did") else did_you_mean(pattern, modules)
    return UserError(f"{_SECTION}: the {what} '{pattern}' matches no parameter. {hint}")


def _first_rules(entries: list[Entry], rules: list[Rule]) -> list[Rule | None]:
    chosen = [next((rule for rule in rules if e.matches(rule.match)), None) for e in entries]
    for rule in rules:
        if not any(entry.matches(rule.match) for entry in entries):
            raise _no_match("rule", rule.match, entries)
        if not any(rule is used for used in chosen):
            raise UserError(
                f"{_SECTION}: earlier rules take all that '{rule.match}' matches. Move it up."
            )
    return chosen


def _heights(
    model: nn.Module, entries: list[Entry], patterns: Sequence[str] | None
) -> dict[nn.Parameter, int]:
    """How many layers lie above each parameter. For one that trains, frozen layers do not count."""
    everything = {entry.parameter for entry in entries}
    heights: dict[nn.Parameter, int] = {}
    for counted in (everything, {p for p in everything if p.requires_grad}):
        if patterns is not None:  # What no pattern matches lies on top.
            layers = [*(_matching(pattern, entries) for pattern in patterns), counted]
        elif len(layers := _layers(model, counted)) <= 2:  # No numbered block counts.
            layers = [set(model.parameters(recurse=False))]
            layers += [set(child.parameters()) for child in model.children()]
        first = {p: i for i, layer in reversed(list(enumerate(layers))) for p in layer & counted}
        used = sorted(set(first.values()), reverse=True)
        heights |= {parameter: used.index(index) for parameter, index in first.items()}
    return heights


def _matching(pattern: str, entries: list[Entry]) -> Layer:
    if matching := {entry.parameter for entry in entries if entry.matches(pattern)}:
        return matching
    raise _no_match("layer", pattern, entries)


def _layers(module: nn.Module, counted: Layer, title: str = "") -> list[Layer]:
    """The stem, each counted block, and the head. A module with no blocks is one layer."""
    if _is_from_timm(module):
        return _timm_layers(module, counted)
    layers = [set(module.parameters(recurse=False))]
    for name, child in module.named_children():
        whole, own = set(child.parameters()), _layers(child, counted, name)
        follows = isinstance(module, nn.Sequential) or bool(re.search(_NEXT_STAGE, name))
        is_network = any(map(_is_from_timm, child.modules())) or re.search("tower|branch", title)
        if whole and name.isdigit() and not is_network:
            own, follows = [set(), whole, set()] if whole & counted else [set(), set()], True
        elif re.search(_ONE_LAYER, name):
            own = [whole]
        if len(layers) == 1 or len(own) == 1:
            layers[-1:] = [layers[-1] | own[0], *own[1:]]
        elif follows and len(own) > 2:  # What lies between two blocks belongs to the lower one.
            layers[-2:] = [layers[-2] | layers[-1] | own[0], *own[1:]]
        else:  # Towers are lined up at the top.
            pairs = zip_longest(layers[::-1], own[::-1], fillvalue=Layer())
            layers = [ours | theirs for ours, theirs in pairs][::-1]
    return layers


def _is_from_timm(module: nn.Module) -> bool:
    return hasattr(type(module), "group_matcher") and "timm" in sys.modules


def _timm_layers(model: Any, counted: Layer) -> list[Layer]:
    # The blank name matches nothing, so the last group is the head's even if there is no head.
    padded = SimpleNamespace(named_parameters=lambda: [*model.named_parameters(), ("", None)])
    group = sys.modules["timm"].models.group_parameters
    *below, head = map(set, group(padded, model.group_matcher(False), return_values=True).values())
    return [set(), *(layer for layer in below if layer & counted), head]


def _exempt_from_decay(model: nn.Module) -> list[str]:
    return [
        plain_name(f"{path}.{name}" if path else name)
        for path, module in model.named_modules()
        if callable(listing := getattr(module, "no_weight_decay", None))
        for name in listing()
    ]
