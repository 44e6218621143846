"""Move data, leave a run in it, see which files are opened, and write a recipe that draws none."""

import builtins
import io
import shutil
from collections import Counter
from pathlib import Path

from PIL import Image

from trainlib.data import hashing


class Opened(list):
    def of(self, suffix):
        return Counter(Path(name).name for name in self if name.lower().endswith(suffix))


def watch_opens(monkeypatch):
    """With an empty cache in the current folder, and every file old enough to be remembered."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(hashing, "_SETTLED_NS", -1)
    opened, real_open = Opened(), io.open

    def spy(file, *arguments, **options):
        opened.append(str(file))
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(builtins, "open", spy)
    monkeypatch.setattr(io, "open", spy)
    return opened


def hashes(data):
    return {name: split.content_hash for name, split in data.items()}


def moved_copy(folder):
    """Under another name, with new times."""
    return str(
        shutil.copytree(folder, Path("elsewhere/copy").absolute(), copy_function=shutil.copy)
    )


def run_folder(folder):
    Path(folder, "analysis").mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(Path(folder, "analysis/figure.png"))
    for name in ("config.yaml", "summary.json", "train.log", "model.safetensors"):
        Path(folder, name).write_text("{}")


def without_figures(recipe):
    """The option for a shipped recipe less its `analyze`, which is most of a short run's time."""
    module = str(recipe).removesuffix(".py").replace("/", ".")
    Path("plain.py").write_text(f"from {module} import *\ndel analyze\n")
    return "--recipe plain.py"
