"""What a step does in each layer: its gradient, its update, and where values stop being finite."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from trainlib.cli.replay.batches import is_finite, tensors_in
from trainlib.distributed.fsdp import full_tensor
from trainlib.distributed.unwrapping import parameters_of, plain_name


class Nonfinite(TypedDict):
    """Where a step's values stop being finite. It is `first_nonfinite` in docs/replay.md."""

    what: str
    module: str | None
    text: str


class LayerNorms:
    """A layer is a module with parameters of its own that train. Use it on all processes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # These hold a norm for each parameter's name.
        self._weights: dict[str, float] = {}
        self._updates: dict[str, float] = {}
        self._gradients: dict[str, float] = {}
        self._unclaimed: dict[str, float] = {}  # The gradients for the next optimizer that steps.
        self._has_stepped = False

    def _parameters(self) -> dict[str, Tensor]:
        named = self._model.named_parameters()
        return {plain_name(name): each for name, each in named if each.requires_grad}

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Measure the weights, and their update by the step that runs inside the block."""
        before = {name: _on_host(each).clone() for name, each in self._parameters().items()}
        self._weights = {name: _norm(weights) for name, weights in before.items()}
        with register_optimizer_step_post_hook(self._claim):
            yield
        for name, parameter in self._parameters().items():
            if name in before:
                self._updates[name] = _norm(_on_host(parameter) - before[name])

    def record_gradients(self) -> None:
        """Measure the gradients, synced and not yet clipped. A closure's later ones are ignored."""
        if self._has_stepped:
            self._unclaimed = {}
            self._has_stepped = False
        for name, parameter in self._parameters().items():
            if parameter.grad is not None:
                self._unclaimed.setdefault(name, _norm(_on_host(parameter.grad)))

    def _claim(self, optimizer: Optimizer, *_: object) -> None:
        """Where a step makes several updates, a layer's gradient is that of its own update."""
        self._has_stepped = True
        held = set(parameters_of(optimizer))
        for name, parameter in self._parameters().items():
            if parameter in held and name in self._unclaimed:
                self._gradients.setdefault(name, self._unclaimed[name])

    def rows(self) -> list[dict[str, Any]]:
        """Return the report's row for each layer."""
        layers = defaultdict(list)
        for name in self._weights:
            layers[name.rpartition(".")[0] or name].append(name)
        gradients = self._unclaimed | self._gradients
        rows = []
        for layer, names in layers.items():
            weights = _total_norm(self._weights, names)
            update = _total_norm(self._updates, names)
            rows.append(
                {
                    "name": layer,
                    "grad_norm": _total_norm(gradients, names),
                    "weight_norm": weights,
                    "update_norm": update,
                    "update_ratio": update / weights if weights and update is not None else None,
                }
            )
        return rows


class NonfiniteTracer:
    """`faults` gets the first value that is not finite in a "forward" and in a "backward" pass.

    A module's backward hook would change the graph, and forbid changes in place. So each node of
    the graph is hooked instead, in the name of the innermost module that made it.
    """

    def __init__(self, model: nn.Module) -> None:
        self.faults: dict[str, Nonfinite] = {}
        self._names = {module: plain_name(name) for name, module in model.named_modules()}
        # The modules that are running, each with whether its input was finite.
        self._stack: list[tuple[nn.Module | None, bool]] = [(None, True)]
        self._nodes: set[Any] = set()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as handles:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                    handles.enter_context(
                        module.register_forward_pre_hook(self._before_module, with_kwargs=True)
                    )
                    handles.enter_context(
                        module.register_forward_hook(self._after_module, always_call=True)
                    )
            yield

    def hook_graph(self, tensors: list[Tensor], maker: nn.Module | None) -> None:
        """Hook the nodes that lead to these tensors, and that no other module has made."""
        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(partial(self._after_node, maker, node.name()))
                pending += [earlier for earlier, _ in node.next_functions]

    def _before_module(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tensors_in((args, kwargs))
        self.hook_graph(inputs, self._stack[-1][0])
        # Masks hold minus infinity on purpose, and they are seldom a module's first input.
        self._stack.append((module, all(map(is_finite, inputs[:1]))))

    def _after_module(self, module: nn.Module, _: Any, output: Any) -> None:
        had_finite_input = self._stack.pop()[1]
        outputs = tensors_in(output)
        self.hook_graph(outputs, module)
        if all(map(is_finite, outputs)):
            return
        text = f"The output of {self._title(module)} is not finite"
        if not had_finite_input:
            maker = self._title(self._stack[-1][0])
            text = f"The input of {self._title(module)} is not finite. It comes from {maker}."
        elif all(map(is_finite, module.parameters(recurse=False))):
            text += ", though its input is."
        else:
            text += ", and neither are its weights."
        self._record("forward", "output" if had_finite_input else "module input", module, text)

    def _after_node(self, maker: nn.Module | None, operation: str, made: Any, given: Any) -> None:
        if all(map(is_finite, made)):
            return
        if all(map(is_finite, given)):
            text = f"The gradient stops being finite in {self._title(maker)}, at {operation}."
        else:
            text = f"The gradient is not finite when it reaches {self._title(maker)}."
        self._record("backward", "gradient", maker, text)

    def _record(self, phase: str, what: str, module: nn.Module | None, text: str) -> None:
        name = None if module is None else self._names[module]
        self.faults.setdefault(phase, Nonfinite(what=what, module=name, text=text))

    def _title(self, module: nn.Module | None) -> str:
        if module is None:
            return "the code around the model"
        name = f"module {self._names[module]}" if self._names[module] else "the model"
        return f"{name} ({type(module).__name__})"


def _total_norm(norms: dict[str, float], names: list[str]) -> float | None:
    known = [norms[name] for name in names if name in norms]
    return math.hypot(*known) if known else None


def _on_host(tensor: Tensor) -> Tensor:
    whole: Tensor = full_tensor(tensor.detach()).cpu()
    return whole.coalesce().values() if whole.is_sparse else whole


def _norm(tensor: Tensor) -> float:
    """Return the norm in double precision, where the squares of large values do not overflow."""
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))
