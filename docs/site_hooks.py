"""A MkDocs hook that makes the repository's own links work on the site.

README.md becomes the home page. Any other file or folder outside docs/ that a page links to gets a
page under files/. A link to a missing file is left as it is, for MkDocs to report.
"""

import logging
import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

log = logging.getLogger("mkdocs.hooks")

# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(
    r"(?P<ticks>`+).+?(?P=ticks)"
    r'|(?P<opening>\]\(|<img [^>]*?src=")(?P<target>[^\s)"#:]+)(?=[)"#])',
    re.DOTALL,
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    pages = {f"docs/{page.src_uri}": page for page in files.documentation_pages()}
    readme = (root / "README.md").read_text(encoding="utf-8")
    pages["README.md"] = File.generated(config, "index.md", content=readme)
    files.append(pages["README.md"])

    linked: set[str] = set()
    for path, page in pages.items():
        page.content_string = relink(page.content_string, path, root, linked)
    for path in sorted(linked):
        if place_on_site(path).startswith("files/"):
            content, hidden = show(root, path), InclusionLevel.NOT_IN_NAV
            page = File.generated(config, place_on_site(path), content=content, inclusion=hidden)
            files.append(page)
    return files


def place_on_site(path: str) -> str:
    """Where a path of the repository lies among the site's sources."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/") and not path.endswith(".py"):
        return path.removeprefix("docs/")
    return f"files/{path.removeprefix('.')}.md"  # Web servers hide a folder such as .ci.


def relink(text: str, page: str, root: Path, linked: set[str]) -> str:
    """Point a page's links at their places on the site, and add their paths to `linked`."""

    def replace(match: re.Match[str]) -> str:
        if match["ticks"]:
            return match[0]
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), match["target"]))
        if path.startswith(("../", "/")) or not (root / path).exists():
            if match["opening"] != "](":  # MkDocs does not look into HTML.
                log.warning(f"{page} shows the picture {match['target']}, which does not exist.")
            return match[0]
        linked.add(path)
        folder = posixpath.dirname(place_on_site(page))
        return match["opening"] + posixpath.relpath(place_on_site(path), folder or ".")

    return CODE_OR_LINK.sub(replace, text)


def show(root: Path, path: str) -> str:
    """A page with a file's text, or with the names in a folder."""
    source = root / path
    if source.is_dir():
        names = [entry.name for entry in source.iterdir() if entry.name != "__pycache__"]
        text = "\n".join(sorted(names))
    else:
        text = source.read_text(encoding="utf-8").rstrip()
    language = {".py": "python", ".yaml": "yaml", ".sbatch": "sh"}.get(source.suffix, "text")
    unsearched = "---\nsearch:\n  exclude: true\n---"
    fence = "`" * 8  # Longer than any fence in the file.
    return f"{unsearched}\n\n# `{path}`\n\n{fence}{language}\n{text}\n{fence}\n"
