"""A simulated CUDA device, so that the code for GPUs runs on a machine without one.

A tensor is "on the device" when its storage is marked so. The arithmetic stays the CPU's. What is
simulated is where a real device differs in kind:

- Mixing devices, and `.numpy()` of a device's tensor, raise.
- Whatever would make the host wait for the device is recorded, with the line that caused it.
- A non-blocking copy to the host arrives only at the next wait.
- While TF32 is allowed, products of matrices keep 10 bits of their inputs.

It also plays Apple's MPS, which has no float64, no streams and no pinned memory. There it refuses
to train BatchNorm in channels-last, to which torch has given wrong gradients.

It patches torch for good, so call `install` in a process of its own. docs/scaling.md says what
it cannot see.
"""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("cuda", 0)
_TORCH = str(Path(torch.__file__).parent)

# Their result is a Python value, or has a shape that depends on the data.
_READERS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__repr__"),
    *("equal", "allclose", "nonzero", "argwhere", "masked_select", "unique", "bincount"),
}
_MAY_MIX = {"copy_", "data", "view_as", "expand_as", "_has_compatible_shallow_copy_type"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "einsum"}


def _tensors(*nests):
    leaves = tree_leaves(nests)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _has(tensor, mark):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), mark, False)


def _mark(nest, mark):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(nest):
            setattr(tensor.untyped_storage(), mark, True)
    return nest


def _is_on_device(tensor):
    return _has(tensor, "on_device")


def _pinned(tensor, *_):
    if _is_on_device(tensor):
        raise RuntimeError("cannot pin a tensor that is on the device")
    return tensor if _has(tensor, "pinned") else _mark(tensor.clone(), "pinned")


def _as_tf32(value):
    """With its 13 lowest bits cleared. The gradient passes through."""
    if not isinstance(value, Tensor) or value.dtype != torch.float32:
        return value
    cleared = (value.detach().view(torch.int32) & -(2**13)).view(torch.float32)
    return value + (cleared - value.detach())


def _cdist_in_tf32(a, b):
    """As torch computes the distances of more than 25 points: by a product of matrices."""
    norms_a, norms_b = a.square().sum(-1, keepdim=True), b.square().sum(-1, keepdim=True)
    left = torch.cat([-2 * a, norms_a, torch.ones_like(norms_a)], -1)
    right = torch.cat([b, torch.ones_like(norms_b), norms_b], -1)
    return (_as_tf32(left) @ _as_tf32(right).mT).clamp(min=0).sqrt()


