import argparse
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import trainlib as tl
from tests.support import assert_equal
from trainlib.checkpoint.weight_files import write_weights


def net(classes=2):
    return nn.Sequential(nn.Linear(2, 3), nn.Linear(3, classes))


@pytest.mark.parametrize("key", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "model.net."])
def test_other_trainers_files_load(key, prefix):
    saved, loaded = net(), net()
    state = {prefix + name: value for name, value in saved.state_dict().items()}
    torch.save({key: state, "epoch": 3} if key else state, "old.pth")
    tl.load_weights(loaded, "old.pth")
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_a_submodule_that_is_really_named_module_keeps_its_name():
    saved, loaded = nn.ModuleDict({"module": net()}), nn.ModuleDict({"module": net()})
    torch.save(saved.state_dict(), "old.pt")
    tl.load_weights(loaded, "old.pt")
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_a_new_head_is_reported_and_refused_only_if_strict():
    state = net().state_dict()
    state["aux.weight"] = state.pop("0.bias")
    state |= nn.ModuleDict({"norm": nn.BatchNorm1d(1)}).state_dict()
    save_file(state, "old.safetensors")
    (model := net(5)).add_module("norm", nn.BatchNorm1d(1))
    report = tl.load_weights(model, "old.safetensors", strict=False)
    assert (report.missing, report.unexpected) == (["0.bias"], ["aux.weight"])
    assert sorted(report.misshaped) == ["1.bias", "1.weight"]
    assert_equal(model[0].weight, state["0.weight"])
    with pytest.raises(tl.UserError, match=r"do not fit.*missing: 0.bias"):
        tl.load_weights(model, "old.safetensors")


def test_a_file_that_goes_mostly_unused_is_refused_unless_its_part_is_named():
    saved = nn.ModuleDict({"encoder": net(), "decoder": net(), "head": nn.Linear(2, 2)})
    model = nn.ModuleDict({"backbone": net(), "head": nn.Linear(2, 2)})
    torch.save(saved.state_dict(), "old.pt")
    with pytest.raises(tl.UserError, match=r"old.pt.*encoder.0.weight.*nn.ModuleDict"):
        tl.load_weights(model, "old.pt", strict=False)
    assert not torch.equal(model.head.weight, saved.head.weight)
    tl.load_weights(nn.ModuleDict({"encoder": model.backbone}), "old.pt", strict=False)
    assert_equal(model.backbone.state_dict(), saved.encoder.state_dict())


def test_one_large_tensor_may_be_an_old_head_but_not_an_unknown_name():
    torch.save(net(1000).state_dict(), "head.pt")
    assert tl.load_weights(net(), "head.pt", strict=False).loaded == ["0.weight", "0.bias"]
    state = net(1000).state_dict()
    state["1.kernel"] = state.pop("1.weight")
    torch.save(state, "renamed.pt")
    with pytest.raises(tl.UserError, match="unexpected: 1.kernel"):
        tl.load_weights(net(1000), "renamed.pt", strict=False)


@pytest.mark.parametrize("file", ["w.safetensors", "state/model.safetensors"])
def test_weights_that_fail_their_checksum_are_refused(file):
    write_weights(Path("w.safetensors"), net().state_dict(), {})
    tl.save_state("state", {"model": net()})
    Path(file).write_bytes(Path(file).read_bytes()[:-4] + bytes(4))
    with pytest.raises(tl.UserError, match="safetensors fails its checksum"):
        tl.load_weights(net(), file, strict=False)


@pytest.mark.parametrize(
    ("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_a_folder_of_shards_loads_and_a_lost_shard_is_named(name, save):
    state, loaded = net().state_dict(), net()
    homes = {key: f"{key[0]}-{name}" for key in state}
    for shard in homes.values():
        save({key: value for key, value in state.items() if homes[key] == shard}, shard)
    Path(f"{name}.index.json").write_text(json.dumps({"weight_map": homes}))
    tl.load_weights(loaded, ".")
    assert_equal(loaded.state_dict(), state)
    Path(f"1-{name}").unlink()
    with pytest.raises(tl.UserError, match=f"1-{name} does not exist"):
        tl.load_weights(loaded, ".", strict=False)


def test_loading_nothing_is_an_error():
    torch.save({"other": torch.ones(1)}, "old.pt")
    with pytest.raises(tl.UserError, match="nothing in common"):
        tl.load_weights(net(), "old.pt", strict=False)


def test_a_pickled_object_is_refused_with_the_reason():
    torch.save({"model": net().state_dict(), "args": argparse.Namespace()}, "old.pt")
    with pytest.raises(tl.UserError, match=r"argparse.Namespace.*could run code"):
        tl.load_weights(net(), "old.pt")


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_missing_and_broken_files_are_named(name):
    with pytest.raises(tl.UserError, match=f"{name} does not exist"):
        tl.load_weights(net(), name)
    Path(name).write_text("<html>Not found</html>")
    with pytest.raises(tl.UserError, match=f"{name} is (damaged|not a whole)"):
        tl.load_weights(net(), name)


def test_extra_state_and_info_are_stored_with_the_weights():
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes = state

    saved, loaded = Counting(1, 1), Counting(1, 1)
    saved.notes, loaded.notes = {"calls": 3, "seen": torch.ones(2)}, None
    write_weights(Path("w.safetensors"), saved.state_dict(), {"info": {"classes": ["é"]}})
    tl.load_weights(loaded, "w.safetensors")
    assert_equal(loaded.notes, saved.notes)
    assert tl.read_info("w.safetensors") == {"classes": ["é"]}
