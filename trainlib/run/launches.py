"""How each stretch of a run's steps was launched, so that any step can be trained again."""

import os
from pathlib import Path
from typing import Any, TypedDict

import torch

from trainlib.checkpoint.store import run_facts
from trainlib.config.fields import to_yaml
from trainlib.distributed.launcher import world_size

# A launcher's variables that change how a step is computed, and that no setting stands for.
VARIABLES = (
    "ACCELERATE_USE_CPU",
    "ACCELERATE_USE_FSDP",
    "FSDP_VERSION",
    "FSDP_TRANSFORMER_CLS_TO_WRAP",
)


class Launch(TypedDict):
    step: int  # It made the steps after this one, until the next launch began.
    script: str | None
    directory: str | None  # The working directory.
    processes: int
    threads: int | None
    environment: dict[str, str]
    code: dict[str, str]
    config: str  # As YAML, which unlike JSON can hold an infinity.


def note_launch(
    checkpoint: Path | None,
    step: int,
    config: dict[str, Any],
    script: Path | None,
    code: dict[str, str],
) -> list[Launch]:
    """The launches that led to the checkpoint, and then this one, unless it is just as the last."""
    stored = run_facts(checkpoint).get("launches", []) if checkpoint else []
    earlier = before_step(stored, step)
    settings = {key: value for key, value in config.items() if key not in ("output_dir", "resume")}
    launch = Launch(
        step=step,
        script=None if script is None else str(script.absolute()),
        directory=str(Path.cwd()),
        processes=world_size(),
        threads=torch.get_num_threads(),
        environment={name: os.environ[name] for name in VARIABLES if name in os.environ},
        code=code,
        config=to_yaml(settings),
    )
    is_repeat = bool(earlier) and {**earlier[-1], "step": step} == launch
    return earlier if is_repeat else [*earlier, launch]


def before_step(launches: list[Launch], step: int) -> list[Launch]:
    """Those that had a part in the weights as they are after that step."""
    return [launch for launch in launches if launch["step"] < step]
