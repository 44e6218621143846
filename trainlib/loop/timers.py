"""Measure where a step's time goes."""

import time
from collections import defaultdict
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from trainlib.data.batches import GlobalBatch
from trainlib.loop.hooks import Hooks


class Timers:
    """Times each step, and the wait for its data.

    Args:
        hooks: The hooks that `train_one_epoch` is given. The timers add their own to them.
        model: The model that trains.
        accelerator: The `Accelerator` of this process.
        phases: Also time forward, backward, optimizer and sync, which is the part of the gradient
            exchange that backward does not hide. This waits for the device, which costs speed.
    """

    def __init__(
        self, hooks: Hooks, model: nn.Module, accelerator: Accelerator, *, phases: bool = False
    ) -> None:
        self._device_type = accelerator.device.type
        # The sums since the last `read`.
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._steps = self._samples = 0
        self._items = 0.0  # It stays 0 without `count_items`.
        self._phase: str | None = None
        # Readings of the clock.
        self._phase_began = self._last_gradient = self._step_ended = 0.0
        hooks.on("step:after")(self._end_step)
        if phases:
            hooks.on("forward:before")(lambda: self._start_phase("forward"))
            hooks.on("backward:before")(lambda: self._start_phase("backward"))
            hooks.on("backward:after")(lambda: self._start_phase("optimizer"))
        if phases and accelerator.num_processes > 1:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_post_accumulate_grad_hook(self._time_gradient)

    def _now(self) -> float:
        """Wait for the device to finish its work, and return the time."""
        if self._device_type == "cuda":  # Only this stream: the exchange runs on another.
            torch.cuda.current_stream().synchronize()
        elif self._device_type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _time_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient = self._now()

    def _start_phase(self, phase: str | None) -> None:
        """Add the time of the phase that ends now to its sum, and start the next, if any."""
        now = self._now()
        if self._phase == "backward" and phase == "optimizer":
            # The time since the last gradient went to the exchange, and not to backward.
            sync = now - self._last_gradient if self._last_gradient > self._phase_began else 0
            self._seconds["sync"] += sync
            self._phase_began += sync
        if self._phase is not None:
            self._seconds[self._phase] += now - self._phase_began
        self._phase = phase
        self._phase_began = now

    def _end_step(self, batch: GlobalBatch, data_seconds: float, step_seconds: float) -> None:
        """Add a finished step's times, samples and items to the sums."""
        self._step_ended = time.perf_counter()
        if self._phase is not None:
            self._start_phase(None)
            step_seconds += self._phase_began - self._step_ended  # The wait for the device.
            self._step_ended = self._phase_began
        self._seconds["data"] += data_seconds
        self._seconds["step"] += step_seconds
        self._steps += 1
        self._samples += batch.samples
        self._items += batch.items or 0

    def read(self) -> dict[str, float]:
        """Return a step's mean seconds and the throughput since the last call, as `time/...`.

        On CUDA, `memory/peak_gb` is the most that tensors have taken since the launch.
        Read the meters first: that waits for a GPU to finish the steps.
        """
        if not self._steps:
            return {}
        # That wait for the GPU belongs to the steps.
        self._seconds["step"] += time.perf_counter() - self._step_ended
        row = {f"time/{name}": seconds / self._steps for name, seconds in self._seconds.items()}
        busy = self._seconds["data"] + self._seconds["step"]
        row["time/samples_per_second"] = self._samples / busy
        if self._items:
            row["time/items_per_second"] = self._items / busy
        if self._device_type == "cuda":
            row["memory/peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        self._seconds.clear()
        self._steps = self._samples = 0
        self._items = 0.0
        return row


def profile_steps(hooks: Hooks, file: Path, *, steps: int = 5, skip: int = 2) -> None:
    """Write a `torch.profiler` trace of `steps` steps, after the first `skip` of this launch."""
    profiler = torch.profiler.profile(record_shapes=True, acc_events=True)
    last = skip + steps
    seen = 0

    @hooks.on("step:before")
    def start() -> None:
        if seen == skip:
            profiler.start()

    @hooks.on("step:after")
    def stop() -> None:
        nonlocal seen
        seen += 1
        if skip < seen <= last and (seen == last or hooks.shared["progress"].done):
            profiler.stop()
            profiler.export_chrome_trace(str(file))
