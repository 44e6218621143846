"""Keep a run's source files in its code/, and find them again for eval, `load_run` and replay."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import write_file
from trainlib.checkpoint.store import inside
from trainlib.errors import UserError
from trainlib.recipe.code import SourceFile, has_digest, has_same_model, place_of
from trainlib.recipe.importing import NOTEBOOK, RECIPE, SCRIPT, TEMPLATES, find_recipe
from trainlib.recipe.notebook import refuse_other_functions
from trainlib.run.backup import Backup
from trainlib.run.folder import is_used
from trainlib.run.summary import Record


def store_code(
    run: Path, files: Mapping[str, SourceFile], backup: Backup, *, replaces_a_run: bool
) -> None:
    """Write the source files to the run's code/. Other files there stay: they may be the user's.

    A file is backed up if it differs, or if it belongs to a run that this one replaces.
    """
    for file in {file.place: file for file in files.values()}.values():  # Each place once.
        target = inside(run / "code", str(file.place))
        folders_outermost_first = reversed(target.parents[: len(file.place.parts)])
        backup.move(*filter(Path.is_symlink, folders_outermost_first))  # They could lead anywhere.
        if replaces_a_run or not (target.is_file() and target.read_bytes() == file.text):
            backup.move(target)
            write_file(target, file.text)


@dataclass
class Project:
    """The code of a launch, and the directory from which its relative paths start."""

    home: Path
    modules: dict[str, Any] = field(default_factory=dict)  # As `trainlib.modules` lists them.
    folders: list[Path] = field(default_factory=list)  # Where any other module may be.
    script: Path | None = None
    edited: list[Path] = field(default_factory=list)  # The files that the run's copies replace.


def find_project(run: Path, launch: Record, *, to_score: bool, needed: str = "") -> Project:
    """Return a launch's code: each file from the project if it is unchanged, or else from code/.

    `launch` is a `Launch` with its "recipe" and "folder". `to_score` leaves out the script, and
    accepts edits that leave the model as it is. `needed` names a notebook's function, if only that
    one will be called.
    """
    refuse_other_functions(launch.get("code", {}), needed)
    project = Project(find_home(run, launch))
    # For each file, `original` is its path in the project, and `source` is the text to run.
    for key, (module_name, path) in launch.get("files", {}).items():
        if key == SCRIPT and to_score:
            continue
        original = project.home / path
        source = original
        if not has_digest(original, launch["code"][key]):
            source = _find_copy(run, place_of(module_name, original), launch["code"][key])
            if original.is_file():
                texts = source.read_bytes(), original.read_bytes()
                if to_score and has_same_model(*texts, key == RECIPE):
                    source = original
                else:
                    project.edited.append(original)
        if key == SCRIPT:
            project.script = source
            continue
        if module_name == NOTEBOOK:  # A script that was its own recipe.
            if Path(getattr(sys.modules[NOTEBOOK], "__file__", "")).resolve() == source.resolve():
                continue  # It is the one that is running.
            module_name = "stored_script"  # Under its old name, it would train again.
        # A copy gets the original's `__file__`, so that it finds the data beside that.
        file = original if original.parent.is_dir() else source
        project.modules[module_name] = [str(source), str(file)]
        # Add the folder from which it is imported: for the module a.b, the one that holds a/.
        package_depth = len(place_of(module_name, file).parts) - 1
        project.folders += file.parents[package_depth : package_depth + 1]
        if key == RECIPE:
            project.modules[RECIPE] = module_name
        if source != original:
            project.folders.append(run / "code")
    return project


def find_home(run: Path, launch: Record) -> Path:
    """Return the directory from which a run's relative paths start. It tries these in turn:

    1. If the run was moved or copied, the nearest folder above it that looks like its project.
    2. The working directory of the launch, unless that is gone or empty.
    3. A folder above the run that has the recipe, or else the present working directory.
    """
    recipe = launch["recipe"]
    if RECIPE in launch.get("files", {}):
        _, recipe = launch["files"][RECIPE]

    def has_the_recipe(home: Path) -> bool:
        return not Path(recipe).is_absolute() and find_recipe(recipe, home) is not None

    directory = launch.get("directory")
    if launch["folder"] != str(run):  # The run was moved or copied, perhaps with its project.
        for parent in run.parents:
            # The run lies at the same path below `parent` as it did below the launch's directory.
            has_same_layout = f"{directory}/{run.relative_to(parent)}" == launch["folder"]
            if has_the_recipe(parent) or (has_same_layout and any(parent.glob("*.py"))):
                return parent
    if directory and is_used(Path(directory)):
        return Path(directory)
    candidates = [*run.parents, Path.cwd()]
    if "files" not in launch:  # A run from before 0.2 has no code/, but may use a shipped recipe.
        candidates.append(TEMPLATES)
    return next(filter(has_the_recipe, candidates), Path.cwd())


def _find_copy(run: Path, place: Path, digest: str) -> Path:
    """Return the run's copy of a source file, which a later launch may have backed up."""
    for code in (run / "code", *run.glob("replaced*/**/code")):
        copy = inside(code, str(place))
        if has_digest(copy, digest):
            return copy
    raise UserError(
        f"{run / 'code' / place} is missing or has been edited, and the project no longer has "
        "it as it was. To use other code, name it with --recipe, or recipe= for load_run."
    )
