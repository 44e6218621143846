"""With `checkpoint.store_frozen: false`, what `build_model` gives again is stored as a checksum."""

import gc
import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from trainlib.checkpoint.encoding import Checksum, signature
from trainlib.distributed.collectives import on_main
from trainlib.distributed.unwrapping import address, plain_name, plain_state_dict
from trainlib.errors import name_some
from trainlib.internals.tensors import call_without_subclasses

log = logging.getLogger("trainlib")


class Base:
    """Knows the model's frozen tensors as they were built. Until `build`, it leaves nothing out.

    Attributes:
        repeats: Whether two calls of `build_model` are known to give the same frozen tensors.
    """

    def __init__(self) -> None:
        self.repeats = False
        self._checksums: dict[str, Checksum] = {}

    def build(self, new_model: Callable[[], nn.Module]) -> nn.Module:
        """Return a new model, and note those of its frozen tensors that can be built again.

        To find out which can, a run's first launch builds the model twice.
        """
        first = None
        if not self.repeats:
            first = _frozen_checksums(new_model())
            gc.collect()  # So that two models are never in memory together.
        model = new_model()
        # Every process must leave out the same tensors.
        checksums = on_main(lambda: _frozen_checksums(model))
        differing = on_main(
            lambda: [k for k, v in checksums.items() if first and first.get(k) != v]
        )
        if differing:
            log.info(f"Each build_model gives another {name_some(differing, 3)}, which is stored.")
        self.repeats = not differing
        self._checksums = {key: each for key, each in checksums.items() if key not in differing}
        return model

    def leave_out(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return a model's state with a checksum in place of each tensor that is as built."""
        result = dict(state)
        for key, checksum in self._checksums.items():
            # Validation would take the views in `signature` for writes, and copy the tensor.
            if key in state and call_without_subclasses(signature, state[key]) == checksum.digest:
                result[key] = checksum
        return result

    def leave_out_of_checkpoint(self, states: dict[str, Any]) -> None:
        """Leave those tensors out of the state "model", and out of an EMA that shares them."""
        if not self._checksums or "model" not in states:
            return
        model = states["model"]
        states["model"] = self.leave_out(model)
        ema = states.get("ema", {})
        for key, stored in states["model"].items():
            if isinstance(stored, Checksum) and address(ema.get(key)) == address(model[key]):
                ema[key] = stored


def _frozen_checksums(model: nn.Module) -> dict[str, Checksum]:
    """Return the checksum of each dense tensor in the model's state that does not train."""
    parameters = model.named_parameters(remove_duplicate=False)
    trainable = {plain_name(name) for name, parameter in parameters if parameter.requires_grad}
    return {
        key: Checksum(signature(tensor), tuple(tensor.shape))
        for key, tensor in plain_state_dict(model).items()
        if key not in trainable and address(tensor) and not tensor.is_quantized
    }
