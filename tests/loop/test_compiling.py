"""torch.compile is replaced here, to see what it is given and to imitate a CUDA graph."""

from pathlib import Path

import pytest
import torch
import yaml

import trainlib as tl
from tests.support import assert_same_run, train


@pytest.fixture
def compilations(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda f, **options: calls.append(options) or f)
    return calls


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("true", {"backend": "inductor"}),
        ("aot_eager", {"backend": "aot_eager"}),
        ("reduce-overhead", {"mode": "reduce-overhead"}),
        ("max-autotune", {"mode": "max-autotune"}),
    ],
)
def test_the_setting_names_a_mode_or_a_backend(compilations, setting, options):
    train("run", f"--train.compile {setting} --train.max_steps 1")
    assert compilations == [options | {"dynamic": False}]


def test_the_launchers_backend_is_part_of_the_run(compilations, monkeypatch):
    with monkeypatch.context() as launcher:
        launcher.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
        launcher.setenv("ACCELERATE_DYNAMO_MODE", "max-autotune")
        train("run", "--train.max_steps 1")
    assert compilations == [{"mode": "max-autotune", "dynamic": False}]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["train"]["compile"] == "max-autotune"
    with pytest.raises(tl.UserError, match="train.compile: max-autotune -> false"):
        train("run", "--train.max_steps 1")


def test_each_prepared_model_gets_the_launchers_backend_once(compilations, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")
    accelerator = tl.build_accelerator()
    for _ in range(2):
        tl.prepare_model(torch.nn.Linear(1, 1), lambda model, x: model(x), accelerator)
    assert compilations == [{"backend": "aot_eager", "dynamic": False}] * 2


class Graph:
    """A replay overwrites the last one's results, and the gradients that started in its memory."""

    def __init__(self, function, **_):
        self.function, self.memory, self.had_none = function, [], set()
        self.parameters = list(function.args[0].parameters())
        for parameter in self.parameters:
            parameter.register_post_accumulate_grad_hook(self.note_gradient)

    def note_gradient(self, parameter):
        if parameter in self.had_none:
            self.memory.append(parameter.grad)

    def __call__(self, batch):
        for tensor in self.memory:
            tensor.data.fill_(torch.nan)
        result = self.function(batch)
        self.memory = list(result.values())
        self.had_none = {parameter for parameter in self.parameters if parameter.grad is None}
        return result


def test_a_cuda_graphs_replay_corrupts_neither_metrics_nor_gradients(monkeypatch):
    options = "--train.micro_batch_size 4 --train.max_steps 6"
    train("eager", options)
    monkeypatch.setattr(torch, "compile", Graph)
    assert_same_run(train("graphs", options, "--train.compile reduce-overhead"), "eager")
    with pytest.raises(tl.RunError, match="not finite"):  # This mode is not known to replay.
        train("unguarded", options, "--train.compile true")
