"""Teachers and reference models, which each launch builds again and no file stores."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from trainlib.checkpoint.model_weights import load_matching_weights
from trainlib.checkpoint.weight_files import read_weights
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.seeding import derive_seed, keeping_generators, seed_generators


class Frozen:
    """Calls the recipe's `build_frozen` on the model as the run began, and freezes the result.

    Its state holds only the norm of each parameter, which lets a resume notice other weights.

    Attributes:
        value: The module, or the mapping of modules, that `build_frozen` has returned.
    """

    def __init__(
        self, build: Callable[..., Any], model: nn.Module, cfg: Config, device: torch.device
    ) -> None:
        if cfg.init_from:  # Also on resume and in mode eval, where the script does not load it.
            found = read_weights(cfg.init_from)
            if found.fault:
                raise UserError(f"{found.fault} Use an intact copy.")
            load_matching_weights(model, found.state, found, strict=False)
        with keeping_generators(device):
            seed_generators(derive_seed(cfg.seed, "frozen"), device)
            self.value = build(model)
        parts = self.value.values() if isinstance(self.value, Mapping) else [self.value]
        if not all(isinstance(part, nn.Module) for part in parts):
            raise UserError("build_frozen must return an nn.Module, or a mapping of them.")
        self._modules = nn.ModuleList(parts)
        self._may_change = cfg.resume == "latest"
        if not set(self._modules.parameters()).isdisjoint(model.parameters()):
            raise UserError("build_frozen returned the model's own weights. Use copy.deepcopy.")
        if any(map(nn.parameter.is_lazy, self._modules.parameters())):
            raise UserError("build_frozen returned lazy layers. Run a batch through them first.")
        self._modules.to(device).eval().requires_grad_(False)

    def _norms(self) -> list[float]:
        return [float(parameter.float().norm()) for parameter in self._modules.parameters()]

    def state_dict(self) -> dict[str, list[float]]:
        return {"norms": self._norms()}

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        """Load nothing, but raise `UserError` if the weights are not those of the saved run."""
        saved = state["norms"]
        current = self._norms()
        is_close = partial(math.isclose, rel_tol=1e-5)
        is_same = len(saved) == len(current) and all(map(is_close, saved, current))
        if not is_same and not self._may_change:
            raise UserError(
                "build_frozen gives other weights than the run was saved with. Has init_from been "
                "replaced? If a hook changes them, make them a part of the model instead. To "
                "continue with these, add --resume latest and the run's --output_dir."
            )
