"""Let the recipe's `analyze` and `export` fill their folders, on process 0 alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.files import replacing
from trainlib.checkpoint.model_weights import load_matching_weights
from trainlib.distributed.fsdp import is_sharded
from trainlib.loop.model_state import ModelState, read_only_eval
from trainlib.recipe.recipe import Recipe
from trainlib.seeding import keeping_generators, seed_everything


@dataclass
class RecipeOutputs:
    """Calls a recipe's `analyze` and `export`, and leaves the model and the generators unchanged.

    The methods' `state` is the model's `state_dict`, gathered from all processes.
    """

    recipe: Recipe
    seed: int
    device: torch.device

    def analyze(
        self, folder: Path, model: nn.Module, state: dict[str, Tensor], data: Mapping[str, Any]
    ) -> None:
        """Fill `folder` through the recipe's `analyze`, if it has one."""
        if self.recipe.analyze:
            model = self._unsharded(model, state, folder)
            with self._filling(folder, model) as temporary:
                self.recipe.analyze(model, data, temporary)

    def export(
        self, folder: Path, model: nn.Module, state: dict[str, Tensor], instead: dict[str, Tensor]
    ) -> None:
        """Fill `folder` through the recipe's `export`, if it has one.

        Unless `instead` is empty, those weights are exported in place of the model's own.
        """
        if self.recipe.export:
            model = self._unsharded(model, state, folder)
            with ModelState(model) as original:
                if instead:
                    load_matching_weights(model, instead, folder, strict=True)
                with self._filling(folder, model) as temporary:
                    self.recipe.export(model, temporary)
                original.restore()

    def _unsharded(self, model: nn.Module, state: dict[str, Tensor], folder: Path) -> nn.Module:
        """Return the model itself, or under FSDP a whole copy on the CPU."""
        if is_sharded(model):
            with keeping_generators(self.device):
                model = self.recipe.build_model(whole=True)
            load_matching_weights(model, state, folder, strict=True)
        return model

    @contextmanager
    def _filling(self, folder: Path, model: nn.Module) -> Iterator[Path]:
        """Yield a temporary folder that then replaces `folder`. Seed, and set eval mode."""
        with (
            keeping_generators(self.device),
            read_only_eval(model),
            replacing(folder, folder=True) as temporary,
        ):
            seed_everything(self.seed, purpose="analyze")
            yield temporary
            for file in temporary.rglob("*.safetensors"):  # Their library ignores the umask.
                file.chmod(temporary.stat().st_mode & 0o666)
