"""A save deletes and overwrites only what a save wrote, and leaves `keep` intact checkpoints."""

import errno
import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from torch import nn

import trainlib as tl
from tests.support import fork, on_processes, snapshot
from trainlib.checkpoint import store


def save(*steps, folder="all", keep=2, **options):
    for step in steps:
        tl.save_state(f"{folder}/step-{step}", {"model": nn.Linear(2, 2)}, keep=keep, **options)


def names(folder="all"):
    return {path.name for path in Path(folder).glob("step-*")}


def put(name, text="mine"):
    file = Path(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def flip_a_bit(file):
    """Damage the file as a failing disk does, which leaves its size and its time alone."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-2] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "name",
    [
        "step-1/notes.txt",
        "step-1/state.json",
        "step-1/manifest.json",
        "step-10/adapter.safetensors",
        "step-10/plots/loss.png",
        "step-10/.notes",
        ".my-step-plan.old",
        ".step-20.old/notes.txt",
        ".step-notes.partial",
    ],
)
def test_a_file_of_the_users_outlasts_saving_and_pruning(name):
    save(10)
    file = put(f"all/{name}", "{}")
    save(20, 20, 30, 40)
    assert file.read_text() == "{}"
    assert {path.parent.name for path in Path("all").glob("*/model.*")} == {"step-30", "step-40"}


def test_a_link_to_a_checkpoint_is_not_pruned():
    save(1, folder="elsewhere")
    put("elsewhere/step-1/notes.txt")
    before = snapshot("elsewhere")
    save(10)
    Path("all/step-1").symlink_to("../elsewhere/step-1")
    save(20, 30)
    assert names() == {"step-1", "step-20", "step-30"} and snapshot("elsewhere") == before


def test_a_manifest_leads_no_prune_out_of_its_folder():
    save(10)
    files = [put("outside"), put("all/step-10/notes.txt")]
    listed = dict.fromkeys(["../../outside", str(files[0].absolute()), ".", ""])
    put("all/step-10/manifest.json", json.dumps({"format_version": 3, "files": listed}))
    save(20, keep=1)
    assert all(file.exists() for file in files)


@pytest.mark.parametrize("name", ["last/.notes", "last/.git/HEAD", ".last.old", ".last.old/a"])
def test_replacing_a_checkpoint_leaves_hidden_files_in_and_beside_it(name):
    tl.save_state("last", {}, extra="old")
    file = put(name)
    tl.save_state("last", {}, extra="new")
    assert file.read_text() == "mine" and tl.load_state("last", {}) == "new"


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_checkpoint_with_the_users_weights_in_it_is_not_replaced(has_manifest):
    tl.save_state("last", {})
    file = put("last/adapter.safetensors")
    if not has_manifest:
        Path("last/manifest.json").unlink()
    with pytest.raises(tl.UserError, match="other things"):
        tl.save_state("last", {})
    assert file.read_text() == "mine"


def test_another_tools_checkpoint_is_not_replaced():
    put("last/state.json", "{}"), put("last/model.safetensors")
    with pytest.raises(tl.UserError, match="other things"):
        tl.save_state("last", {"model": nn.Linear(1, 1)})


def test_a_checkpoint_that_is_damaged_between_saves_does_not_count():
    save(10, 17)
    put("all/step-17/model.safetensors", "")
    save(20)
    assert names() == {"step-10", "step-17", "step-20"}
    save(30)
    assert names() == {"step-20", "step-30"}


def test_damage_that_only_a_resume_could_see_does_not_count():
    save(10, 17)
    flip_a_bit(Path("all/step-17/model.safetensors"))
    assert tl.find_checkpoint("all").name == "step-10"
    save(20)
    assert "step-10" in names()


def test_damage_from_before_the_launch_does_not_count():
    on_processes(1, save, 10, 17)
    flip_a_bit(Path("all/step-17/model.safetensors"))
    save(20)
    assert "step-10" in names()


def test_a_save_reads_no_checkpoint_again(monkeypatch):
    hashed, fingerprint = [], store.fingerprint
    monkeypatch.setattr(store, "fingerprint", lambda file: hashed.append(file) or fingerprint(file))
    save(1, 2, 3, 4, 5, keep=3)
    assert [file.name for file in hashed].count("model.safetensors") == 5


@pytest.mark.parametrize("pattern", ["model.safetensors", "manifest.json", "*"])
def test_a_loop_goes_on_past_the_damaged_checkpoint_that_it_fell_back_from(pattern):
    save(10, 20)
    for file in Path("all/step-20").glob(pattern):
        file.write_bytes(b"")
    assert tl.find_checkpoint("all").name == "step-10"
    save(15, 20)
    assert names() == {"step-15", "step-20"} and tl.find_checkpoint("all").name == "step-20"


def test_a_fresh_start_before_another_runs_checkpoints_is_refused():
    save(900, 1000)
    before = snapshot("all")
    for step in (10, 900):
        with pytest.raises(tl.UserError, match="a resume would take the later step-"):
            save(step)
    assert snapshot("all") == before


@pytest.mark.parametrize("suffix", ["old", "trainlib-old"])
def test_a_checkpoint_that_a_kill_caught_being_replaced_is_found_and_later_pruned(suffix):
    save(10, extra="saved")
    Path("all/step-10").rename(f"all/.step-10.{suffix}")
    assert tl.load_state(tl.find_checkpoint("all"), {}) == "saved"
    save(20, 30)
    assert {path.name for path in Path("all").glob("*step*")} == {"step-20", "step-30"}


def test_one_step_may_be_spelt_in_two_ways():
    save("0010", "0020", 20, 30, 40, 50)
    assert names() == {"step-40", "step-50"}


def save_and_exit_cleanly(*steps):
    with tl.clean_exit():
        save(*steps)


def test_a_second_process_is_refused_while_the_first_lives():
    save(10)
    statuses, output, _ = fork(save_and_exit_cleanly, 20)
    assert statuses == [2] and "Another run is writing" in output
    assert names() == {"step-10"}


def test_a_process_goes_on_in_a_folder_that_it_has_renamed_or_removed():
    save(10)
    Path("all").rename("renamed")
    save(20, folder="renamed")
    shutil.rmtree("renamed")
    save(1, folder="renamed")
    assert names("renamed") == {"step-1"}


def test_a_file_system_without_locks_stops_no_save(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", refuse)
    save(1, 2, 3)
    assert names() == {"step-2", "step-3"}


def save_together():
    accelerator = tl.build_accelerator()
    save(1, 2, 2, 3, accelerator=accelerator)
    with pytest.raises(tl.UserError, match="later"):
        save(1, accelerator=accelerator)


@pytest.mark.slow
def test_several_processes_save_together_and_are_refused_together():
    on_processes(2, save_together)
    assert names() == {"step-2", "step-3"}


def save_and_die_at(folder, moment):
    save(1, 2, folder=folder)
    put(f"{folder}/step-1/notes.txt"), put(f"{folder}/step-2/.notes")
    events = []

    def audit(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir"):
            events.append(event)
            if len(events) == moment:
                os._exit(9)

    sys.addaudithook(audit)
    save(2, 3, folder=folder)


@pytest.mark.slow
def test_a_kill_in_a_save_or_a_prune_loses_no_file_of_the_users_and_leaves_none_of_ours():
    for moment in range(1, 60):
        folder = Path(f"killed-{moment}")
        statuses, _, _ = fork(save_and_die_at, folder, moment)
        assert tl.find_checkpoint(folder).name != "step-1"
        save(4, 5, folder=folder)
        left = [file for file in snapshot(folder) if file.parts[0] not in ("step-4", "step-5")]
        assert {file.name for file in left} == {"notes.txt", ".notes", ".checkpoints.lock"}, moment
        if statuses == [0]:
            break
    assert 10 < moment < 59
