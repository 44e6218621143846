"""Each private piece of another library that trainlib leans on. These fail when one changes."""

import ast
import threading
import weakref
from pathlib import Path

import datasets
import pytest
import torch
from accelerate import Accelerator
from datasets.distributed import split_dataset_by_node
from torch import nn
from torch.utils.data import DataLoader

from tests.support import ROOT
from trainlib.internals import (
    accelerate,
    copy_on_write,
    cpu,
    layers,
    loaders,
    modules,
    optimizers,
    streams,
    tensors,
)


def stream():
    return datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=2)


LATER_STAGES = {
    "none": lambda s: s,
    "map, filter and format": lambda s: s.map(dict).filter(bool).with_format("torch"),
    "concatenate": lambda s: datasets.concatenate_datasets([stream(), s]),
    "interleave": lambda s: datasets.interleave_datasets([stream(), s]),
    "repeat": lambda s: s.repeat(2),
    "select_columns": lambda s: s.select_columns("n"),
}


@pytest.mark.parametrize("later", LATER_STAGES.values(), ids=LATER_STAGES)
def test_a_streams_stages_are_found_under_later_ones(later):
    def found(first):
        return streams.skips_or_takes(later(first)), streams.has_shuffle_buffer(later(first))

    assert found(stream()) == (False, False)
    assert found(stream().skip(1)) == found(stream().take(5)) == (True, False)
    assert found(stream().shuffle(seed=0, buffer_size=4)) == (False, True)


def test_a_renamed_stage_raises_and_is_not_overlooked(monkeypatch):
    shuffled = stream().shuffle(seed=0)
    monkeypatch.delattr(datasets.iterable_dataset, "BufferShuffledExamplesIterable")
    with pytest.raises(AttributeError):
        streams.has_shuffle_buffer(shuffled)


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="Linux lists the CPU's flags")
def test_a_cpu_has_bf16_only_with_its_instructions():
    assert cpu.cpu_has_bf16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text().split())


def test_a_streams_format_is_seen():
    assert streams.has_format(stream().with_format("numpy"))
    assert not streams.has_format(stream())


def test_a_stream_that_is_split_by_node_is_seen_under_later_stages():
    assert streams.is_split_by_node(split_dataset_by_node(stream(), 0, 2).map(dict))
    assert not streams.is_split_by_node(stream())


def test_foreach_norm_gives_each_tensors_norm():
    tensors = [torch.tensor([3.0, -4.0]), torch.ones(2, 2)]
    assert [norm.item() for norm in optimizers.foreach_norm(tensors, 2.0)] == [5, 2]


def test_a_compiled_module_holds_the_plain_one_under_the_known_name():
    compiled = torch.compile(plain := nn.Linear(1, 1, bias=False), backend="eager")
    assert modules.uncompiled(compiled) is plain and modules.uncompiled(plain) is None
    assert list(compiled.state_dict()) == [f"{modules.COMPILED}.weight"]


def test_a_loaders_workers_can_be_ended():
    iterator = iter(DataLoader(range(4), num_workers=1, persistent_workers=True))
    (worker,) = iterator._workers
    assert worker.is_alive()
    loaders.end_workers_at_exit(weakref.ref(iterator))()
    assert not worker.is_alive()


@pytest.mark.slow
def test_a_transformers_model_names_its_layers():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
    assert layers.transformer_layer_classes(model) == ["GPT2Block"]


def test_views_share_memory_and_copies_do_not():
    tensor = torch.ones(4)
    assert tensors.shares_memory(tensor, tensor.data[2:])
    assert not tensors.shares_memory(tensor, tensor.clone())


def test_a_lazy_clone_is_copied_at_a_write_and_not_at_a_read():
    tensor = torch.ones(4)
    clone = copy_on_write.lazy_clone(tensor)
    assert tensor @ tensor == 4 and copy_on_write.is_still_shared(tensor, clone)
    tensor.data[1:].zero_()
    assert clone.sum() == 4 and not copy_on_write.is_still_shared(tensor, clone)


def test_a_module_keeps_its_members_in_the_known_tables():
    module = nn.BatchNorm1d(1)
    module.part = nn.ReLU()
    assert list(modules.own_parameters(module)) == ["weight", "bias"]
    tables = [vars(module)[name] for name in modules.MEMBER_TABLES]
    assert {"weight", "running_mean", "part"} <= set().union(*tables)


def test_no_other_module_reaches_into_private_attributes():
    documented = {"_exit", "_fields", "_replace"}  # Of os, and of a named tuple.
    for file in set(ROOT.glob("trainlib/**/*.py")) - set(ROOT.glob("trainlib/internals/*.py")):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                is_private = node.attr.startswith("_") and not node.attr.endswith("__")
                assert not is_private or node.attr in documented, f"{file}: {ast.unparse(node)}"


def test_a_modules_buffers_include_those_that_are_none():
    assert modules.own_buffers(nn.BatchNorm1d(1, track_running_stats=False))["running_mean"] is None


def test_accelerate_takes_another_precision_once_its_states_are_cleared():
    Accelerator(mixed_precision="bf16")
    for state in accelerate.accelerate_states():
        state.clear()
    assert Accelerator(mixed_precision="no").mixed_precision == "no"


def test_the_list_for_ddp_to_ignore_is_torchs_own():
    ours, theirs = nn.Linear(1, 1), nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        theirs, ["bias"]
    )
    layers.set_ddp_ignored(ours, ["bias"])
    assert modules.ignored_by_ddp(theirs) == ["bias"] and vars(ours).keys() == vars(theirs).keys()


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_power_iteration_moves_the_vectors_of_a_spectral_norm(wrap):
    layer = wrap(nn.Linear(2, 2, bias=False)).eval()
    next(layer.parameters()).data = torch.tensor([[0.0, 0.0], [3.0, 0.0]])
    ((iterate, (u, v)),) = layers.spectral_norms(layer)
    iterate()
    assert (u.abs().tolist(), v.abs().tolist()) == ([0, 1], [1, 0])


def test_a_function_can_wait_for_the_end_of_a_backward_pass():
    first, last = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    seen = []
    last.register_hook(lambda _: tensors.call_after_backward(lambda: seen.append(first.grad)))
    (first.exp().log() * last).backward()
    assert seen == [1]


def test_a_threads_frame_leads_to_its_callers():
    frame = tensors.frame_of(threading.get_ident())
    assert frame.f_back.f_code is test_a_threads_frame_leads_to_its_callers.__code__


def test_a_modules_tables_and_a_tensors_count_show_later_changes():
    tables = layers.module_tables(module := nn.Module())
    module.rate, module.part, module.total = 1, nn.ReLU(), nn.Buffer(torch.zeros(1))
    assert {"rate", "part", "total"} <= {name for table in tables for name in table}
    before = tensors.version_of(module.total)
    assert tensors.version_of(module.total.add_(1)) != before
