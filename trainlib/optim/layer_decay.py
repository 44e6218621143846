"""Divide a model into layers, for `layer_decay`."""

import re
import sys
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

from torch import nn

Layer = set[nn.Parameter]

# Submodules side by side are taken for parallel towers, unless their names say otherwise.
# A stem or a head is one layer, even if it has numbered parts.
_STEM_OR_HEAD = r"^embed|(^|_)(stem|patch_embed|head|classifier|proj\w*|predictor|fc)s?\d*$"
# A stage comes after the submodule before it.
_NEXT_STAGE = (
    r"^(block|layer|stage|body|encoder$|neck|mid|up|down|fc|out)|decoder|(res|conv|enc|dec)_?\d"
)


def count_layers_above(model: nn.Module, listed: list[Layer] | None) -> dict[nn.Parameter, int]:
    """Return for each parameter how many layers lie between it and the model's output.

    For a trainable parameter, frozen layers do not count. For a frozen one all layers count, so
    that it has a fitting rate if it is thawed.

    Args:
        model: The model.
        listed: The user's list of layers, from the input on. The parameters that are in none of
            them form the top layer. With None, the layers are found from the model's structure.
    """
    everything = set(model.parameters())
    trainable = {parameter for parameter in everything if parameter.requires_grad}
    layers_above: dict[nn.Parameter, int] = {}
    for counted in (everything, trainable):  # The second count overwrites the first.
        # As the last layer, `counted` takes all that the listed layers leave.
        layers = _find_layers(model, counted) if listed is None else [*listed, counted]
        # A parameter belongs to the first layer that has it. Layers that get none are skipped.
        unassigned = set(counted)
        nonempty = []
        for layer in layers:
            if layer & unassigned:
                nonempty.append(layer & unassigned)
                unassigned -= layer
        for height, layer in enumerate(reversed(nonempty)):
            layers_above |= dict.fromkeys(layer, height)
    return layers_above


def _find_layers(model: nn.Module, counted: Layer) -> list[Layer]:
    """Return the model's layers from the input on: by its blocks, or else by its submodules."""
    layers = _split_at_blocks(model, counted)
    if len(layers) > 2:  # There is a block between the stem and the head.
        return layers
    submodules = [set(child.parameters()) for child in model.children()]
    return [set(model.parameters(recurse=False)), *submodules]


def _split_at_blocks(module: nn.Module, counted: Layer, module_name: str = "") -> list[Layer]:
    """Return a module's parameters as [stem, *blocks, head], or as one layer if it has no blocks.

    A block is a submodule whose name is a number, as in `nn.Sequential` and `nn.ModuleList`. The
    stem is what comes before the first block, and the head is what comes after the last. Either
    may be empty. So the children `embed`, `blocks`, `norm` and `fc` give
    [embed, blocks.0, blocks.1, ..., norm and fc].

    Args:
        module: The module to split. Each child is split in turn, and joined to those before it.
        counted: A block that has none of these parameters is left out.
        module_name: The module's attribute name in its parent, such as "towers".
    """
    if _is_from_timm(module):
        return _timm_layers(module, counted)
    layers = [set(module.parameters(recurse=False))]
    for name, child in module.named_children():
        parameters = set(child.parameters())
        # A numbered child is no block if it is a whole network, as in a list of towers.
        has_timm_model = any(map(_is_from_timm, child.modules()))
        is_network = has_timm_model or re.search("tower|branch", module_name)
        is_block = parameters and name.isdigit() and not is_network
        if is_block:
            blocks = [parameters] if parameters & counted else []
            child_layers = [set(), *blocks, set()]
        elif re.search(_STEM_OR_HEAD, name):
            child_layers = [parameters]
        else:
            child_layers = _split_at_blocks(child, counted, name)
        is_next_stage = (
            is_block or isinstance(module, nn.Sequential) or re.search(_NEXT_STAGE, name)
        )
        layers = _join(layers, child_layers, in_series=bool(is_next_stage))
    return layers


def _join(first: list[Layer], second: list[Layer], *, in_series: bool) -> list[Layer]:
    """Merge the layers of two parts. Each is [stem, *blocks, head], or a single layer.

    With s for a stem, b for a block, h for a head, and | for parameters that share a layer:

        A single layer:  [x] and [s, b, h]             give [x|s, b, h]
                         [s, b, h] and [x]             give [s, b, h|x]
        In series:       [s, b, h] and [S, B, H]       give [s, b|h|S, B, H]
        In parallel:     [s, b0, b1, h] and [S, B, H]  give [s, b0|S, b1|B, h|H]

    A second part whose blocks were all left out, [S, H], always counts as parallel.
    """
    stem, *above_stem = second
    if len(first) == 1 or not above_stem:  # A single layer joins the other part's stem or head.
        return [*first[:-1], first[-1] | stem, *above_stem]
    if in_series and len(second) > 2:  # What lies between two blocks belongs to the lower one.
        *below, last_block, head = first
        return [*below, last_block | head | stem, *above_stem]
    # Parallel towers are lined up at the top.
    pairs = zip_longest(reversed(first), reversed(second), fillvalue=Layer())
    return [left | right for left, right in pairs][::-1]


def _is_from_timm(module: nn.Module) -> bool:
    return hasattr(type(module), "group_matcher") and "timm" in sys.modules


def _timm_layers(model: Any, counted: Layer) -> list[Layer]:
    """Return a timm model's layers by its `group_matcher`, as [empty stem, *blocks, head].

    timm's own stem counts as the first block, so that it stays a layer by itself.
    """
    # timm's last group, the head, has the names that match no pattern. This stand-in for the model
    # adds such a name, "", so that the group exists even in a model without a head.
    stand_in = SimpleNamespace(named_parameters=lambda: [*model.named_parameters(), ("", None)])
    group_parameters = sys.modules["timm"].models.group_parameters
    # False is `coarse`: we want a group for each block, and not for each stage.
    groups = group_parameters(stand_in, model.group_matcher(False), return_values=True)
    *blocks, head = map(set, groups.values())
    return [set(), *(block for block in blocks if block & counted), head]
