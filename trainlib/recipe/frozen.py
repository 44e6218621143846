"""Teachers and reference models, which each launch builds anew and no file stores."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainlib.checkpoint.model_weights import fit_weights
from trainlib.checkpoint.weight_files import read_weights
from trainlib.config.schema import Config
from trainlib.errors import UserError
from trainlib.seeding import derive_seed, keeping_generators, seed_generators


class Frozen:
    """What the recipe's `build_frozen` returns for the model as the run began with it.

    Its state is the size of its weights, so that a resume notices other ones.
    """

    def __init__(
        self, build: Callable[..., Any], model: nn.Module, cfg: Config, device: torch.device
    ) -> None:
        if cfg.init_from:  # Also on resume and in mode eval, where the script does not load it.
            found = read_weights(cfg.init_from)
            if found.fault:
                raise UserError(f"{found.fault} Use an intact copy.")
            fit_weights(model, found.state or {}, Path(cfg.init_from), strict=False)
        with keeping_generators(device):
            seed_generators(derive_seed(cfg.seed, "frozen"), device)
            self.value = build(model)
        parts = self.value.values() if isinstance(self.value, Mapping) else [self.value]
        if not all(isinstance(part, nn.Module) for part in parts):
            raise UserError("build_frozen must return an nn.Module, or a mapping of them.")
        self._all, self._may_change = nn.ModuleList(parts), cfg.resume == "latest"
        if not set(self._all.parameters()).isdisjoint(model.parameters()):
            raise UserError("build_frozen returned the model's own weights. Use copy.deepcopy.")
        if any(map(nn.parameter.is_lazy, self._all.parameters())):
            raise UserError("build_frozen returned lazy layers. Run a batch through them first.")
        self._all.to(device).eval().requires_grad_(False)

    def state_dict(self) -> dict[str, Any]:
        norms = [float(each.float().norm()) for each in self._all.parameters()]
        return {"norms": norms}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        then, now = state["norms"], self.state_dict()["norms"]
        pairs = zip(then, now, strict=False)
        is_same = len(then) == len(now) and all(math.isclose(*p, rel_tol=1e-5) for p in pairs)
        if not is_same and not self._may_change:
            raise UserError(
                "build_frozen gives other weights than the run was saved with. Has init_from been "
                "replaced? If a hook changes them, make them a part of the model instead. To go on "
                "with these, add --resume latest and the run's --output_dir."
            )
