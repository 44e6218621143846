"""The resolved config in a run's folder, and how it is told from one that the user has written."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlib.config.fields import escape, to_yaml

_USUAL_NAME = "config.yaml"
_FALLBACK_NAME = "config.resolved.yaml"  # For a folder whose config.yaml is the user's own.
CONFIG_NAMES = (_FALLBACK_NAME, _USUAL_NAME)
_HEADING = b"# trainlib writes this file at each launch, unless you edit it."
_IN_EVERY_RESOLVED = {"recipe", "mode", "output_dir", "resume", "init_from", "analyze", "log"}


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:8].encode()


def as_file(resolved: dict[str, Any]) -> bytes:
    """Return the content of a run's config file.

    Its first line has a checksum of `output_dir` and one of all other lines, which show an edit.
    """
    rest = to_yaml(resolved).encode(errors="backslashreplace")
    folder = _checksum(ascii(escape(resolved["output_dir"])).encode())
    return b"%s %s %s\n%s" % (_HEADING, folder, _checksum(rest), rest)


def is_as_written(file: Path) -> bool:
    """Return whether a file exists, with the content that trainlib gave it."""
    if not file.is_file():
        return False
    first, _, rest = file.read_bytes().partition(b"\n")
    return first.startswith(_HEADING) and first.endswith(_checksum(rest))


def _is_damaged(file: Path) -> bool:
    """Return whether a file is empty, zeroed or cut short, as after a power cut or a full disk."""
    content = file.read_bytes()
    if not content.strip(b"\0") or _HEADING.startswith(content) or b"\0" * 8 in content:
        return True
    # `log` is the last section that every run writes.
    return content.startswith(_HEADING) and (b"\0" in content or b"\nlog:" not in content)


def belongs_to_the_user(file: Path) -> bool:
    """Return whether the user has written or edited a config file, so that it must be kept."""
    if not file.is_file() or is_as_written(file) or _is_damaged(file):
        return False
    # The first release wrote no checksum. Its files have all these keys, and no comment.
    content = b"\n" + file.read_bytes()
    lacks_a_key = any(f"\n{key}:".encode() not in content for key in _IN_EVERY_RESOLVED)
    return lacks_a_key or b"#" in content


def place_for_config(folder: Path, files_read: list[Path]) -> Path | None:
    """Return where to write a run's resolved config, so that the user's own stays as it is.

    That is nowhere if the user has edited config.resolved.yaml, and this launch has read it.
    """
    usual = folder / _USUAL_NAME
    fallback = folder / _FALLBACK_NAME
    if not (fallback.exists() or belongs_to_the_user(usual)):
        return usual
    was_read = fallback.resolve() in map(Path.resolve, files_read)
    return None if was_read and belongs_to_the_user(fallback) else fallback


def find_config(folder: Path) -> Path | None:
    """Return a run's config file, or None if that is missing or damaged."""
    for name in CONFIG_NAMES:
        file = folder / name
        if file.is_file():
            return None if _is_damaged(file) else file
    return None


def is_run_folder(folder: Path) -> bool:
    return (folder / "summary.json").is_file() or any(folder.glob("checkpoints/step-*"))


def point_at_own_folder(file: Path, values: dict[str, Any]) -> None:
    """If a file is a run's own config, set `output_dir` in its values to the folder it lies in.

    So it still means that run once the folder is copied or moved. An edited `output_dir` is kept.
    """
    is_resolved = file.name in CONFIG_NAMES and values.keys() >= _IN_EVERY_RESOLVED
    if not is_resolved or not is_run_folder(file.parent):
        return
    if not _has_edited_output_dir(file, values["output_dir"]):
        values["output_dir"] = escape(str(file.parent))


def _has_edited_output_dir(file: Path, output_dir: object) -> bool:
    """Return whether the user has changed `output_dir` in a run's config file."""
    content = file.read_bytes()
    if _HEADING in content:
        return b"%s %s" % (_HEADING, _checksum(ascii(output_dir).encode())) not in content
    # The first release wrote no checksum, but these files have the original value.
    traces = {"train.log": f"\noutput_dir: {output_dir}\n", "summary.json": f'"{output_dir}"'}
    for name, trace in traces.items():
        with suppress(OSError):
            if trace in (file.parent / name).read_text("utf-8", "replace"):
                return False
    return True
