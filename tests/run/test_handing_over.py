"""A run's folder holds no secret, loses no result, and reaches nothing outside itself."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import trainlib as tl
from tests.support import fork, main, snapshot, summary, train, train_forked, write_recipe
from trainlib.checkpoint import store
from trainlib.checkpoint.files import fingerprint
from trainlib.cli.replay import replay

SHORT = "--train.epochs 1"
WITH_TOKEN = """
_build = build_data
def build_data(token: str, url: str):
    assert token == os.environ["MY_TOKEN"] and token in url
    return _build()
def on_run_after():
    if os.environ.get("FAIL"): raise OSError(f"Cannot log in with {os.environ['MY_TOKEN']}")
"""
SECRET = "--data.token ${oc.env:MY_TOKEN} --data.url https://${data.token}@host"


def test_a_value_from_the_environment_is_neither_stored_nor_shown(monkeypatch, capsys):
    monkeypatch.setenv("MY_TOKEN", "made-up-123"), monkeypatch.setenv("FAIL", "1")
    options = write_recipe(WITH_TOKEN), SECRET, SHORT
    with pytest.raises(OSError, match="log in"):
        train("run", *options)
    assert "log in with ${oc.env:MY_TOKEN}" in summary("run")["error"]
    monkeypatch.delenv("FAIL")
    train("run", *options)

    monkeypatch.setenv("MY_TOKEN", "made-up-456")
    with pytest.raises(tl.UserError, match="data.token") as refusal:
        train("run", *options)
    assert main("--mode eval --output_dir run")["metrics"] == summary("run")["metrics"]
    assert "made-up" not in str(refusal.value) + capsys.readouterr().out
    assert not [name for name, content in snapshot("run").items() if b"made-up" in content]
    monkeypatch.delenv("MY_TOKEN")
    assert tl.load_run("run")


def test_a_seed_from_the_environment_is_stored_and_a_models_setting_is_compared(monkeypatch):
    monkeypatch.setenv("INDEX", "3"), monkeypatch.setenv("DROPOUT", "0.1")
    train("run", "--seed ${oc.env:INDEX} --model.dropout ${oc.env:DROPOUT}", SHORT)
    monkeypatch.delenv("INDEX"), monkeypatch.setenv("DROPOUT", "0.3")
    assert summary("run")["settings"]["seed"] == 3
    with pytest.raises(tl.UserError, match="model.dropout"):
        main("--mode eval --output_dir run")


WRITES_FILES = """
def predict(model, batch, predictions_folder):
    predictions_folder.mkdir(exist_ok=True)
    for name in batch["id"]:
        (predictions_folder / name).touch()
    return {"id": batch["id"]}
