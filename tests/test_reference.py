"""The generated API reference, and the site."""

import inspect
import re
import shutil
import subprocess
import sys

import griffe
import pytest

import trainlib as tl
from docs import build_api
from tests.support import ROOT


def public_objects():
    """Each public name, method and property, as Python itself sees them."""
    for name in tl.__all__:
        thing = getattr(tl, name)
        yield name, thing
        for title, member in vars(thing).items() if isinstance(thing, type) else ():
            if not title.startswith("_") and (callable(member) or isinstance(member, property)):
                yield f"{name}.{title}", getattr(thing, title)


def parameters_of(thing):
    if isinstance(thing, property) or thing in (tl.UserError, tl.RunError):
        return []
    if thing is tl.Config:  # docs/config.md lists its fields.
        return []
    return [name for name in inspect.signature(thing).parameters if name != "self"]


def test_the_committed_page_is_the_generated_one():
    assert (ROOT / "docs/api.md").read_text() == build_api.build_page(), "Run `make docs`."


def test_the_page_has_one_heading_for_each_public_name_and_method():
    headings = re.findall(r"^####? (.*)", build_api.build_page(), re.M)
    assert sorted(headings) == sorted(name for name, _ in public_objects())


def test_every_parameter_is_described_in_the_order_of_the_signature():
    described, expected = {}, {}
    for name, thing in public_objects():
        assert thing.__doc__, name
        sections = griffe.Docstring(thing.__doc__).parse("google", warnings=False)
        items = [item for each in sections if each.kind == "parameters" for item in each.value]
        described[name] = [item.name.lstrip("*") for item in items if item.description]
        expected[name] = parameters_of(thing)
    assert described == expected


def test_the_page_is_plain_markdown():
    prose = re.sub(r"(`+).+?\1", "", build_api.build_page(), flags=re.S)
    assert re.findall(r"<.*|:::.*|.*(?:Args|Attributes|Returns):\n", prose) == []


def test_the_navigation_has_every_page():
    listed = re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[2])
    assert {page.name for page in (ROOT / "docs").glob("*.md")} <= set(listed)


def build_site(folder, page):
    """Build a small repository with the project's own settings and script."""
    settings = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[0]
    files = {
        "mkdocs.yml": settings + "\nnav: [index.md, how-to/page.md]\n",
        "README.md": "# Home\n\n## A `step`, 2 ways\n\n[Page](docs/how-to/page.md) [MIT](LICENSE)\n"
        '<img src="docs/x.png">\n',
        "LICENSE": "Free to use.",
        "examples/a.py": "the_example = 1",
        "docs/x.png": "",
        "docs/how-to/page.md": f"# Page\n\n{page}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(ROOT / "docs/build_site.py", folder / "docs")
    command = [sys.executable, "docs/build_site.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.system
def test_links_into_the_repository_work_on_the_site(tmp_path):
    page = """[Home](../../README.md#a-step-2-ways) [`a.py`](../../examples/a.py)
[All](../../examples) <img height="9" src="../x.png"> `table[0](../../LICENSE)`"""
    built = build_site(tmp_path, page)
    assert built.returncode == 0, built.stderr
    site = tmp_path / "site"
    for file in (site / "index.html", site / "how-to/page.html"):
        for target in re.findall(r'(?:href|src)="([^"#:]+)["#]', file.read_text()):
            assert (file.parent / target).is_file(), (file.name, target)
        assert not re.search(r'<(link|script|img)[^>]*="(https?:)?//', file.read_text())
    assert "the_example" in (site / "files/examples/a.py.html").read_text()
    assert "Free to use." in (site / "files/LICENSE.html").read_text()
    assert "table[0](../../LICENSE)" in (site / "how-to/page.html").read_text()


@pytest.mark.system
@pytest.mark.parametrize(
    "link", ["[A](../../lost.py)", "[A](../../README.md#lost)", '<img src="lost.png">']
)
def test_a_broken_link_fails_the_build(tmp_path, link):
    built = build_site(tmp_path, link)
    assert built.returncode != 0 and "does not exist" in built.stderr
