import inspect
import re
from pathlib import Path

import trainlib as tl
from recipes import images
from tests.support import ROOT, main, summary
from trainlib.config.fields import show, walk
from trainlib.hooks import EVENTS


def page(name):
    return (ROOT / name).read_text()


def settings_table():
    rows = ["| Key | Default | Free | Meaning |", "|---|---|---|---|"]
    for key, value, rules in walk(tl.Config()):
        rows.append(
            f"| `{key}` | `{show(value)}` | {'yes' * rules.get('free', 0)} | {rules['help']} |"
        )
    return "\n".join(rows).replace("<config or recipe name>", "&lt;config or recipe name&gt;")


def test_the_readmes_recipe_learns():
    Path("my.py").write_text(re.search(r"```python\n(.*?)```", page("README.md"), re.S)[1])
    main(re.search(r"train.py (--recipe my.py.*)", page("README.md"))[1])
    assert summary("runs/my")["metrics"]["val/loss"] < 0.35  # A tenth of the targets' variance.


def test_the_config_reference_matches_the_dataclasses():
    assert settings_table() in page("docs/config.md")


def test_every_public_name_event_and_image_setting_is_documented():
    settings = [
        *inspect.signature(images.build_data).parameters,
        *inspect.signature(images.build_model).parameters,
    ]
    expected = {
        "api": tl.__all__,
        "recipes": EVENTS,
        "images": set(settings) - {"info", "run_mode"},
    }
    for name, words in expected.items():
        assert [
            word for word in words if not re.search(rf"[`.]{word}`", page(f"docs/{name}.md"))
        ] == []


def test_links_lead_somewhere():
    for file in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(
            r'(?:\]\(|src=")([^)#":]*)#?([^)":]*)[)"]', file.read_text()
        ):
            path = file.parent / target if target else file
            assert path.exists(), (file.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings], anchor