"""


def test_results_of_other_data_get_their_own_names_and_a_repeat_adds_none():
    train("run", write_recipe(WRITES_FILES), SHORT)
    for size in (2, 3, 2, 3):
        for mode in ("eval", "predict"):
            main("--output_dir run --data.val_size", str(size), "--mode", mode)
    for size, name in [(2, "val"), (3, "val-2")]:
        assert len(os.listdir(f"run/predictions-{name}")) == size
        assert len(Path(f"run/predictions-{name}.jsonl").read_text().splitlines()) == size
        for kind in ("eval", "predictions"):
            made_from = json.loads(Path(f"run/{kind}-{name}.json").read_text())["made_from"]
            assert made_from["data"] == {"val_size": size}
    assert not list(Path("run").glob("*val-3*"))


def rewrite_state(checkpoint, change):
    state, manifest = checkpoint / store.STATE, checkpoint / store.MANIFEST
    state.write_text(json.dumps(json.loads(state.read_text()) | change))
    listed = json.loads(manifest.read_text())
    listed["files"][store.STATE] = fingerprint(state)
    manifest.write_text(json.dumps(listed))


def test_names_and_links_in_a_received_folder_reach_nothing_outside():
    train_forked("run", fault="SIGTERM train 6")
    Path("outside").mkdir(), Path("outside/x.safetensors").write_text("mine")
    before, name = snapshot("outside"), "../../../outside/x"
    rewrite_state(tl.find_checkpoint("run"), {"_shared": {"contents": {name: {}}}})
    Path("run/code").rename("moved"), Path("run/code").symlink_to("../outside")
    for link in ("train.log", ".lock"):
        Path("run", link).unlink(missing_ok=True)
        Path("run", link).symlink_to("../outside/x.safetensors")
    checkpoint = tl.find_checkpoint(train("run"))
    assert snapshot("outside") == before

    rewrite_state(checkpoint, {"_shared": {"references": {"model": {"0.weight": [name, "a"]}}}})
    with pytest.raises(tl.UserError, match="outside itself"):
        store.read_state(checkpoint, "model")


@pytest.mark.parametrize("name", ["../../../outside/conf", "{here}/outside/conf"])
def test_a_received_runs_name_leads_no_replay_out_of_its_folder(name):
    record = summary(train("run", SHORT)) | {"name": name.format(here=Path.cwd())}
    Path("run/summary.json").write_text(json.dumps(record))
    replay(Path("run"), step=2)
    assert not Path("outside").exists()
    assert Path("replays/run-step-2/start/conf.yaml").is_file()


@pytest.mark.parametrize("link", ["run/replaced", "run/replaced/1", "big/replaced"])
def test_a_link_at_replaced_leads_nothing_out_of_the_run(link):
    for folder in ("run", "big", "outside", Path(link).parent):
        Path(folder).mkdir(exist_ok=True)
    Path("run/checkpoints").symlink_to("../big")
    Path(link).symlink_to(Path("outside").absolute())
    weights = (train("run", SHORT) / "model.safetensors").read_bytes()
    train("run", SHORT, "--resume never --seed 1")
    assert not list(Path("outside").iterdir())
    assert weights in snapshot("run").values()


def test_a_received_modules_name_leads_no_replay_out_of_its_folder():
    record = summary(train("run", write_recipe(""), SHORT))
    name = str(Path("outside/x").absolute())
    record["launches"][0]["files"]["#recipe"][0] = name
    Path("run/summary.json").write_text(json.dumps(record))
    with pytest.raises(tl.UserError, match="outside itself"):
        replay(Path("run"), step=2)
    assert not Path("outside").exists()


def test_a_link_behind_a_link_at_code_is_not_moved():
    for folder in ("mine", "outside", "run"):
        Path(folder).mkdir()
    Path("outside/mine").symlink_to("../mine"), Path("run/code").symlink_to("../outside")
    write_recipe("", "mine/__init__.py")
    train("run", "--recipe mine", SHORT)
    assert [path.name for path in Path("outside").iterdir()] == ["mine"]


def test_a_replay_applies_and_prints_only_the_launchers_own_variables(capfd):
    code = "assert 'OTHER' not in os.environ"
    record = summary(train("run", write_recipe(code), SHORT))
    record["launches"][0]["environment"] = {"OTHER": "1", "A;touch x": "1"}
    Path("run/summary.json").write_text(json.dumps(record))
    replay(Path("run"), step=2)
    output = capfd.readouterr().out
    assert "--train.skip_steps" in output and "touch" not in output


@pytest.mark.parametrize("form", ["${%s}", "${oc.select:%s}", "${oc.select:'%s',0}"])
def test_references_that_double_are_refused_by_load_run_too(form):
    config = train("run", SHORT) / "config.yaml"
    lines = [f'  k{n + 1}: "{(form % f"model.k{n}") * 2}"' for n in range(40)]
    doubling = "\n".join(["model:", "  k0: a", *lines])
    config.write_text(config.read_text().replace("model: {}", doubling))
    with pytest.raises(tl.UserError, match="expand without end"):
        tl.load_run("run")


def test_read_info_outlasts_the_pruning_of_its_checkpoint(monkeypatch):
    train_forked("run", "--checkpoint.keep 2", fault="SIGKILL train 31")
    Path("run/checkpoints/step-00000026").rename("next")
    run_metadata = store.run_metadata

    def prune_first(folder):
        if Path("next").exists():
            Path("next").rename("run/checkpoints/step-00000026")
            store.prune(folder.parent, 1)
        return run_metadata(folder)

    monkeypatch.setattr(store, "run_metadata", prune_first)
    assert tl.read_info("run") == {"classes": 3}


def score_own_copy():
    os.chdir(os.environ["RANK"])
    with tl.clean_exit():
        main("--mode eval --output_dir run")


@pytest.mark.slow
def test_processes_that_see_different_weights_stop():
    train("0/run", SHORT), train("1/run", SHORT, "--optimizer.lr 0.1")
    for rank in "01":  # As on two machines, where the directory of the launch is not there.
        record = summary(f"{rank}/run")
        record["launches"][0]["directory"] = "/nowhere"
        Path(rank, "run/summary.json").write_text(json.dumps(record))
    statuses, output, _ = fork(score_own_copy, processes=2)
    assert statuses == [2, 2] and "different weights" in output


def test_printed_commands_work_for_a_folder_that_starts_with_a_dash():
    output = train_forked("-x", SHORT, fault="nan train 2")[1]
    assert shlex.split(output.rpartition("run: ")[2])[:3] == ["trainlib", "replay", "./-x"]


@pytest.mark.slow
def test_inspect_ends_quietly_when_its_reader_leaves():
    command = [sys.executable, "-m", "trainlib", "inspect", train("run", SHORT)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"Traceback" not in process.stderr.read()
