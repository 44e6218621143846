"""`trainlib new`: start a project from copies of the repository's own files."""

import os
import re
from pathlib import Path

from trainlib.checkpoint.files import write_file
from trainlib.errors import UserError, as_argument, did_you_mean
from trainlib.recipe.importing import TEMPLATES

_MAIN_CONFIGS = {"images": "default", "depth": "depth_mono"}  # Otherwise: the recipe's name.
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


def _project_files(recipe: str) -> dict[Path, bytes]:
    """Return the content of each file of a new project, by its path in the project."""
    recipes = {path.stem: path for path in sorted((TEMPLATES / "recipes").glob("[!._]*"))}
    if recipe not in recipes:
        raise UserError(f"There is no recipe '{recipe}'. {did_you_mean(recipe, recipes)}")
    sources = [TEMPLATES / "train.py", recipes[recipe], *recipes[recipe].rglob("[!.]*")]
    sources += (TEMPLATES / "launch").iterdir()
    for config in TEMPLATES.glob("configs/*.yaml"):
        if re.search(rf"^recipe: recipes/{recipe}\b", config.read_text("utf-8"), re.MULTILINE):
            sources.append(config)
    files = {
        source.relative_to(TEMPLATES): source.read_bytes()
        for source in sources
        if source.is_file() and "__pycache__" not in source.parts
    }
    # The main config becomes the default, so the commands in its comments need no --config.
    name = _MAIN_CONFIGS.get(recipe, recipe)
    main_config = files.pop(Path(f"configs/{name}.yaml"))
    option = f" --config configs/{name}.yaml".encode()
    files[Path("configs/default.yaml")] = main_config.replace(option, b"")
    return files


def new(folder: Path, recipe: str) -> None:
    """Write a project with this recipe into the folder. No file there is overwritten."""
    files = _project_files(recipe)
    for name in files:
        target = folder / name
        in_the_way = next(filter(Path.is_file, target.parents), target)
        if os.path.lexists(in_the_way):
            raise UserError(f"{in_the_way} exists already. Nothing was written.")
    for name, content in files.items():
        write_file(folder / name, content)
    install = f"pip install {_EXTRAS[recipe]} && " if recipe in _EXTRAS else ""
    readme = folder / "README.md"
    if not readme.exists():
        text = _README.format(name=folder.resolve().name, install=install, recipe=recipe)
        write_file(readme, text.encode())
    print(f"Made {folder}, with the recipe '{recipe}'. Next:\n")
    print(f"    {install}cd {as_argument(folder)} && accelerate launch train.py")
