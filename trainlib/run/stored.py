"""Find a stored run's code, settings and data, for eval, predict, `load_run` and replay."""

import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import write_file
from trainlib.checkpoint.store import inside
from trainlib.config.parse import inherit
from trainlib.config.run_config import CONFIG_NAMES, find_config
from trainlib.config.schema import OF_THE_RESULT, Config
from trainlib.errors import UserError, name_some
from trainlib.recipe.code import SourceFile, has_digest, has_same_model, place_of
from trainlib.recipe.importing import RECIPE, SCRIPT, TEMPLATES, find_recipe, use_modules
from trainlib.run.choosing import output_folder
from trainlib.run.commands import command_for
from trainlib.run.folder import Aside, is_a_path, is_used
from trainlib.run.summary import read_record


@dataclass
class Project:
    """The code of a launch, and the directory from which its relative paths start."""

    home: Path
    modules: dict[str, Any] = field(default_factory=dict)  # As `trainlib.modules` lists them.
    folders: list[Path] = field(default_factory=list)  # Where any other module may be.
    script: Path | None = None
    edited: list[Path] = field(default_factory=list)  # The files that the run's copies replace.


def find_project(folder: Path, launch: Mapping[str, Any], *, to_score: bool) -> Project:
    """Each file is the project's own if that is unchanged, and otherwise the run's copy.

    `to_score` leaves out the script, and allows edits that leave the model as it is. A copy keeps
    the original's `__file__`, so that it finds the data beside it.
    """
    project = Project(find_home(folder, launch))
    for key, (name, path) in launch.get("files", {}).items():
        if key == SCRIPT and to_score:
            continue
        source = original = project.home / path
        if not has_digest(original, launch["code"][key]):
            copy = _find_copy(folder, place_of(name, original), launch["code"][key])
            if not original.is_file():
                source = copy
            elif not (
                to_score and has_same_model(copy.read_bytes(), original.read_bytes(), key == RECIPE)
            ):
                source = copy
                project.edited.append(original)
        if key == SCRIPT:
            project.script = source
            continue
        file = original if original.parent.is_dir() else source
        project.modules[name] = [str(source), str(file)]
        project.folders += file.parents[len(place_of(name, file).parts) - 1 :][:1]
        if key == RECIPE:
            project.modules[RECIPE] = name
        if source != original:
            project.folders.append(folder / "code")
    return project


def find_home(folder: Path, launch: Mapping[str, Any]) -> Path:
    """Return where a run was launched, or the project that it has moved to or with."""
    recipe = launch.get("files", {}).get(RECIPE, ["", launch["recipe"]])[1]

    def has_the_recipe(home: Path) -> bool:
        return not Path(recipe).is_absolute() and find_recipe(recipe, home) is not None

    directory = launch.get("directory")
    if launch.get("folder") != str(folder):
        for parent in folder.parents:
            is_in_the_same_place = f"{directory}/{folder.relative_to(parent)}" == launch["folder"]
            if has_the_recipe(parent) or (is_in_the_same_place and any(parent.glob("*.py"))):
                return parent
    if directory and is_used(Path(directory)):
        return Path(directory)
    others = [Path.cwd()] if "files" in launch else [Path.cwd(), TEMPLATES]
    return next(filter(has_the_recipe, [*folder.parents, *others]), Path.cwd())


def _find_copy(folder: Path, place: Path, digest: str) -> Path:
    for code in (folder / "code", *folder.glob("replaced*/**/code")):
        if has_digest(copy := inside(code, str(place)), digest):
            return copy
    raise UserError(
        f"{folder / 'code' / place} is missing or has been edited, and the project no longer has "
        "it as it was. To use other code, name it with --recipe, or recipe= for load_run."
    )


def store_code(
    folder: Path, files: Iterable[SourceFile], aside: Aside, *, replaces_a_run: bool
) -> None:
    """Write code/. Any other files there stay, since it may be a folder of the user's."""
    for file in {file.place: file for file in files}.values():
        target = inside(folder / "code", str(file.place))
        outermost_first = reversed(target.parents[: len(file.place.parts)])
        aside.move(*filter(Path.is_symlink, outermost_first))
        if replaces_a_run or not (target.is_file() and target.read_bytes() == file.text):
            aside.move(target)
            write_file(target, file.text)


