"""Build an Accelerator that does what the launch command says."""

import atexit
import logging
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import KwargsHandler, parse_flag_from_env

from trainlib.arguments import check_options
from trainlib.distributed import heap, launcher
from trainlib.distributed.collectives import host_group
from trainlib.distributed.processes import wait_for_gloo
from trainlib.errors import UserError, did_you_mean
from trainlib.internals.cpu import cpu_has_bf16
from trainlib.intervals import to_seconds

log = logging.getLogger("trainlib")

_PRECISIONS = {"fp32": "no", "bf16": "bf16", "fp16": "fp16"}  # Our names, and Accelerate's.
_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "tensor or context parallelism",
}
_UNSUPPORTED_FSDP = ("FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING")


def build_accelerator(
    *,
    precision: str | None = None,
    deterministic: bool = False,
    threads: int | None = None,
    timeout: str = "30min",
    ddp: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Accelerator:
    """Join the launched processes into one group, on CPUs too, and return their `Accelerator`.

    It also applies the GPU settings of docs/scaling.md. A process keeps its first precision
    and device, except between calls of `Run.isolated`.

    Args:
        precision: "fp32", "bf16", "fp16", or "auto" for bf16 where the hardware has it. By
            default, what the launcher says, or else fp32.
        deterministic: Use only deterministic kernels, and no TF32 or cuDNN tuning on a GPU.
        threads: The CPU threads of each process. By default, launched processes share the cores.
        timeout: How long a process waits for the others, such as "90s" or "30min".
        ddp: Options of `DistributedDataParallel`, such as `find_unused_parameters`.
        **kwargs: Passed to `Accelerator`. Its `mixed_precision` is another name for `precision`.
    """
    launcher.stop_with_launcher()
    precision = choose_precision(precision, kwargs.pop("mixed_precision", None))
    _check_backend(precision)
    seconds = to_seconds(timeout, "timeout")
    if torch.cuda.is_available():
        torch.backends.cudnn.benchmark = not deterministic
        torch.backends.cudnn.allow_tf32 = not deterministic
        torch.backends.cuda.matmul.allow_tf32 = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)

    # Without cpu=True, processes on a machine with no GPU each believe that they are alone.
    launched = int(os.environ.get("WORLD_SIZE", 1))
    has_gpu = torch.accelerator.is_available() and os.getenv("ACCELERATE_TORCH_DEVICE") != "cpu"
    kwargs.setdefault("cpu", launched > 1 and not has_gpu)
    handlers = _handlers(kwargs.pop("kwargs_handlers", None), ddp or {}, kwargs["cpu"], seconds)
    accelerator = _start(mixed_precision=_PRECISIONS[precision], kwargs_handlers=handlers, **kwargs)
    _check_device(accelerator, precision, launched)
    if accelerator.num_processes > 1:
        host_group(timedelta(seconds=seconds))  # The first call sets the group's timeout.
        atexit.register(wait_for_gloo)

    if threads is None and launcher.launcher_chose_threads():
        threads = max(1, launcher.usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if threads is not None:
        torch.set_num_threads(threads)
    if accelerator.device.type == "cpu":
        heap.keep_freed_memory()
    return accelerator


def choose_precision(precision: str | None, mixed_precision: str | None = None) -> str:
    """Return "fp32", "bf16" or "fp16": what either argument says, or else the launcher."""
    from_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision == "auto" and from_launcher != "no":
        precision = None
    name = _our_name(precision or mixed_precision or from_launcher)
    if mixed_precision and _our_name(mixed_precision) != name:
        raise UserError(
            f"precision is {precision}, but mixed_precision is {mixed_precision}. Give one."
        )
    if name == "auto":
        return "bf16" if _has_bf16() else "fp32"
    if name not in _PRECISIONS:
        raise UserError(f"Unknown precision '{name}'. {did_you_mean(name, _PRECISIONS)}")
    return name


def _has_bf16() -> bool:
    """Return whether the GPU, or without one the CPU, computes in bf16 and need not emulate it."""
    if not torch.accelerator.is_available() or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return cpu_has_bf16()
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)


def precision_of(accelerator: Accelerator) -> str:
    """Return the accelerator's precision: "fp32", "bf16" or "fp16"."""
    return _our_name(accelerator.mixed_precision)


