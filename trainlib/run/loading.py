"""`load_run`: a run's model, for use outside train.py."""

from contextvars import Context
from pathlib import Path
from typing import Any, cast

from torch import nn

from trainlib.checkpoint.model_weights import load_matching_weights
from trainlib.config.run_config import find_config, is_run_folder
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.recipe.changes import apply_to_model
from trainlib.recipe.recipe import Recipe
from trainlib.run.as_trained import as_trained, prepare_recipe
from trainlib.run.launch import keeping_the_process
from trainlib.run.run_weights import choose_weights
from trainlib.run.summary import read_record
from trainlib.seeding import CPU, derive_seed, seed_generators


def load_run(
    folder: str | Path, *, weights: str | Path | None = None, recipe: str | Path | None = None
) -> nn.Module:
    """Return the model of a run of train.py, with its weights, on the CPU and in eval mode.

    The run's own code is imported, and its `build_model` called, but no data is read.

    Args:
        folder: The run's folder.
        weights: "best", "last" or a file. By default, the run's `eval.weights`.
        recipe: A recipe to build the model with, in place of the run's own.
    """
    folder = Path(folder).expanduser().absolute()
    if not is_run_folder(folder):
        cause = "is not a run's folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {cause}. load_run takes the output_dir of a run of train.py.")
    if find_config(folder) is None:
        raise UserError(
            f"{folder} has lost its config.yaml. Its training command, with that --output_dir, "
            "restores it."
        )
    record = read_record(folder)
    cfg = Config(mode="eval", output_dir=str(folder))
    usual = record.get("settings", {}).get("eval.weights", cfg.eval.weights)
    cfg.eval.weights = str(weights or usual)
    found = choose_weights(folder, cfg.eval.weights)
    if recipe is not None:
        cfg.recipe = cfg.source.as_typed["recipe"] = str(recipe)

    # No other settings, since a copied train.py may have added its own.
    with keeping_the_process(), as_trained(cfg, folder, ("recipe", "seed", "model", "loss")):
        try:
            # In an empty context, `trainlib check` and replay do not take it for the script's own
            # recipe. It needs no accelerator, since it is asked for no data.
            loaded_recipe = Context().run(Recipe, cfg, cast(Any, None))
        except UserError as error:
            raise UserError(
                f"{error} To load {folder} with a recipe that has moved, pass recipe=PATH."
            ) from None
        prepare_recipe(cfg, loaded_recipe, found.facts)
        # What the model draws and does not store, such as a projection, comes out as in training.
        seed_generators(derive_seed(cfg.seed, "model"))
        model: nn.Module = loaded_recipe.require("build_model")()
        apply_to_model(model, loaded_recipe.stored_changes, CPU)
        load_matching_weights(model, found.state, found, strict=True)
        model.eval()
    return model