@contextmanager
def as_trained(cfg: Config, run: Path, keys: tuple[str, ...] | None = None) -> Iterator[None]:
    """Give `cfg` the run's settings, apart from those that the command gives.

    Inside, imports and relative paths lead where they did in training. `importing_afresh` must be
    around it. `keys` are the settings to take, if not those that a score depends on.
    """
    record, file, source = read_record(run), find_config(run), cfg.source
    if file is None or (keys is None and not record):
        yield
        return
    is_runs_own = not source.files or source.files[-1].name in CONFIG_NAMES
    is_runs_own = is_runs_own or source.name == record.get("name")
    if keys is None:
        keys = (*OF_THE_RESULT, "recipe", "init_from", *(() if source.files else ("train", "eval")))
        if not is_runs_own:  # What another config sets is meant.
            is_same_recipe = cfg.recipe == record.get("settings", {}).get("recipe")
            given = source.origins.keys() - ({"recipe"} if is_same_recipe else set())
        else:
            given = _edited_sections(cfg, run, record)
        keys = tuple(key for key in keys if key not in given)
    inherit(cfg, file, [key for key in keys if key != "recipe" or key not in source.as_typed])
    stored_recipe = record.get("settings", {}).get("recipe", cfg.recipe)
    launch = {"folder": record.get("folder"), **launch_of_the_weights(cfg, record)}
    launch["recipe"] = cfg.recipe
    if "recipe" in source.inherited:
        project = find_project(run.resolve(), launch, to_score=True)
    else:
        project = Project(find_home(run.resolve(), launch | {"recipe": stored_recipe}))
    source.edited = project.edited
    if project.home != Path.cwd():
        _make_absolute(cfg)
    use_modules(project.modules, project.folders)
    with chdir(project.home), ExitStack() as undo:
        if (home := str(project.home)) not in sys.path:  # As for a train.py that lies there.
            sys.path.append(home)
            undo.callback(sys.path.remove, home)
        yield


def _edited_sections(cfg: Config, run: Path, record: Mapping[str, Any]) -> set[str]:
    """Return the sections of the run's config files that were edited since, if those are meant."""
    source, edited = cfg.source, set()
    for name, now in source.contents.items():
        then = record.get("config_files", {}).get(name, now)
        edited |= {key for key, _ in then.items() ^ now.items() if not source.is_typed(key)}
    if edited and source.as_typed.get("resume") != "latest":
        as_trained = command_for(source, output_folder(cfg), {}, with_configs=False)
        as_edited = command_for(source, output_folder(cfg), {"resume": "latest"})
        raise UserError(
            f"The config has been edited since {run} was trained, in {name_some(sorted(edited))}.\n"
            f"To use the run's settings, run: {as_trained}\n"
            f"To use the edited ones, run: {as_edited}"
        )
    return {key.partition(".")[0] for key in edited}


def launch_of_the_weights(cfg: Config, record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A later launch may have had other code."""
    step: float
    launches, choice = record.get("launches", [{}]), cfg.eval.weights
    if in_checkpoint := re.search(r"checkpoints/step-(\d+)/?(?!best)[^/]*$", choice):
        step = int(in_checkpoint[1])
    elif Path(choice).stem == "best" and record.get("best"):
        step = record["best"]["step"]
    else:
        step = math.inf
    earlier = [each for each in launches if each.get("step", 0) < step]
    launch: Mapping[str, Any] = (earlier or launches[:1])[-1]
    return launch


def _make_absolute(cfg: Config) -> None:
    """The paths that the command gives start in the current directory."""

    def absolute(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: absolute(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [absolute(key, item) for item in value]
        is_given = cfg.source.is_typed(key) or key.partition(".")[0] not in cfg.source.inherited
        return str(Path(value).expanduser().absolute()) if is_given and is_a_path(value) else value

    for key in ("data", "model", "loss"):
        setattr(cfg, key, absolute(key, getattr(cfg, key)))
    cfg.output_dir = str(output_folder(cfg).absolute())
    if cfg.eval.weights not in ("best", "last"):
        cfg.eval.weights = str(Path(cfg.eval.weights).expanduser().absolute())
    cfg.source.script = cfg.source.script and cfg.source.script.absolute()
    cfg.source.folders = [each.absolute() for each in cfg.source.folders]
    if "recipe" not in cfg.source.inherited and (file := find_recipe(cfg.recipe, Path())):
        cfg.recipe = str(file.resolve())
