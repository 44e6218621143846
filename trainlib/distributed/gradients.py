"""Average the gradients over the processes."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from trainlib.distributed.collectives import gather, host_group, run_in_buckets
from trainlib.distributed.fsdp import is_shard, is_sharded
from trainlib.distributed.unwrapping import parameters_of, unwrap
from trainlib.errors import UserError


class GradientSync:
    """Syncs each gradient of a step once, whichever way the step has made it.

    DDP syncs during the last backward pass, but only the parameters that it was built with, and
    only if the forward pass went through it. `finish` syncs the rest.
    """

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        if not (hasattr(model, "no_sync") or is_sharded(unwrap(model))):
            raise UserError("On several processes the model must be prepared: see prepare_model.")
        self._model = model
        self._accelerator = accelerator
        self._went_through_ddp = False

    def earlier_pass(self) -> AbstractContextManager[object]:
        """Return the context for each pass but a step's last, in which DDP does not sync."""
        if getattr(self._model, "static_graph", False):  # torch's `no_sync` fails on one.
            return nullcontext()
        return self._accelerator.no_sync(self._model)  # type: ignore[no-any-return]

    @contextmanager
    def last_pass(self) -> Iterator[None]:
        """Record whether a step's last pass goes through DDP, which then syncs the gradients."""

        def record_forward(*_: object) -> None:
            self._went_through_ddp |= torch.is_grad_enabled()

        self._went_through_ddp = False
        if hasattr(self._model, "no_sync"):
            with self._model.register_forward_pre_hook(record_forward):
                yield
        else:
            yield

    def finish(self, optimizer: Optimizer) -> None:
        """Average those of the optimizer's gradients that are still this process's own."""
        # FSDP has synced the shards.
        rest = [p for p in parameters_of(optimizer) if not is_shard(p)]
        if self._went_through_ddp:
            synced_ids = _ids_left_to_ddp(self._model)
            rest = [p for p in rest if p.requires_grad and id(p) not in synced_ids]
        sync_gradients(rest)


def sync_gradients(parameters: list[Tensor], *, share: float | None = None) -> None:
    """Average the gradients over the processes.

    Call it on all processes, with the same parameters. One that has no gradient on any process
    stays without one. `share` is this process's weight in the average: its fraction of the step's
    items. By default all processes weigh the same, as in DDP.
    """
    if not parameters:
        return
    if share == 0:  # A loss over no items may give NaN gradients, and NaN times 0 is NaN.
        for parameter in parameters:
            parameter.grad = None
    # layouts[process][parameter] is the name of that gradient's layout, or False if there is none.
    layouts = gather([p.grad is not None and str(p.grad.layout) for p in parameters])
    dense = []
    for parameter, by_process in zip(parameters, zip(*layouts, strict=True), strict=True):
        if not any(by_process):
            continue
        # The sum is dense if any process's gradient is dense ("strided").
        gradient = _gradient_or_zeros(parameter, is_sparse=str(torch.strided) not in by_process)
        if share is None:
            gradient.div_(len(layouts))
        else:
            gradient.mul_(share)
        if gradient.is_sparse:
            dist.all_reduce(gradient, group=host_group())  # NCCL has no sparse sums.
        else:
            dense.append(gradient)
        parameter.grad = gradient
    run_in_buckets(dist.all_reduce, dense)


def on_gradient(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Register a hook that gets the parameter whenever a backward pass has added to its gradient.

    Unlike torch's own method, this also takes a frozen parameter, for when that is unfrozen.
    """
    was_trainable = parameter.requires_grad
    handle: RemovableHandle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(was_trainable)
    return handle


def _ids_left_to_ddp(model: nn.Module) -> set[int]:
    """Return the ids of the parameters that DDP syncs, as `prepare_model` has recorded them.

    For a model that was prepared in another way, that is taken to be all of them.
    """
    ids: set[int] | None = getattr(unwrap(model, keep_loss=True), "ids_left_to_ddp", None)
    return ids or {id(parameter) for parameter in model.parameters()}


def _gradient_or_zeros(parameter: Tensor, *, is_sparse: bool) -> Tensor:
    """Return this process's gradient, or zeros, in the layout that all have agreed on."""
    if parameter.grad is None:
        if not is_sparse:
            return torch.zeros_like(parameter)
        no_rows = torch.zeros(1, 0, dtype=torch.long, device=parameter.device)
        no_values = parameter.detach()[:0]
        return torch.sparse_coo_tensor(no_rows, no_values, parameter.shape, check_invariants=True)
    return parameter.grad if is_sparse else parameter.grad.to_dense()
