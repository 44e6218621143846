"""What is the user's stays the user's."""

import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    TOY,
    assert_same_run,
    main,
    snapshot,
    summary,
    train,
    train_forked,
    write_recipe,
)

ANALYZES = "def analyze(model, data, folder):\n    (folder / 'note.txt').write_text('ours')\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("weights", ["ft/model.safetensors", "ft/best.safetensors", "ft", "link"])
def test_weights_in_the_way_of_the_run_that_starts_from_them_are_refused(weights):
    Path("ft").mkdir()
    for name in ("model", "best"):
        shutil.copy(train("source") / f"{name}.safetensors", "ft")
    Path("link").symlink_to("ft/model.safetensors")
    before = snapshot("ft")
    with pytest.raises(tl.UserError, match="would move init_from"):
        train("ft", "--init_from", weights)
    assert snapshot("ft") == before | {Path(".lock"): b""}


def test_weights_under_another_name_can_lie_in_the_runs_folder():
    Path("ft/checkpoints").mkdir(parents=True)
    file = shutil.copy(train("source") / "model.safetensors", "ft/checkpoints/base.safetensors")
    train_forked("ft", "--init_from", file, fault="SIGKILL train 2")
    assert summary(train("ft", "--init_from", file))["status"] == "finished" and Path(file).exists()


def test_what_a_setting_of_the_model_reads_is_not_moved():
    recipe = write_recipe(
        "_build = build_model\ndef build_model(info, name=None):\n    return _build(info)\n"
        "def export(model, folder):\n    (folder / 'net.txt').write_text('net')"
    )
    with pytest.raises(tl.UserError, match=r"would move model\.name \(run/export\)"):
        train(train("run", recipe), recipe, "--resume never --model.name run/export")


def test_the_users_files_in_the_runs_own_folders_stay_through_a_restart(capsys):
    theirs = {f"run/{name}/mine.txt": name for name in ("analysis", "checkpoints", "tensorboard")}
    write(theirs)
    train("run", recipe := write_recipe(ANALYZES))
    assert "replaced" not in capsys.readouterr().out
    train("run", recipe, "--resume never --train.epochs 1")
    assert {name: Path(name).read_text() for name in theirs} == theirs
    assert sorted(os.listdir("run/analysis")) == ["mine.txt", "step-00000013"]


def test_each_file_that_has_to_move_is_named_at_any_log_level(capsys):
    names = ["summary.json", "train.log", "metrics.jsonl", "model.safetensors", "export/a.txt"]
    write({f"run/{name}": '{"status": "finished"}' for name in names})
    assert summary(train("run", "--log.level warning"))["step"] == 39
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "run/replaced/1" in line]
    assert all(name.partition("/")[0] in line for name in names)
    assert snapshot("run/replaced/1") == {Path(n): b'{"status": "finished"}' for n in names}


def test_a_file_that_appears_during_the_run_is_not_overwritten():
    train("run", write_recipe("def on_run_after():\n    open('run/model.safetensors', 'w')"))
    assert Path("run/replaced/1/model.safetensors").read_bytes() == b""


def test_a_link_to_the_checkpoints_is_followed_and_kept():
    Path("run").mkdir(), Path("big").mkdir()
    Path("run/checkpoints").symlink_to("../big")
    train_forked("run", fault="SIGKILL train 20")
    assert_same_run(train("run"), train("whole"))
    train("run", "--resume never --train.epochs 1")
    assert Path("run/checkpoints").is_symlink()
    assert sorted(os.listdir("big")) == ["replaced", "step-00000013"]
    assert len(os.listdir("big/replaced/2")) == 3

    Path("big").rename("unmounted")
    with pytest.raises(tl.UserError, match="is a link to ../big, which does not exist"):
        train("run", "--train.epochs 1")


def test_the_users_config_in_the_runs_folder_stays_and_the_resolved_one_lies_beside_it():
    text = f"# Try a wider net.\nrecipe: {TOY}\noutput_dir: run\ntrain: {{epochs: 1}}\n"
    write({"run/config.yaml": text})
    for options in ("--model.width 8", "--model.width 5 --resume never"):
        main("--config run/config.yaml", options)
        assert Path("run/config.yaml").read_text() == text
    main("--mode eval --output_dir run")  # It needs the width that was typed.
    assert "width: 5" in Path("run/config.resolved.yaml").read_text()


@pytest.mark.parametrize("is_passed", [True, False])
def test_the_users_edits_to_the_resolved_config_stay(is_passed):
    file = train("run") / "config.yaml"
    file.write_text(text := file.read_text().replace("epochs: 3", "epochs: 4  # One more."))
    if is_passed:
        main("--config run/config.yaml --resume latest")
    else:
        train("run", "--resume latest --train.epochs 4")
    assert summary("run")["step"] == 52 and file.read_text() == text


def test_a_restart_is_not_repeated_by_the_runs_own_config():
    train_forked("run", "--resume never", fault="SIGTERM train 20")
    main("--config run/config.yaml")
    assert "Resuming at step 20" in Path("run/train.log").read_text()


@pytest.mark.parametrize("options", ["--resume never", "--resume latest --train.epochs 4"])
def test_scores_go_aside_with_the_weights_that_they_are_of(options):
    train(train(train("run"), "--mode eval"), "--mode predict")
    train("run", options)
    for name in ("eval-val.json", "predictions-val.jsonl"):
        assert Path("run/replaced/1", name).exists() and not Path("run", name).exists()


