"""Write docs/api.md from the docstrings, with griffe2md. It reads the source, and imports none."""

import re
from pathlib import Path

import griffe
import griffe2md
from jinja2 import ChoiceLoader, DictLoader, Environment

ROOT = Path(__file__).resolve().parent.parent

GROUPS = {
    "Starting": "build_accelerator seed_everything",
    "Loading batches": "build_loader resumable GlobalBatch GeneratedData",
    "Reading files": "open_text read_image hash_files natural_sorted",
    "Optimizing": "build_optimizer build_scheduler set_lr scale_lr ModelEma",
    "Training": "prepare_model train_one_epoch train_step Step sum_losses Progress Hooks",
    "Evaluating": "evaluate predict",
    "Saving and loading": "save_state load_state find_checkpoint load_weights read_info load_run",
    "Logging": "Meters Timers Logger read_history",
    "Stopping": "should_stop Interrupts Interrupted UserError RunError clean_exit",
    "For copies of the script": (
        "parse_config Config setting launch start_console Recipe Run Reporter Results"
    ),
}

INTRODUCTION = """\
# API reference

Every name here is imported from `trainlib`. To see them work together, read
[Your own loop](library.md) or [train.py](../train.py).

`make docs` generates this page from the docstrings, so make any change there.
"""

OPTIONS: griffe2md.ConfigDict = {
    "heading_level": 3,
    "line_length": 100,
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "show_signature_annotations": True,
    "summary": False,
}

# griffe2md's own templates repeat each type, in HTML, with a link that leads nowhere.
ITEMS = """\
{% for item in section.value %}
- `{{ item.name }}`: {{ item.description | indent(2) }}
{%- endfor %}"""
TEMPLATES = {
    "docstring/parameters.md.jinja": "**Arguments**\n" + ITEMS,
    "docstring/attributes.md.jinja": "**Attributes**\n" + ITEMS,
    "docstring/returns.md.jinja": "**Returns:** {{ section.value[0].description }}",
}


def load_package() -> griffe.Object | griffe.Alias:
    return griffe.load(
        "trainlib",
        search_paths=[ROOT],
        try_relative_path=False,
        allow_inspection=False,
        docstring_parser="google",
        docstring_options={"returns_multiple_items": False},
    )


def heading(name: str, level: int) -> str:
    """Turn "`trainlib.Step.update`" into "#### Step.update"."""
    return "#" * level + " " + name.replace("`", "").removeprefix("trainlib.")


def build_environment() -> Environment:
    environment: Environment = griffe2md.prepare_env()
    assert environment.loader is not None
    environment.loader = ChoiceLoader([DictLoader(TEMPLATES), environment.loader])
    environment.filters["heading"] = heading
    return environment


def build_page() -> str:
    package, environment = load_package(), build_environment()
    index, sections = ["| Job | Names |", "|---|---|"], []
    for job, names in GROUPS.items():
        links = [f"[`{name}`](#{name.lower()})" for name in names.split()]
        index.append(f"| {job} | {', '.join(links)} |")
        sections.append(f"## {job}")
        for name in names.split():
            options = OPTIONS.copy()
            options["merge_init_into_class"] = name != "Config"  # config.md lists its fields.
            context = griffe2md.prepare_context(package[name], options)
            template = environment.get_template(f"{package[name].kind.value}.md.jinja")
            sections.append(template.render(context))
    body = re.sub(r"\bdocs/([\w/-]+\.md)", r"[\g<0>](\1)", "\n\n".join(sections))
    page = "\n\n".join([INTRODUCTION, "\n".join(index), body])
    return re.sub(r"\n{3,}", "\n\n", page).rstrip() + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(build_page(), encoding="utf-8")
