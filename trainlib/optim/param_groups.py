"""Sort a model's parameters into groups with their own learning rate and weight decay."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from trainlib.arguments import check_options
from trainlib.distributed.unwrapping import plain_name
from trainlib.errors import UserError, did_you_mean
from trainlib.optim.groups import ParamGroup
from trainlib.optim.layer_decay import count_layers_above

_SECTION = "optimizer.paramwise_options"
_LINEAR_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


@dataclass
class Rule:
    """An item of `paramwise_options.rules`."""

    match: str
    lr_mult: float = 1.0
    decay_mult: float | None = None
    freeze: bool = False
    optimizer: Literal["muon", "rest"] | None = None


@dataclass
class ParamwiseOptions:
    """The keys of `paramwise_options`, which docs/optimization.md explains."""

    bias_lr_mult: float = 1.0
    bias_decay_mult: float | None = None
    norm_decay_mult: float | None = None
    embedding_decay_mult: float | None = None
    layer_decay: float | None = None
    layers: Sequence[str] | None = None
    rules: Sequence[Mapping[str, Any]] = ()


@dataclass
class ParamSettings:
    """A parameter, and how it is to be trained."""

    tensor: nn.Parameter
    name: str
    all_names: list[str]  # Several, if it is tied.
    labels: list[str]  # What has set the two multipliers. Groups are named after them.
    kind: Literal["norm", "embedding", "bias", ""] = ""
    rule: Rule | None = None  # The first that matches.
    lr_mult: float = 1.0
    decay_mult: float = 1.0
    optimizer: Literal["muon", "rest"] = "rest"  # It matters only if there are two optimizers.

    @property
    def is_trainable(self) -> bool:
        return self.tensor.requires_grad

    def matches(self, pattern: str) -> bool:
        """Return whether a glob matches the parameter's name, or that of a module around it."""
        return any(
            fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
            for name in self.all_names
        )


def resolve_paramwise_options(
    model: nn.Module, paramwise_options: Mapping[str, Any], *, has_decay: bool, has_rest: bool
) -> list[ParamSettings]:
    """Return the settings of each parameter, and freeze the parameters whose rule says so.

    Args:
        model: The plain model.
        paramwise_options: The user's options, which are checked here.
        has_decay: Whether the user has set a weight decay.
        has_rest: Whether there is a second optimizer beside Muon.
    """
    options = ParamwiseOptions(**check_options(ParamwiseOptions, paramwise_options, _SECTION))
    rules = [Rule(**check_options(Rule, rule, f"{_SECTION}.rules")) for rule in options.rules]
    for record in (options, *rules):
        _check_values(vars(record), has_decay=has_decay, has_rest=has_rest)

    params = _list_parameters(model)
    _assign_rules(params, rules)
    no_decay = _no_weight_decay_patterns(model)
    for param in params:
        if param.rule and param.rule.freeze:
            param.tensor.requires_grad_(False)
        _apply_options_for_kind(param, options)
        if any(map(param.matches, no_decay)):
            param.decay_mult = 0.0
            param.labels = param.labels or ["no_decay"]
    if options.layer_decay:
        _apply_layer_decay(model, params, options.layer_decay, options.layers)
    if has_rest:
        _assign_hidden_matrices_to_muon(model, params)
    for param in params:
        if param.rule:
            _apply_rule(param, param.rule)
    return params


def _check_values(values: Mapping[str, object], *, has_decay: bool, has_rest: bool) -> None:
    """Raise for a negative number, or for an option that lacks its `weight_decay` or `rest`."""
    for name, value in values.items():
        if value is None:
            continue
        if isinstance(value, float) and not value >= 0:  # NaN fails too.
            raise UserError(f"{_SECTION}: {name} must be 0 or more, not {value}.")
        if name.endswith("decay_mult") and not has_decay:
            raise UserError(f"{_SECTION}: {name} needs optimizer.weight_decay to be set.")
        if name == "optimizer" and not has_rest:
            raise UserError(f"{_SECTION}: a rule's `optimizer` needs optimizer.rest to be set.")


def _list_parameters(model: nn.Module) -> list[ParamSettings]:
    """Return each parameter once, with its names and its kind, and the default settings."""
    params: dict[nn.Parameter, ParamSettings] = {}
    for path, tensor in model.named_parameters(remove_duplicate=False):
        name = plain_name(path)
        param = params.setdefault(tensor, ParamSettings(tensor, name, all_names=[], labels=[]))
        param.all_names.append(name)
        module_path, _, attribute = path.rpartition(".")
        module = model.get_submodule(module_path)
        if is_norm(module):
            param.kind = "norm"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
            param.kind = "embedding"
        elif re.fullmatch(r"bias|bias_\w+|\w+_bias", attribute):  # As bias_ih_l0 and in_proj_bias.
            param.kind = param.kind or "bias"
    return list(params.values())


def is_norm(module: nn.Module) -> bool:
    """Return whether the module's class, or a base class, is named like ...Norm or ...Norm2d."""
    if isinstance(module, _LINEAR_LAYERS):  # Tacotron's ConvNorm, say, is a convolution.
        return False
    return any(re.search(r"Norm(\dd)?$", cls.__name__) for cls in type(module).__mro__)


def _assign_rules(params: list[ParamSettings], rules: list[Rule]) -> None:
    """Give each parameter the first rule that matches it. Raise for a rule that gets none."""
    for rule in rules:
        matched = _find_matches(params, rule.match, "rule")
        if all(param.rule for param in matched):
            raise UserError(
                f"{_SECTION}: earlier rules take all that '{rule.match}' matches. Move it up."
            )
        for param in matched:
            param.rule = param.rule or rule


