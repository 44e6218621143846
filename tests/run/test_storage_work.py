"""Saving, finishing and resuming do their work once, and no more of it as a run grows."""

import hashlib
import json
import tracemalloc
from pathlib import Path

import torch

import trainlib as tl
from tests.run.test_sharing import WIDE, flip_a_bit
from tests.support import assert_equal, summary, train, weights, write_recipe
from trainlib.checkpoint import sharing, store, weight_files
from trainlib.checkpoint.weight_files import holds, write_weights
from trainlib.checkpoint.writer import Writer


def spy(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_last_weights_that_are_the_best_are_a_copy_and_no_link(monkeypatch):
    written = spy(monkeypatch, store, "write_tensors")
    train("run", "--train.epochs 1")
    assert [file.name for file, *_ in written if file.parent.name == "run"] == [
        ".best.safetensors.partial"
    ]
    content = Path("run/best.safetensors").read_bytes()
    expected = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    assert summary("run")["files"] == {"best.safetensors": expected, "model.safetensors": expected}
    flip_a_bit("run/best.safetensors")
    assert Path("run/model.safetensors").read_bytes() == content


def test_weights_that_a_hook_changes_after_the_best_validation_are_the_last():
    code = "def on_run_after(model):\n    model[4].bias.data.fill_(7)"
    train("run", write_recipe(code), "--train.epochs 1")
    assert set(weights("run")["4.bias"].tolist()) == {7}
    assert 7 not in weights("run", "best")["4.bias"]


def test_best_weights_with_a_damaged_checksum_are_written_again():
    code = "def on_run_after():\n    file = __import__('pathlib').Path('run/best.safetensors')\n"
    code += "    start, mark, rest = file.read_bytes().partition(b'checksum\\\\\": \\\\\"')\n"
    code += "    file.write_bytes(start + mark + b'x' + rest[1:])"
    train("run", write_recipe(code), "--train.epochs 1")
    damaged = weight_files.read_weights("run/replaced/1/best.safetensors")
    assert "fails its checksum" in damaged.fault
    for name in ("best", "model"):
        assert weight_files.read_weights(f"run/{name}.safetensors").fault is None


def test_a_file_holds_only_the_very_state_and_metadata_that_were_written():
    state = {"a": torch.tensor([0.0, torch.nan]), "empty": torch.zeros(0), "count": 3}
    write_weights(file := Path("w.safetensors"), state, {"info": {1: (2, 3)}})
    assert holds(file, state, {"info": {1: (2, 3)}})
    assert not holds(file, state, {"info": {}})
    assert not holds(Path("absent.safetensors"), state, {})
    for change in (
        {"a": torch.tensor([-0.0, torch.nan])},
        {"a": state["a"].view(torch.int32)},
        {"a": state["a"].view(2, 1)},
        {"b": torch.ones(1)},
        {"count": 4},
    ):
        assert not holds(file, state | change, {"info": {1: (2, 3)}}), change


def test_only_a_save_that_a_step_follows_copies_the_state(monkeypatch):
    copied = spy(monkeypatch, Writer, "copy")
    train("run")  # It saves after each of three epochs.
    assert [call[1:3] for call in copied].count(("model", "0.weight")) == 2
    assert_equal(weights("run/checkpoints/step-00000039"), weights("run"))


def test_load_run_hashes_a_finished_runs_weights_once(monkeypatch):
    train("run", "--train.epochs 1")
    files = spy(monkeypatch, store, "fingerprint")
    tensors = spy(monkeypatch, weight_files, "_checksum")
    assert_equal(dict(tl.load_run("run").state_dict()), weights("run", "best"))
    assert len(files) + len(tensors) == 1


def test_a_run_that_keeps_all_checkpoints_does_not_list_them_at_each_save(monkeypatch):
    listed = spy(monkeypatch, store, "by_step")
    counts = []
    for steps in (2, 6):
        options = f"--train.max_steps {steps} --checkpoint.every 1 --checkpoint.keep null"
        listed.clear()
        train(f"run{steps}", options)
        counts.append(len(listed))
        assert len(list(Path(f"run{steps}/checkpoints").iterdir())) == steps
    assert counts[0] == counts[1]


def test_a_frozen_base_that_the_best_weights_share_is_not_read_again_for_each_save(monkeypatch):
    signed = spy(monkeypatch, sharing, "signature")
    options = "--train.max_steps 4 --checkpoint.every 1 --eval.at_start --eval.goal max"
    train("run", write_recipe(WIDE), options)
    assert summary("run")["best"]["step"] == 0
    assert [tensor.shape for (tensor,) in signed].count((1024, 1024)) == 1


def test_a_resume_holds_no_long_history_in_memory():
    train("run", "--train.epochs 1")
    file = Path("run/metrics.jsonl")
    long_row = json.dumps({"step": 0, "note": "x" * 10_000}) + "\n"
    before = long_row * 2000 + file.read_text()
    file.write_text(before + '{"step": 14}\n')  # The later row makes it back the file up.
    tracemalloc.start()
    try:
        train("run", "--train.epochs 2 --resume latest")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(before) / 2
    assert file.read_text().startswith(before) and '{"step": 14}' not in file.read_text()
    assert Path("run/replaced/1/metrics.jsonl").read_text() == before + '{"step": 14}\n'
