"""Give eval, predict and `load_run` the settings, code and paths with which a run was trained."""

import logging
import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainlib.config.parse import inherit
from trainlib.config.run_config import CONFIG_NAMES, find_config
from trainlib.config.schema import LOSS_SETTINGS, SCORE_SETTINGS, Config
from trainlib.errors import UserError, name_some
from trainlib.recipe.importing import find_recipe, use_modules
from trainlib.recipe.recipe import Recipe
from trainlib.run.choosing import output_folder
from trainlib.run.commands import command_for
from trainlib.run.folder import is_a_path
from trainlib.run.stored_code import Project, find_home, find_project
from trainlib.run.summary import Record, before_step, read_record

log = logging.getLogger("trainlib")


@contextmanager
def as_trained(cfg: Config, run: Path, sections: Sequence[str] | None = None) -> Iterator[None]:
    """Change `cfg` to the run's settings, apart from those that the command gives.

    Inside the block, imports and relative paths lead where they did in training. Enter
    `hiding_earlier_recipes` first. To build only the model, give the top-level settings to take
    from the run as `sections`. By default, they are those that a score depends on.
    """
    record = read_record(run)
    config_file = find_config(run)
    if config_file is None or (sections is None and not record):  # There is no run to follow.
        yield
        return
    needed = "" if sections is None else "build_model"
    if sections is None:
        sections = _sections_to_inherit(cfg, record)
    if "recipe" in cfg.source.as_typed:
        sections = [name for name in sections if name != "recipe"]
    inherit(cfg, config_file, sections)

    # Older launches did not record the run's folder, so that of the summary stands in for it.
    launch = {"folder": record.get("folder"), **launch_of_the_weights(cfg, record)}
    if "recipe" in sections:
        launch["recipe"] = cfg.recipe
        project = find_project(run.resolve(), launch, to_score=True, needed=needed)
    else:  # The user's recipe is meant, but the paths are still the run's.
        recipe = record.get("settings", {}).get("recipe", cfg.recipe)
        project = Project(find_home(run.resolve(), launch | {"recipe": recipe}))
    cfg.source.edited = project.edited
    if project.home != Path.cwd():
        _make_given_paths_absolute(cfg)
    use_modules(project.modules, project.folders)
    home = str(project.home)
    with chdir(home), ExitStack() as undo:
        if home not in sys.path:  # As it would be for a train.py that lies there.
            sys.path.append(home)
            undo.callback(sys.path.remove, home)
        yield


def _sections_to_inherit(cfg: Config, record: Record) -> list[str]:
    """Return the top-level settings that eval and predict take from the run.

    Without a config file, they take all that apply. With the run's own config, they leave out the
    sections that were edited since. With another config, they leave out those that it sets.
    """
    source = cfg.source
    sections = [*(LOSS_SETTINGS if cfg.mode == "export" else SCORE_SETTINGS), "recipe", "init_from"]
    if not source.files:
        return [*sections, "train", "eval"]
    if source.files[-1].name in CONFIG_NAMES or source.name == record.get("name"):
        given = _edited_sections(cfg, record)
    else:
        given = set(source.origins)
        if cfg.recipe == record.get("settings", {}).get("recipe"):
            given.discard("recipe")  # It names the run's recipe, so the run's code still applies.
    return [name for name in sections if name not in given]


def _edited_sections(cfg: Config, record: Record) -> set[str]:
    """Return the sections of the run's config files that were edited after the training.

    The command could then mean either version, so it raises unless `--resume latest` is typed.
    """
    source = cfg.source
    edited = set()
    for name, now in source.contents.items():
        then = record.get("config_files", {}).get(name, now)
        edited |= {key for key, _ in then.items() ^ now.items() if not source.is_typed(key)}
    if edited and source.as_typed.get("resume") != "latest":
        run = output_folder(cfg)
        without_config = command_for(replace(source, files=[]), run)
        raise UserError(
            f"The config has been edited since {run} was trained, in {name_some(sorted(edited))}.\n"
            f"To use the run's settings, run: {without_config}\n"
            f"To use the edited ones, run: {command_for(source, run, resume='latest')}"
        )
    return {key.partition(".")[0] for key in edited}


def launch_of_the_weights(cfg: Config, record: Record) -> Record:
    """Return the launch that trained the weights of `eval.weights`. A later one may differ."""
    choice = cfg.eval.weights
    step = math.inf
    if checkpoint := re.search(r"checkpoints/step-(\d+)/?[^/]*$", choice):
        step = int(checkpoint[1])
    if Path(choice).stem == "best" and record.get("best"):
        step = min(step, record["best"]["step"])  # A checkpoint cannot hold a later best.
    launches: list[Any] = record.get("launches", [{"step": 0}])  # Format 1 recorded none.
    earlier = before_step(launches, step)
    return dict(earlier[-1] if earlier else launches[0])


def _make_given_paths_absolute(cfg: Config) -> None:
    """Keep the paths that the command gives valid once the working directory is the run's."""
    source = cfg.source

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: absolute(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [absolute(key, item) for item in value]
        is_given = source.is_typed(key) or key.partition(".")[0] not in source.inherited
        return str(Path(value).expanduser().absolute()) if is_given and is_a_path(value) else value

    for section in ("data", "model", "loss", "predict"):
        setattr(cfg, section, absolute(section, getattr(cfg, section)))
    cfg.output_dir = str(output_folder(cfg).absolute())
    if cfg.eval.weights not in ("best", "last"):
        cfg.eval.weights = str(Path(cfg.eval.weights).expanduser().absolute())
    source.script = source.script and source.script.absolute()
    source.folders = [folder.absolute() for folder in source.folders]
    if "recipe" not in source.inherited and (file := find_recipe(cfg.recipe, Path())):
        cfg.recipe = str(file.resolve())


def prepare_recipe(cfg: Config, recipe: Recipe, metadata: Record) -> None:
    """Give the recipe what was stored with the weights, and log whose code and paths are used."""
    recipe.info.update(metadata.get("info", {}))
    vars(recipe.progress).update(metadata.get("progress", {}))
    recipe.stored_changes = metadata.get("changes", [])
    if cfg.source.edited:
        edited = name_some(cfg.source.edited)
        log.warning(f"Using the run's own copy of the edited {edited}. For yours, add --recipe.")
    if Path.cwd() != cfg.source.directory:
        log.info(f"The run's own paths start in {Path.cwd()}.")
