"""`load_run`: a run's model, for use outside train.py."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from torch import nn

from trainlib.checkpoint.weights import fit_weights
from trainlib.config.reading import read_file
from trainlib.config.run_config import find_config, is_run_folder
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.recipe.changes import apply_to_model
from trainlib.recipe.importing import TEMPLATES, code_files, find_recipe, hash_code
from trainlib.recipe.recipe import Recipe
from trainlib.run.launch import keeping_the_process
from trainlib.run.results import choose_weights, give_facts
from trainlib.run.summary import read_record
from trainlib.seeding import CPU, derive_seed, seed_generators

log = logging.getLogger("trainlib")


def load_run(
    folder: str | Path, *, weights: str | Path | None = None, recipe: str | Path | None = None
) -> nn.Module:
    """Return the model of a run of train.py, with its weights, on the CPU and in eval mode.

    The run's recipe is imported, and its `build_model` called, but no data is read.

    Args:
        folder: The run's folder.
        weights: "best", "last" or a file. By default, the run's `eval.weights`.
        recipe: Where the recipe is, if it has moved and cannot be found.
    """
    folder = Path(folder).expanduser().absolute()
    cfg, record = _read_settings(folder), read_record(folder)
    if recipe is not None:
        file = find_recipe(str(recipe), Path())
        cfg.recipe = str(recipe if file is None else file.resolve())
    found = choose_weights(folder, str(weights or cfg.eval.weights))
    trained_code = record.get("code", {}).get("the recipe")

    with keeping_the_process(), _working_in(_find_home(folder, cfg, record, trained_code)):
        try:
            functions = Recipe(cfg, cast(Any, None))  # Only its data and devices need Accelerate.
        except UserError as error:
            raise UserError(
                f"{error} To load {folder} with a recipe that has moved, pass recipe=PATH."
            ) from None
        if trained_code not in (None, functions.code_hashes()["the recipe"]):
            log.warning(f"{functions.module.__file__} has changed since {folder} was trained.")
        give_facts(functions, found.facts)
        # What the model draws and does not store, such as a projection, comes out as in training.
        seed_generators(derive_seed(cfg.seed, "model"))
        model: nn.Module = functions.require("build_model")()
        apply_to_model(model, functions.stored_changes, CPU)
        fit_weights(model, found.state or {}, found, strict=True)
        model.eval()
    return model


def _read_settings(folder: Path) -> Config:
    """Only those that a recipe takes, since a copied train.py may have added its own."""
    if not is_run_folder(folder):
        cause = "is not a run's folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {cause}. load_run takes the output_dir of a run of train.py.")
    if (file := find_config(folder)) is None:
        raise UserError(f"{folder} has lost its config.yaml. Its training command restores that.")
    values: Any = OmegaConf.to_container(OmegaConf.create(read_file(file)[0]), resolve=True)
    keys = ("recipe", "output_dir", "seed", "data", "model", "loss")
    cfg = Config(mode="eval", **{key: values[key] for key in keys if key in values})
    cfg.eval.weights = values.get("eval", {}).get("weights", cfg.eval.weights)
    return cfg


def _find_home(folder: Path, cfg: Config, record: dict[str, Any], trained_code: str | None) -> Path:
    """The folder from which the run's relative paths lead to its recipe and its base model.

    That is where it was launched, unless the project has moved, or the run is of the first
    release, which did not note that.
    """
    noted = [Path(launch["directory"]) for launch in record.get("launches", [])[-1:]]
    below = Path(os.path.normpath(cfg.output_dir or ".")).parts
    implied = [folder.parents[len(below) - 1]] if folder.parts[1:][-len(below) :] == below else []
    homes = [*noted, *implied, Path.cwd(), *folder.parents, TEMPLATES]
    recipes = {home: find_recipe(cfg.recipe, home) for home in homes if home.is_dir()}

    def distance(home: Path) -> tuple[bool, bool]:
        if (file := recipes[home]) is None:
            return True, True
        return False, hash_code(code_files(file)) != trained_code

    return min(recipes, key=distance)


@contextmanager
def _working_in(home: Path) -> Iterator[None]:
    """As for a train.py that lies there, a recipe can import the project's other modules."""
    entry = str(home)
    if is_new := entry not in sys.path:
        sys.path.append(entry)
    try:
        with chdir(home):
            yield
    finally:
        if is_new:
            sys.path.remove(entry)
