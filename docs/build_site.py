"""Build site/ with Zensical, from a copy of the manual in which the repository's links work.

README.md becomes the home page. Any other file or folder outside docs/ that a page links to gets a
page under files/. A link to a missing file or heading fails the build.
"""

import posixpath
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "build/docs"  # As mkdocs.yml names it.
# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+).+?(?P=ticks)"
    r'|(?P<opening>\]\(|<img [^>]*?src=")(?P<target>[^\s)"#:]+)(?=[)"#])',
    re.DOTALL,
)


def main() -> None:
    shutil.rmtree(SOURCES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", SOURCES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    linked: set[str] = set()
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        path = page.relative_to(ROOT).as_posix()
        write(path, relink(page.read_text(encoding="utf-8"), path, linked))
    for path in linked:
        if place_on_site(path).startswith("files/"):
            write(path, show(path))
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)


def write(path: str, text: str) -> None:
    file = SOURCES / place_on_site(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def place_on_site(path: str) -> str:
    """Where a path of the repository lies among the site's sources."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/") and not path.endswith(".py"):
        return path.removeprefix("docs/")
    return f"files/{path.removeprefix('.')}.md"  # Web servers hide a folder such as .ci.


def relink(text: str, page: str, linked: set[str]) -> str:
    """Point a page's links at their places on the site, and add their paths to `linked`."""

    def replace(match: re.Match[str]) -> str:
        if match["ticks"]:
            return match[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), match["target"]))
        if path.startswith(("../", "/")) or not (ROOT / path).exists():
            sys.exit(f"{page} links to {match['target']}, which does not exist.")
        linked.add(path)
        folder = posixpath.dirname(place_on_site(page))
        return match["opening"] + posixpath.relpath(place_on_site(path), folder or ".")

    return CODE_OR_LINK.sub(replace, text)


def show(path: str) -> str:
    """A page with a file's text, or with the names in a folder."""
    source = ROOT / path
    if source.is_dir():
        names = [entry.name for entry in source.iterdir() if entry.name != "__pycache__"]
        text = "\n".join(sorted(names))
    else:
        text = source.read_text(encoding="utf-8").rstrip()
    language = {".py": "python", ".yaml": "yaml", ".sbatch": "sh"}.get(source.suffix, "text")
    unsearched = "---\nsearch:\n  exclude: true\n---"
    fence = "`" * 8  # Longer than any fence in the file.
    return f"{unsearched}\n\n# `{path}`\n\n{fence}{language}\n{text}\n{fence}\n"


if __name__ == "__main__":
    main()
