"""The functions that a recipe can define, and the settings that their parameters become."""

from collections.abc import Callable
from inspect import Parameter
from types import ModuleType
from typing import NamedTuple

from trainlib.arguments import parameters, read_signature
from trainlib.errors import UserError
from trainlib.loop.hooks import EVENTS, SHARED, find_hooks
from trainlib.recipe.importing import own_function


class Signature(NamedTuple):
    """How a recipe's function is called."""

    positional: tuple[str, ...]
    section: str = ""  # The section of the config whose keys it can name, if there is one.
    is_main: bool = False  # Whether its `**kwargs` get the section's other keys too.
    supplied: tuple[str, ...] = ()  # The values that it can name, beside those of all functions.


# A section's main function comes first. `predict` has none, so each of its keys must be named.
FUNCTIONS = {
    "build_data": Signature((), "data", is_main=True),
    "build_collate": Signature(("split",), "data"),
    "build_model": Signature((), "model", is_main=True),
    "build_frozen": Signature(("model",), "model"),
    "build_state": Signature(("model",), "model"),
    "export": Signature(("model", "folder"), "model"),
    "compute_loss": Signature(("model", "batch"), "loss", is_main=True),
    "compute_joint_loss": Signature(("model", "features"), "loss", is_main=True),
    "train_step": Signature(("model", "batch", "optimizer"), "loss"),
    "count_items": Signature(("batch",), "loss"),
    "predict": Signature(("model", "batch"), "predict", supplied=("outputs", "predictions_folder")),
    "compute_metrics": Signature(("means", "outputs"), "predict"),
    "analyze": Signature(("model", "data", "folder"), "predict", supplied=("max_eval_samples",)),
    "build_optimizers": Signature(("model",), "optimizer", is_main=True),
    "describe": Signature(("data",)),
    "compute_features": Signature(("model", "batch")),
}
# The values of other events are among them, so that to name one is an error and not a setting.
_HOOK = Signature((), "loss", supplied=sum(EVENTS.values(), (*SHARED, "data")))


class Function:
    """A function of a recipe or of its model, with its parameters sorted by who fills them.

    Attributes:
        positional: The first parameters, which the recipe may name freely.
        supplied: The names that trainlib fills, which are therefore no settings.
        settings: The other parameters.
        takes_any_key: Whether it also gets the keys of its section that it does not name.
    """

    def __init__(
        self, module: ModuleType, name: str, call: Callable[..., object], signature: Signature
    ) -> None:
        self.name = name
        self.call = call
        self.section = signature.section
        self.is_main = signature.is_main
        try:
            self.positional = read_signature(call).bind_partial(*signature.positional).arguments
        except TypeError:
            expected = ", ".join(signature.positional)
            raise UserError(
                f"The recipe's {name} must take ({expected}). If it is only a helper, rename it."
            ) from None
        self.supplied = [*self.positional, *signature.supplied, "info", "progress", "run_mode"]
        self.supplied += built_values(module)
        named, takes_kwargs = parameters(call)
        self.settings = {key: each for key, each in named.items() if key not in self.supplied}
        self.takes_any_key = takes_kwargs and signature.is_main


def built_values(module: ModuleType) -> list[str]:
    """Return those of "frozen" and "state" that the recipe has a function to build."""
    return [name for name in ("frozen", "state") if own_function(module, f"build_{name}")]


def find_function(module: ModuleType, name: str, model: object = None) -> Function | None:
    """Return one of `FUNCTIONS`, if the recipe has it. The model's class can have `train_step`."""
    call = own_function(module, name)
    signature = FUNCTIONS[name]
    if call is None and name == "train_step":
        call = own_function(type(model), name)
        name = "model's train_step"
    return None if call is None else Function(module, name, call, signature)


def hooks_of(module: ModuleType, model: object) -> list[tuple[str, Function]]:
    """Return the recipe's hooks and then the model's, each with its event."""
    found = find_hooks(module, model)
    return [(event, Function(module, name, call, _HOOK)) for name, event, call in found]


def functions_of(module: ModuleType, section: str, model: object = None) -> list[Function]:
    """Return the functions that a section of the config serves, the main one first."""
    names = [name for name, signature in FUNCTIONS.items() if signature.section == section]
    hooks = []
    if section == "loss":
        hooks = [hook for _, hook in hooks_of(module, model)]
        if own_function(module, "compute_loss"):  # Then only the recipe itself calls the other.
            names.remove("compute_joint_loss")
    return [*filter(None, (find_function(module, name, model) for name in names)), *hooks]


def settings_of(module: ModuleType) -> dict[str, dict[str, Parameter]]:
    """Return the parameters of a recipe's functions and hooks that are settings, by section.

    Of several parameters with one name, it gives the first function's. The methods of the model
    are left out, since that has not been built.
    """
    sections: dict[str, dict[str, Parameter]] = {}
    for section in ("data", "model", "loss", "predict", "optimizer"):
        for function in functions_of(module, section):
            for name, parameter in function.settings.items():
                sections.setdefault(section, {}).setdefault(name, parameter)
    return sections
