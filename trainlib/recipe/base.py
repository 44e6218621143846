"""With `checkpoint.store_frozen: false`, what `build_model` gives again is stored as a checksum."""

import gc
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from trainlib.checkpoint.encoding import Checksum, signature
from trainlib.checkpoint.sharing import trainable_keys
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
        self._differing: list[str] = []  # The keys of tensors that two builds did not agree on.

    def build(self, new_model: Callable[[], nn.Module], context: dict[str, Any]) -> nn.Module:
        """Return a new model, and note those of its tensors that can be built again.

        To find out which can, a run's first launch also builds one as mode eval would, on another
        number of threads. `context` holds the `run_mode` that the recipe's functions get.
        """
        own_trial = None if self.repeats else _try_building(new_model, context)
        model = new_model()
        # Process 0 decides, since all must leave out the same tensors.
        built = on_main(lambda: _checksums(model))
        trial = on_main(lambda: own_trial)
        self._checksums = {k: v for k, v in built.items() if trial is None or trial.get(k) == v}
        self._differing = [key for key in built if key not in self._checksums]
        return model

    def forget_trainable(self, model: nn.Module) -> None:
        """Call it once the optimizer is built, which may have frozen more."""
        trainable = trainable_keys(model)
        self._checksums = {k: v for k, v in self._checksums.items() if k not in trainable}
        differing = [key for key in self._differing if key not in trainable]
        if differing:
            log.info(f"Each build_model gives another {name_some(differing, 3)}, which is stored.")
        self.repeats = bool(self._checksums) and not differing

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


def _try_building(
    new_model: Callable[[], nn.Module], context: dict[str, Any]
) -> dict[str, Checksum]:
    """Return the checksums of a model that is built otherwise than in training, and then freed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(threads - 1 or 2)
    context["run_mode"] = "eval"
    try:
        return _checksums(new_model())
    except Exception:  # Then everything is stored. If training's build fails too, that says why.
        return {}
    finally:
        context["run_mode"] = "train"
        torch.set_num_threads(threads)
        gc.collect()


def _checksums(model: nn.Module) -> dict[str, Checksum]:
    """Return the checksum of each dense tensor in the model's state, except small buffers.

    Those often hold statistics of the data, which `load_run` does not read.
    """
    small = {
        plain_name(key)
        for key, buffer in model.named_buffers()
        if address(buffer) and buffer.nbytes < 2**16
    }
    return {
        key: Checksum(signature(tensor), tensor.dtype, tuple(tensor.shape))
        for key, tensor in plain_state_dict(model).items()
        if key not in small and address(tensor) and not tensor.is_quantized
    }
