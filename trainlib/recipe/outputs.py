"""Let the recipe's `analyze` and `export` fill their folders, on process 0 alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.files import replacing
from trainlib.checkpoint.model_weights import changed_frozen, load_matching_weights
from trainlib.checkpoint.writer import host_copy
from trainlib.distributed.fsdp import is_sharded
from trainlib.distributed.unwrapping import address, plain_state_dict
from trainlib.loop.model_state import read_only_eval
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
            if is_sharded(model):
                model = self._rebuilt(state, folder)
            with self._filling(folder, model) as temporary:
                self.recipe.analyze(model, data, temporary)

    def export(
        self, folder: Path, model: nn.Module, state: dict[str, Tensor], instead: dict[str, Tensor]
    ) -> None:
        """Fill `folder` through the recipe's `export`, if it has one.

        Unless `instead` is empty, those weights are exported in place of the model's own.
        """
        if not self.recipe.export:
            return
        own = None
        if is_sharded(model):
            model = self._rebuilt(instead or state, folder)
        elif instead:
            # A checksum stands for a frozen weight as it was built, which may have thawed since.
            if changed := changed_frozen(instead, state):
                as_built = plain_state_dict(self._rebuilt(instead, folder))
                instead = instead | {key: as_built[key] for key in changed}
            # Only what the load overwrites is copied, and a frozen base is not among that.
            differing = [
                k for k in state if address(instead.get(k)) not in (None, address(state[k]))
            ]
            own = instead | state | host_copy({key: state[key] for key in differing})
            load_matching_weights(model, instead, folder, strict=True)
        with self._filling(folder, model) as temporary:
            self.recipe.export(model, temporary)
        if own:
            load_matching_weights(model, own, folder, strict=True)

    def _rebuilt(self, state: dict[str, Tensor], folder: Path) -> nn.Module:
        """Return a new model on the CPU and in one piece, with this state."""
        with keeping_generators(self.device):
            model = self.recipe.build_model(whole=True)
        load_matching_weights(model, state, folder, strict=True)
        return model

    @contextmanager
    def _filling(self, folder: Path, model: nn.Module) -> Iterator[Path]:
        """Yield a temporary folder that then replaces `folder`. Seed, and set eval mode."""
        with (
            keeping_generators(self.device),
            self.recipe.state.kept(),
            read_only_eval(model),
            replacing(folder, folder=True) as temporary,
        ):
            seed_everything(self.seed, purpose="analyze")
            yield temporary
            for file in temporary.rglob("*.safetensors"):  # Their library ignores the umask.
                file.chmod(temporary.stat().st_mode & 0o666)
