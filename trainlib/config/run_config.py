"""The resolved config in a run's folder, and how it is told from one that the user has written."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlib.config.fields import escape, to_yaml

_USUAL, _BESIDE_THE_USERS = "config.yaml", "config.resolved.yaml"
CONFIG_NAMES = (_BESIDE_THE_USERS, _USUAL)
_HEADING = b"# trainlib writes this file at each launch, unless you edit it."
_IN_EVERY_RESOLVED = {"recipe", "mode", "output_dir", "resume", "init_from", "analyze", "log"}


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest()[:8].encode()


def as_file(resolved: dict[str, Any]) -> bytes:
    """Its first line has a checksum of `output_dir`, and one of all the rest."""
    rest = to_yaml(resolved).encode(errors="backslashreplace")
    folder = _checksum(ascii(escape(resolved["output_dir"])).encode())
    return b"%s %s %s\n%s" % (_HEADING, folder, _checksum(rest), rest)


def is_as_written(file: Path) -> bool:
    """Whether the file is there, with the content that trainlib gave it."""
    first, _, rest = (file.read_bytes() if file.is_file() else b"").partition(b"\n")
    return first.startswith(_HEADING) and first.endswith(_checksum(rest))


def _is_damaged(file: Path) -> bool:
    """Emptied, zeroed or cut short, as a power cut or a full disk leaves a file."""
    content = file.read_bytes()
    if not content.strip(b"\0") or _HEADING.startswith(content) or b"\0" * 8 in content:
        return True
    return content.startswith(_HEADING) and (b"\0" in content or b"\nlog:" not in content)


def belongs_to_the_user(file: Path) -> bool:
    """Whether they wrote or edited it. The first release's files have no checksum."""
    if not file.is_file() or is_as_written(file) or _is_damaged(file):
        return False
    content = file.read_bytes()
    lacks_a_key = any(f"\n{key}:".encode() not in b"\n" + content for key in _IN_EVERY_RESOLVED)
    return lacks_a_key or b"#" in content


def place_for_config(folder: Path, files_read: list[Path]) -> Path | None:
    """Where the resolved config goes, so that the user's own stays as it is."""
    usual, other = folder / _USUAL, folder / _BESIDE_THE_USERS
    if not (other.exists() or belongs_to_the_user(usual)):
        return usual
    is_read = other.resolve() in [file.resolve() for file in files_read]
    return None if is_read and belongs_to_the_user(other) else other


def find_config(folder: Path) -> Path | None:
    """The run's settings, unless that file is missing or damaged."""
    file = next((folder / name for name in CONFIG_NAMES if (folder / name).is_file()), None)
    return None if file is None or _is_damaged(file) else file


def is_run_folder(folder: Path) -> bool:
    return (folder / "summary.json").is_file() or any(folder.glob("checkpoints/step-*"))


def follow_the_run(file: Path, values: dict[str, Any]) -> None:
    """A run's own config means the folder that it lies in, also once that is copied or moved."""
    is_resolved = file.name in CONFIG_NAMES and values.keys() >= _IN_EVERY_RESOLVED
    if not is_resolved or not is_run_folder(file.parent):
        return
    if not _has_chosen_folder(file, values["output_dir"]):
        values["output_dir"] = escape(str(file.parent))


def _has_chosen_folder(file: Path, output_dir: Any) -> bool:
    """Whether the user has changed `output_dir`. The first release noted it only elsewhere."""
    content = file.read_bytes()
    if _HEADING in content:
        return b"%s %s" % (_HEADING, _checksum(ascii(output_dir).encode())) not in content
    traces = {"train.log": f"\noutput_dir: {output_dir}\n", "summary.json": f'"{output_dir}"'}
    for name, trace in traces.items():
        with suppress(OSError):
            if trace in (file.parent / name).read_text("utf-8", "replace"):
                return False
    return True
