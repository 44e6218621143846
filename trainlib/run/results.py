"""What modes eval and predict read and write."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainlib.checkpoint.files import replacing, to_json, write_file
from trainlib.checkpoint.store import find_checkpoint
from trainlib.checkpoint.weights import read_facts
from trainlib.config.fields import show
from trainlib.config.schema import Config
from trainlib.distributed.collectives import on_main
from trainlib.errors import UserError, name_some
from trainlib.run.console import figures
from trainlib.run.folder import numbered, read_summary, runs_named
from trainlib.run.recipe import Recipe
from trainlib.run.resume import Identity

log = logging.getLogger("trainlib")


def _warn_of_other_settings(cfg: Config, folder: Path, weights: Path) -> None:
    """Another seed, for one, can put training samples in `val`. What was typed is meant."""
    run = folder if weights.is_relative_to(folder) else weights.parent
    before, now = read_summary(run).get("settings", {}), Identity.of(cfg, {}, {}).settings
    changes = [
        f"{key} {show(before.get(key))[:80]}"
        for key in ({**before, **now} if before else ())
        if key.partition(".")[0] in ("seed", "data", "model", "loss")
        and before.get(key) != now.get(key)
        and not any(f"{key}.".startswith(f"{typed}.") for typed in cfg.source.as_typed)
    ]
    if changes:
        log.warning(
            f"These weights were trained with other settings: {name_some(changes)}. "
            f"To use those, pass --output_dir {run}, and no --config or --recipe."
        )


class Results:
    """The weights that `eval.weights` means, and the files that are written from them.

    The recipe gets the `info` and the `progress` that were stored with the weights.
    """

    def __init__(self, cfg: Config, recipe: Recipe) -> None:
        newest = next(iter(runs_named(cfg.source.name).values()), numbered(cfg.source.name, 1))
        self.folder = Path(cfg.output_dir).expanduser() if cfg.output_dir else newest
        self.weights = self._find(cfg.eval.weights)
        _warn_of_other_settings(cfg, self.folder, self.weights)
        self._split = re.sub(r"[^\w.-]", "_", cfg.eval.split)
        facts = read_facts(self.weights)
        recipe.info.update(facts.get("info", {}))
        vars(recipe.progress).update(facts.get("progress", {}))
        self._step = facts.get("progress", {}).get("step")

    def _find(self, choice: str) -> Path:
        if choice not in ("best", "last"):
            return Path(choice).expanduser()
        if choice == "best" and (self.folder / "best.safetensors").is_file():
            return self.folder / "best.safetensors"
        if (last := self.folder / "model.safetensors").is_file():
            if choice == "best":
                log.warning(f"{self.folder} has no best weights: using the last.")
            return last
        if (checkpoint := find_checkpoint(self.folder)) is None:
            raise UserError(
                f"There are no weights in {self.folder}. Train first, or pass --output_dir RUN "
                "or --eval.weights FILE."
            )
        log.warning("The run has not finished: using its newest checkpoint.")
        return ema if (ema := checkpoint / "ema.safetensors").is_file() else checkpoint

    def write_metrics(self, metrics: Mapping[str, float]) -> None:
        named = {f"{self._split}/{name}": value for name, value in metrics.items()}
        file = self.folder / f"eval-{self._split}.json"
        content = {"weights": str(self.weights), "step": self._step, "metrics": named}
        on_main(lambda: write_file(file, to_json(content, indent=2)))
        log.info(f"{figures(named)}\nWritten to {file}")

    def write_predictions(self, outputs: Mapping[Any, Any]) -> None:
        file = self.folder / f"predictions-{self._split}.jsonl"

        def write() -> None:
            with replacing(file) as scratch, scratch.open("wb") as stream:
                for values in zip(*outputs.values(), strict=True):
                    stream.write(to_json(dict(zip(map(str, outputs), values, strict=True))))

        on_main(write)
        log.info(f"{len(next(iter(outputs.values()), ())):,} predictions written to {file}")