def _our_name(precision: str) -> str:
    """Return a precision's name in lower case, with "fp32" for Accelerate's "no"."""
    name = precision.lower()
    return "fp32" if name == "no" else name


def _handlers(
    given: Iterable[KwargsHandler] | None, ddp: Mapping[str, Any], on_cpu: bool, seconds: float
) -> list[KwargsHandler]:
    """Return the caller's handlers, plus ours for DDP and the timeout where the caller has none."""
    handlers = list(given or ())
    if not any(isinstance(handler, DistributedDataParallelKwargs) for handler in handlers):
        # Finding unused parameters also keeps DDP from regrouping the gradients after its first
        # step, which would change the order of their sums, and so the last bits, at every resume.
        options = check_options(DistributedDataParallelKwargs, ddp, "train.ddp")
        options.setdefault("find_unused_parameters", not options.get("static_graph"))
        options.setdefault("gradient_as_bucket_view", True)  # Else DDP holds the gradients twice.
        handlers.append(DistributedDataParallelKwargs(**options))
    if not any(isinstance(handler, InitProcessGroupKwargs) for handler in handlers):
        # Accelerate drops a timeout that equals its own default, and torch has another default.
        timeout = timedelta(seconds=seconds + 1e-3)
        handlers.append(InitProcessGroupKwargs("gloo" if on_cpu else None, timeout=timeout))
    return handlers


def _start(**kwargs: Any) -> Accelerator:
    """Create the `Accelerator`, without letting it see that the launcher has asked for FSDP.

    Accelerate's FSDP turns into DDP on CPUs, and needs its optimizer wrapper. So fsdp_setup.py
    shards the model instead.
    """
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)  # Each process needs the real weights.
    fsdp = os.environ.pop("ACCELERATE_USE_FSDP", None)
    try:
        return Accelerator(**kwargs)
    except ValueError as error:
        if "already been initialized" in str(error):
            raise UserError(
                "This process has its precision and device already. To change them, restart "
                "Python or the notebook's kernel."
            ) from None
        raise UserError(f"Accelerate cannot start: {error}") from None
    finally:
        if fsdp:
            os.environ["ACCELERATE_USE_FSDP"] = fsdp


def _check_backend(precision: str) -> None:
    """Raise if the launcher has asked for a kind of parallelism that trainlib does not support."""
    enabled = {name for name, value in os.environ.items() if value.lower() in ("true", "1")}
    refused = [title for name, title in _UNSUPPORTED.items() if name in enabled]
    if "ACCELERATE_USE_FSDP" in enabled:
        if os.environ.get("FSDP_VERSION") != "2":
            refused.append("FSDP version 1")
        if torch.__version__ < "2.11":  # It compares as a version. 2.8 gives wrong gradients.
            refused.append(f"FSDP with torch {torch.__version__}, which is older than 2.11")
        if precision == "fp16":
            refused.append("fp16 with FSDP")
        refused += [name.lower() for name in _UNSUPPORTED_FSDP if name in enabled]
    if refused:
        raise UserError(
            f"trainlib does not support {refused[0]}. Change the launcher's settings. "
            "Plain data parallelism (DDP) needs only --multi_gpu."
        )


def _check_device(accelerator: Accelerator, precision: str, launched: int) -> None:
    """Raise if the device cannot give the precision, or the `launched` processes did not join."""
    device = accelerator.device.type
    if device == "xla":
        raise UserError("trainlib does not support TPUs. Use a GPU, or set ACCELERATE_USE_CPU=1.")
    if precision != "fp32" and not accelerator.native_amp:
        raise UserError(f"{precision} is not supported on {device}. Use precision bf16 or fp32.")
    if precision == "bf16" and device == "cuda" and not torch.cuda.is_bf16_supported(False):
        raise UserError("bf16 is not supported on this GPU. Use precision fp16 or fp32.")
    if launched > accelerator.num_processes:
        raise UserError(
            f"{launched} processes were launched, but on {device} they would train separate "
            "copies. Launch one process, or set ACCELERATE_USE_CPU=1 and use torchrun."
        )
    if launcher.was_launched() and "MASTER_PORT" in os.environ and "WORLD_SIZE" not in os.environ:
        log.warning("Only one process was started. For several, add --multi_gpu, on CPUs too.")
