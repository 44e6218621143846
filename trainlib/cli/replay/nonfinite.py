"""Find the first module whose output or gradient is not finite."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib.checkpoint.weight_files import must_be_finite
from trainlib.cli.replay.batches import is_finite
from trainlib.distributed.fsdp import local_tensor
from trainlib.distributed.unwrapping import plain_name, plain_state_dict


class NonfiniteWatch:
    """`faults` gets the first fault of a forward pass, and the first of a backward pass.

    A module's backward hook would change the graph, and forbid changes in place. So each node of
    the graph is hooked instead, in the name of the innermost module that made it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.faults: dict[str, dict[str, Any]] = {}
        self._names = {module: plain_name(name) for name, module in model.named_modules()}
        self._running: list[tuple[nn.Module, bool]] = []  # With whether its input was finite.
        self._nodes: set[Any] = set()
        self.has_seen_modules = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as handles:
            for module in self._names:
                if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                    before, after = module.register_forward_pre_hook, module.register_forward_hook
                    handles.enter_context(before(self._before, with_kwargs=True))
                    handles.enter_context(after(self._after, always_call=True))
            yield
        self._nodes.clear()

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():  # A function that the recipe has compiled itself.
            return
        self.has_seen_modules, inputs = True, _tensors((args, kwargs))
        self._hook_nodes(inputs, self._running[-1][0] if self._running else None)
        # Masks hold minus infinity on purpose, and they are seldom a module's first input.
        self._running.append((module, all(map(is_finite, inputs[:1]))))

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or not self._running:
            return
        had_finite_input, outputs = self._running.pop()[1], _tensors(output)
        self._hook_nodes(outputs, module)
        if "forward" in self.faults or all(map(is_finite, outputs)):
            return
        text = f"The output of {self._title(module)} is not finite"
        if not had_finite_input:
            maker = self._title(self._running[-1][0] if self._running else None)
            text = f"The input of {self._title(module)} is not finite. It comes from {maker}."
        elif not all(is_finite(local_tensor(p)) for p in module.parameters(recurse=False)):
            text += ", and neither are its weights."
        else:
            text += ", though its input is."
        self._note("forward", "output" if had_finite_input else "module input", module, text)

    def note_loss(self, loss: Tensor) -> None:
        """Call it before the backward pass."""
        self._hook_nodes([loss], None)
        if not is_finite(loss):
            self._note(
                "loss", "loss", None, "The loss is not finite, though the model's output is."
            )

    def _hook_nodes(self, tensors: list[Tensor], maker: nn.Module | None) -> None:
        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            node = pending.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(partial(self._after_node, maker, node.name()))
                pending += [earlier for earlier, _ in node.next_functions]

    def _after_node(self, maker: nn.Module | None, operation: str, made: Any, given: Any) -> None:
        if "backward" in self.faults or all(map(is_finite, made)):
            return
        if all(map(is_finite, given)):
            text = f"The gradient stops being finite in {self._title(maker)}, at {operation}."
        else:
            text = f"The gradient is not finite when it reaches {self._title(maker)}."
        self._note("backward", "gradient", maker, text)

    def _note(self, phase: str, what: str, module: nn.Module | None, text: str) -> None:
        name = None if module is None else self._names[module]
        self.faults.setdefault(phase, {"what": what, "module": name, "text": text})

    def _title(self, module: nn.Module | None) -> str:
        if module is None:
            return "the code around the model"
        name = f"module {self._names[module]}" if self._names[module] else "the model"
        return f"{name} ({type(module).__name__})"


def nonfinite_weights(model: nn.Module) -> list[str]:
    """The names of the weights and statistics for which a run would refuse to save the model."""
    state = plain_state_dict(model)
    names = [name for name in must_be_finite(model) if name in state]
    return [name for name in names if not is_finite(local_tensor(state[name]))]


def _tensors(nest: Any) -> list[Tensor]:
    """`map_nest` builds a copy, which the outputs of `transformers` refuse."""
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    elif dataclasses.is_dataclass(nest):
        nest = [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    if isinstance(nest, list | tuple):
        return [tensor for part in nest for tensor in _tensors(part)]
    return [nest] if isinstance(nest, Tensor) else []