def _find_matches(params: list[ParamSettings], pattern: str, what: str) -> list[ParamSettings]:
    """Return the parameters that a rule's or a layer's pattern matches. Raise if there is none."""
    matched = [param for param in params if param.matches(pattern)]
    if matched:
        return matched
    names = [name for param in params for name in param.all_names]
    top_modules = list(dict.fromkeys(name.partition(".")[0] for name in names))
    hint = did_you_mean(pattern, top_modules + names)
    if not hint.startswith("Did"):  # Nothing is close, and a list of all names would be too long.
        hint = did_you_mean(pattern, top_modules)
    raise UserError(f"{_SECTION}: the {what} '{pattern}' matches no parameter. {hint}")


def _no_weight_decay_patterns(model: nn.Module) -> list[str]:
    """Return the full names of what the model's modules list in `no_weight_decay()`, as in timm."""
    patterns = []
    for path, module in model.named_modules():
        list_names = getattr(module, "no_weight_decay", None)
        if callable(list_names):
            for name in list_names():
                patterns.append(plain_name(f"{path}.{name}".lstrip(".")))
    return patterns


def _apply_options_for_kind(param: ParamSettings, options: ParamwiseOptions) -> None:
    """Apply `bias_lr_mult` and the decay multiplier for the parameter's kind."""
    if param.kind == "bias":
        param.lr_mult = options.bias_lr_mult
    decay_mult = getattr(options, f"{param.kind}_decay_mult", None)
    if decay_mult is not None:
        param.decay_mult = decay_mult
    if param.lr_mult != 1 or param.decay_mult != 1:
        param.labels.append(param.kind)


def _apply_layer_decay(
    model: nn.Module, params: list[ParamSettings], decay: float, patterns: Sequence[str] | None
) -> None:
    """Multiply each parameter's rate by `decay` once for each layer above it."""
    listed = None
    if patterns is not None:
        matches = [_find_matches(params, pattern, "layer") for pattern in patterns]
        listed = [{param.tensor for param in matched} for matched in matches]
    layers_above = count_layers_above(model, listed)
    top = max(layers_above.values(), default=0)
    for param in params:
        height = layers_above[param.tensor]
        param.lr_mult *= decay**height
        param.labels.insert(0, f"layer{top - height}")


def _assign_hidden_matrices_to_muon(model: nn.Module, params: list[ParamSettings]) -> None:
    """Give Muon the matrices and kernels, except for embeddings and the output layer's weight."""
    matrices = [param for param in params if param.tensor.ndim >= 2 and param.kind != "norm"]
    in_head = set(_find_head(model).parameters())
    output = next((param for param in reversed(matrices) if param.tensor in in_head), None)
    for param in matrices:
        attribute = param.name.rpartition(".")[2].lower()
        # An embedding that is a bare parameter, such as pos_embed or cls_token.
        is_embedding = "weight" not in attribute and re.search("emb|pos|tok|cls", attribute)
        if not param.kind and not is_embedding and param is not output:
            param.optimizer = "muon"


def _find_head(model: nn.Module) -> nn.Module:
    """Return the module whose last matrix is the output layer: a named head, or else the model."""
    candidates = []
    for name in ("get_output_embeddings", "get_classifier"):  # Of transformers and timm.
        getter = getattr(model, name, None)
        if callable(getter):
            candidates.append(getter())
    candidates += [getattr(model, name, None) for name in ("lm_head", "head", "classifier")]
    return next((head for head in candidates if isinstance(head, nn.Module)), model)


def _apply_rule(param: ParamSettings, rule: Rule) -> None:
    """Multiply the parameter's rate by the rule's `lr_mult`, and replace its other settings."""
    param.lr_mult *= rule.lr_mult
    if rule.decay_mult is not None:
        param.decay_mult = rule.decay_mult
    param.optimizer = rule.optimizer or param.optimizer
    param.labels.insert(0, rule.match)


def build_groups(
    params: list[ParamSettings], lr: float | None, weight_decay: float | None, default_decay: float
) -> list[ParamGroup]:
    """Return a named group for each distinct pair of multipliers. Trainable parameters come first.

    `lr` and `weight_decay` are the optimizer's, or None if it is given none. `default_decay` is
    the weight decay that its class then uses.
    """
    by_multipliers: dict[tuple[float, float], list[ParamSettings]] = {}
    for param in sorted(params, key=lambda param: not param.is_trainable):
        decay_mult = 1.0 if weight_decay == 0 else param.decay_mult  # Any multiple of 0 is 0.
        by_multipliers.setdefault((param.lr_mult, decay_mult), []).append(param)
    if weight_decay is None:
        weight_decay = default_decay

    groups: dict[str, ParamGroup] = {}
    for (lr_mult, decay_mult), members in by_multipliers.items():
        name = _group_name(members)
        if name in groups:
            name += f"#{len(groups)}"
        group: ParamGroup = {"name": name, "params": [(p.name, p.tensor) for p in members]}
        if lr is not None:
            group.update(lr=lr * lr_mult, lr_mult=lr_mult)
        elif lr_mult != 1:
            raise UserError(f"{_SECTION}: the rate of '{name}' is a multiple of lr, which is null.")
        if decay_mult != 1:
            group["weight_decay"] = weight_decay * decay_mult
        groups[name] = group
    return list(groups.values())


def _group_name(members: list[ParamSettings]) -> str:
    """Return a name such as "bias+norm", from the trainable members' labels or else from all."""
    trainable = [param for param in members if param.is_trainable]
    labels = [".".join(param.labels) or "default" for param in trainable or members]
    return "+".join(dict.fromkeys(labels))
