"""`trainlib new`: start a project from copies of the repository's own files."""

import re
import shutil
from pathlib import Path

from trainlib.checkpoint.files import writing
from trainlib.errors import UserError, as_argument, did_you_mean
from trainlib.recipe.importing import TEMPLATES

_DEFAULTS = {"images": "default.yaml", "depth": "depth_mono.yaml"}  # Otherwise: the recipe's name.
_EXTRAS = {"language": "transformers peft 'datasets>=4.3'"}
_README = """\
# {name}

This project trains with trainlib, and began as a copy of its recipe `{recipe}`.

```sh
{install}accelerate launch train.py  # Repeat it to resume. The results go to runs/.
python train.py --help  # Lists the settings.
trainlib check  # Tests that your code resumes exactly.
```

The data, the model and the loss are in `recipes/`, and the settings in `configs/default.yaml`.
`train.py` has the step and the loop, and `launch/` has the files for several GPUs and Slurm.
"""


def _files(recipe: str) -> dict[Path, Path]:
    """For each file of the project, the one that it is copied from."""
    recipes = {path.stem: path for path in sorted((TEMPLATES / "recipes").glob("[!._]*"))}
    if recipe not in recipes:
        raise UserError(f"There is no recipe '{recipe}'. {did_you_mean(recipe, recipes)}")
    sources = [TEMPLATES / "train.py", recipes[recipe], *recipes[recipe].rglob("[!.]*")]
    sources += (TEMPLATES / "launch").iterdir()
    for config in (TEMPLATES / "configs").glob("*.yaml"):
        if re.search(rf"^recipe: recipes/{recipe}\b", config.read_text("utf-8"), re.MULTILINE):
            sources.append(config)
    files = {
        source.relative_to(TEMPLATES): source
        for source in sources
        if source.is_file() and "__pycache__" not in source.parts
    }
    default = Path("configs", _DEFAULTS.get(recipe, f"{recipe}.yaml"))
    files[default.with_stem("default")] = files.pop(default)
    return files


def new(folder: Path, recipe: str) -> None:
    files = _files(recipe)
    for name in files:
        target = folder / name
        in_the_way = [path for path in target.parents if path.is_file()]
        if target.exists() or target.is_symlink() or in_the_way:
            raise UserError(f"{[*in_the_way, target][0]} exists already. Nothing was written.")
    for name, source in files.items():
        with writing(folder / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
    default = folder / "configs" / "default.yaml"  # Its comments still give its old name.
    old_name = f"configs/{files[default.relative_to(folder)].name}".encode()
    default.write_bytes(default.read_bytes().replace(b" --config " + old_name, b""))
    install = f"pip install {_EXTRAS[recipe]} && " if recipe in _EXTRAS else ""
    if not (readme := folder / "README.md").exists():
        text = _README.format(name=folder.resolve().name, install=install, recipe=recipe)
        with writing(readme):
            readme.write_text(text, "utf-8")
    print(f"Made {folder}, with the recipe '{recipe}'. Next:\n")
    print(f"    {install}cd {as_argument(folder)} && accelerate launch train.py")
