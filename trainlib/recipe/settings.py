"""The functions that a recipe can define, and the settings that their parameters become."""

from inspect import Parameter
from types import ModuleType
from typing import NamedTuple

from trainlib.arguments import parameters
from trainlib.recipe.importing import own_function

_SUPPLIED = ("info", "progress", "run_mode", "frozen", "state")


class Signature(NamedTuple):
    """How a recipe's function is called."""

    positional: tuple[str, ...]
    section: str | None = None  # The section of the config that it gets as keyword arguments.


FUNCTIONS = {
    "build_data": Signature((), "data"),
    "build_model": Signature((), "model"),
    "build_frozen": Signature(("model",)),
    "build_state": Signature(("model",)),
    "compute_loss": Signature(("model", "batch"), "loss"),
    "compute_features": Signature(("model", "batch")),
    "compute_joint_loss": Signature(("model", "features"), "loss"),
    "build_optimizers": Signature(("model",), "optimizer"),
    "describe": Signature(("data",)),
    "build_collate": Signature(("split",)),
    "count_items": Signature(("batch",)),
    "predict": Signature(("model", "batch")),
    "compute_metrics": Signature(("means", "outputs")),
    "analyze": Signature(("model", "data", "folder")),
    "export": Signature(("model", "folder")),
    "train_step": Signature(("model", "batch", "optimizer")),
}


def settings_of(module: ModuleType) -> dict[str, dict[str, Parameter]]:
    """Return the parameters of a recipe's functions that are settings, by section and name."""
    sections: dict[str, dict[str, Parameter]] = {}
    for name, (positional, section) in FUNCTIONS.items():
        function = own_function(module, name)
        if function is None or section is None:
            continue
        named = list(parameters(function)[0].values())[len(positional) :]
        found = {each.name: each for each in named if each.name not in _SUPPLIED}
        sections.setdefault(section, {}).update(found)
    return sections