def test_the_config_of_a_copied_run_continues_the_copy():
    train_forked("run", fault="SIGTERM train 20")
    shutil.copytree("run", "a ${copy}")
    before = snapshot("run")
    main("--config", Path("a ${copy}/config.yaml"))
    assert summary("a ${copy}")["status"] == "finished" and snapshot("run") == before


def test_a_folder_that_the_user_wrote_into_a_runs_config_holds():
    file = train("run") / "config.yaml"
    file.write_text(file.read_text().replace("output_dir: run", "output_dir: again"))
    main("--config run/config.yaml")
    assert_same_run("again", "run")


def test_a_projects_own_config_beside_a_checkpoints_folder_is_no_runs():
    write({"checkpoints/step-1/x": "", "config.yaml": "output_dir: elsewhere"})
    main("--config config.yaml", *BASE)
    assert summary("elsewhere")["step"] == 39


def test_the_edited_config_of_a_copy_goes_on_meaning_the_copy():
    file = Path(shutil.copytree(train("run"), "copy"), "config.yaml")
    for before, after in (("epochs: 3", "epochs: 4"), ("epochs: 4", "epochs: 5")):
        file.write_text(file.read_text().replace(before, after))
        main("--config copy/config.yaml --resume latest")
    assert (summary("run")["step"], summary("copy")["step"]) == (39, 65)


def test_a_released_runs_config_means_its_folder_unless_the_user_has_named_another():
    file = Path(shutil.copytree(ROOT / "tests/fixtures/v1", "copy"), "config.yaml")
    recipe, text = write_recipe(""), file.read_text()
    for _ in range(2):
        main("--config copy/config.yaml", recipe)
    assert summary("copy")["step"] == 39 and not Path(yaml.safe_load(text)["output_dir"]).exists()
    file.write_text(re.sub("output_dir: .*", "output_dir: again", text))
    main("--config copy/config.yaml", recipe)
    assert summary("again")["step"] == 39


def test_a_moved_fork_does_not_go_back_to_its_origin():
    train("old"), train("new", "--resume old/checkpoints/step-00000013")
    before = snapshot(shutil.copytree("new", "archive/new"))
    main("--config archive/new/config.yaml")
    assert snapshot("archive/new") == before


def test_a_copy_does_not_prune_the_checkpoints_that_its_link_leads_to():
    Path("run").mkdir(), Path("big").mkdir()
    Path("run/checkpoints").symlink_to("../big")
    shutil.copytree(train("run"), "copy", symlinks=True)
    with pytest.raises(tl.UserError, match="leads to the checkpoints of the run in"):
        train("copy", "--resume latest --train.epochs 5")
    Path("run").rename("moved")
    assert summary(train("moved", "--resume latest --train.epochs 4"))["step"] == 52


def renamed_run_with_linked_checkpoints():
    """Return what the checkpoints hold. The run is now in original/, and has steps 13 to 39."""
    Path("run").mkdir(), Path("big").mkdir()
    Path("run/checkpoints").symlink_to(Path("big").absolute())
    train("run").rename("original")
    return snapshot("big")


def test_the_copy_of_a_renamed_run_is_refused_the_originals_checkpoints():
    before = renamed_run_with_linked_checkpoints()
    shutil.copytree("original", "copy", symlinks=True)
    with pytest.raises(tl.UserError, match="leads to the checkpoints of the run in .*original"):
        train("copy", "--resume latest --train.epochs 5")
    assert snapshot("big") == before


def test_a_renamed_run_prunes_its_linked_checkpoints():
    renamed_run_with_linked_checkpoints()
    train("original", "--resume latest --train.epochs 5")
    assert sorted(os.listdir("big")) == [f"step-{step:08d}" for step in (39, 52, 65)]


def test_a_run_that_may_be_a_copy_goes_on_and_prunes_only_what_it_wrote():
    before = renamed_run_with_linked_checkpoints()
    Path("archive").mkdir()
    shutil.copytree(Path("original").rename("archive/original"), "copy", symlinks=True)
    train("copy", "--resume latest --train.epochs 5 --checkpoint.keep 1")
    assert before.items() < snapshot("big").items()
    assert sorted(os.listdir("big")) == [f"step-{step:08d}" for step in (13, 26, 39, 65)]


def test_scores_and_weights_that_any_setting_reads_are_not_moved():
    code = "_loss = compute_loss\ndef compute_loss(model, batch, teacher=None):\n"
    train("run", recipe := write_recipe(code + "    return _loss(model, batch)"))
    train("run", recipe, "--mode predict")
    write({"run/eval-val.json": '{"eval": {"every": 5}}'})
    for file in ("run/predictions-val.jsonl", "run/model.safetensors"):
        with pytest.raises(tl.UserError, match=r"would move loss\.teacher"):
            train("run", recipe, "--resume latest --train.epochs 4 --loss.teacher", file)
    train("run", recipe, "--mode eval")
    train("run", recipe, "--resume latest --train.epochs 4 --config run/eval-val.json")
    assert Path("run/eval-val.json").read_text() == '{"eval": {"every": 5}}'