class Simulation(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device, self.is_mps = device, device.type == "mps"
        self.waits = []  # "file:line operation", of the innermost caller outside torch.
        self.bytes_sent = 0  # To the device.
        self._on_their_way = []

    def wait(self, operation="synchronize"):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((_TORCH, __file__)):
            frame = frame.f_back
        self.waits.append(f"{frame.f_code.co_filename}:{frame.f_lineno} {operation}")
        while self._on_their_way:
            target, values = self._on_their_way.pop(0)
            target.data.copy_(values)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        is_property = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_property else function.__name__
        given = _tensors(args, kwargs)
        on_device = any(map(_is_on_device, given))

        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_":
            return self._copy(*args, **kwargs)
        if name == "is_pinned":
            return _has(args[0], "pinned")
        if name == "record_stream":
            return None
        if on_device:
            answers = {"device": self.device, "is_cpu": False, "get_device": 0}
            answers |= {"is_cuda": not self.is_mps, "is_mps": self.is_mps}
            if name in answers:
                return answers[name]
            self._check(name, args, given)

        is_pinned = kwargs.pop("pin_memory", False)
        if (asked := kwargs.get("device")) is not None and torch.device(asked).type != "meta":
            was_on_device, on_device = on_device, torch.device(asked).type == self.device.type
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor") and on_device != was_on_device:
                self.wait(name)
                args = (args[0].clone() if given else args[0], *args[1:])
        elif name == "new_tensor" and on_device:
            self.wait(name)
        result = self._compute(function, name, args, kwargs, on_device)
        if is_pinned:
            _mark(result, "pinned")
        return self._on_the_device(result) if on_device else result

    def _on_the_device(self, result):
        if self.is_mps and any(each.dtype == torch.float64 for each in _tensors(result)):
            raise TypeError("MPS has no float64")
        return _mark(result, "on_device")

    def _check(self, name, args, given):
        """Of an operation on a device's tensor."""
        on_host = [tensor for tensor in given if not _is_on_device(tensor)]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        is_trained_norm = name == "batch_norm" and torch.is_grad_enabled()
        if self.is_mps and is_trained_norm and not args[0].is_contiguous():
            raise RuntimeError("BatchNorm in channels-last")
        if name in _READERS:
            self.wait(name)
        elif name in ("__getitem__", "__setitem__"):
            if not _is_on_device(args[0]):
                raise RuntimeError("indices should be on the same device as the indexed tensor")
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            is_masked = any(part.dtype == torch.bool for part in _tensors(index))
            is_filled = name == "__setitem__" and not isinstance(args[2], Tensor)
            is_sent = on_host or any(isinstance(part, list) for part in index)
            if is_sent or (is_masked and not is_filled):
                self.wait(name)
        elif name not in _MAY_MIX and any(t.ndim or name in ("stack", "cat") for t in on_host):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")

    def _compute(self, function, name, args, kwargs, on_device):
        if on_device and torch.backends.cuda.matmul.allow_tf32:
            if name in _PRODUCTS:
                args = tuple(map(_as_tf32, args))
            if name == "cdist" and "donot" not in kwargs.get("compute_mode", ""):
                return _cdist_in_tf32(*args)
        return function(*args, **kwargs)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name == "to":
            device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype, layout = torch.device(name), None, None
            non_blocking = kwargs.get("non_blocking", False)
        if not _tensors(tensor) or (device is not None and device.type == "meta"):
            return tensor.to(device if device and device.type == "meta" else "cpu", dtype)
        was_on_device = _is_on_device(tensor)
        if like := _tensors(args):
            on_device = _is_on_device(like[0])
        else:
            on_device = was_on_device if device is None else device.type == self.device.type
        moved = tensor.to(
            dtype or tensor.dtype,
            copy=copy or on_device != was_on_device,
            memory_format=layout or torch.preserve_format,
        )
        if on_device:
            self._on_the_device(moved)
        elif was_on_device and non_blocking:
            _mark(moved, "pinned")
        self._transfer(tensor, moved, non_blocking)
        return moved

    def _copy(self, target, source, non_blocking=False):
        target.copy_(source)
        if _tensors(source):
            self._transfer(source, target, non_blocking)
        return target

    def _transfer(self, source, target, non_blocking):
        """Account for a copy that has been made. Only pinned memory lets the host go on."""
        if _is_on_device(source) == _is_on_device(target):
            return
        if _is_on_device(target):
            self.bytes_sent += source.nbytes
        host = source if _is_on_device(target) else target
        if not (non_blocking and _has(host, "pinned")):
            self.wait("copy")
        elif host is target:
            self._on_their_way.append((target, target.detach().clone()))
            target.data.fill_(77)


def install(kind="cuda"):
    """From now on, this process has one GPU. Returns the Simulation."""
    import accelerate  # noqa: F401  These look at the real machine as they are imported.
    import torch._dynamo

    simulation = Simulation(torch.device(kind, 0))
    torch.accelerator.synchronize = lambda *_: simulation.wait()
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda *_: None
    os.environ["ACCELERATE_TORCH_DEVICE"] = kind
    (_play_mps if simulation.is_mps else _play_cuda)(simulation)
    _use_the_cpus_autocast()
    _group_by_simulated_device()
    _recompute_in(simulation)
    return simulation.__enter__()


def _play_mps(_):
    torch.mps.manual_seed = torch.mps.set_rng_state = lambda *_: None
    torch.mps.get_rng_state = lambda *_: torch.zeros(16, dtype=torch.uint8)
    torch.accelerator.current_stream = Mock(side_effect=RuntimeError("MPS has no streams"))


def _play_cuda(simulation):
    stream = SimpleNamespace(
        synchronize=simulation.wait, wait_stream=Mock(), is_capturing=lambda: False
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_name": "simulated",
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),  # Draws come from the CPU's generator.
        "set_rng_state": None,
        "manual_seed": None,
        "max_memory_allocated": 1_500_000_000,
        "current_stream": stream,
        "stream": nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = type("Stream", (), {"__init__": lambda *_: None})
    torch.cuda.synchronize = torch.accelerator.synchronize
    torch.accelerator.current_stream = lambda *_: stream
    Tensor.pin_memory = _pinned  # The loader's thread calls it, where no mode is in force.
    torch.backends.cudnn.enabled = False


def _use_the_cpus_autocast():
    original = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *a, **k: original(self, "cpu", *a, **k)


def _recompute_in(simulation):
    """No mode is in force in a backward pass, where checkpointed layers run again."""
    frame = torch.utils.checkpoint._CheckpointFrame
    original = frame.__init__

    def build(self, recompute, *arguments):
        def simulated(*inputs):
            with simulation:
                return recompute(*inputs)

        original(self, simulated, *arguments)

    frame.__init__ = build
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda saved: (saved.shape, saved.dtype)  # Its device is not always seen.


def _group_by_simulated_device():
    """The optimizers sort their tensors in C++, where the marks are not seen."""
    original = torch._C._group_tensors_by_device_and_dtype

    def group(*arguments):
        groups = original(*arguments).items()
        return {(lists[0][0].device, dtype): (lists, rest) for (_, dtype), (lists, rest) in groups}

    torch._C._group_tensors_by_device_and_dtype = group
