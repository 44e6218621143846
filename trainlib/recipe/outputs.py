"""Let the recipe's `analyze` and `export` fill their folders, on process 0 alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainlib.checkpoint.files import replacing
from trainlib.checkpoint.model_weights import fit_weights
from trainlib.distributed.fsdp import is_sharded
from trainlib.loop.model_state import ModelState, read_only_eval
from trainlib.recipe.recipe import Recipe
from trainlib.seeding import keeping_generators, seed_everything


@dataclass
class RecipeOutputs:
    """`state` is always the model's own, gathered. None of this leaves a trace on the training."""

    recipe: Recipe
    seed: int
    device: torch.device

    def analyze(
        self, folder: Path, model: nn.Module, state: dict[str, Any], data: Mapping[str, Any]
    ) -> None:
        if analyze := self.recipe.analyze:
            whole = self._whole(model, state, folder)
            self._fill(folder, whole, lambda scratch: analyze(whole, data, scratch))

    def export(
        self, folder: Path, model: nn.Module, state: dict[str, Any], instead: dict[str, Any]
    ) -> None:
        """`instead` are the weights to export, if not the model's own."""
        if export := self.recipe.export:
            whole = self._whole(model, state, folder)
            with ModelState(whole) as found:
                if instead:
                    fit_weights(whole, instead, folder, strict=True)
                self._fill(folder, whole, lambda scratch: export(whole, scratch))
                found.restore()

    def _whole(self, model: nn.Module, state: dict[str, Any], folder: Path) -> nn.Module:
        """Under FSDP, that is a copy on the host."""
        if is_sharded(model):
            with keeping_generators(self.device):
                model = self.recipe.build_model(whole=True)
            fit_weights(model, state, folder, strict=True)
        return model

    def _fill(self, folder: Path, model: nn.Module, call: Callable[[Path], Any]) -> None:
        with (
            keeping_generators(self.device),
            read_only_eval(model),
            replacing(folder, folder=True) as scratch,
        ):
            seed_everything(self.seed, purpose="analyze")
            call(scratch)
            for file in scratch.rglob("*.safetensors"):  # Their library ignores the umask.
                file.chmod(scratch.stat().st_mode & 0o666)
