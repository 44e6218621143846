from pathlib import Path

import pytest

from tests.checkpoint.test_state import flip_a_bit
from tests.support import snapshot, summary, train
from trainlib.cli.main import main


def inspect(capsys, path):
    capsys.readouterr()
    with pytest.raises(SystemExit) as caught:
        main(["inspect", path])
    return caught.value.code, "".join(capsys.readouterr())


def test_a_whole_run_and_checkpoint_are_described(capsys):
    best = f"val/loss {summary(train('run'))['best']['value']:.4f} at step 39"
    status, shown = inspect(capsys, "run")
    assert (
        status == 0
        and "finished at step 39" in shown
        and best in shown
        and shown.count("intact") == 5
    )
    status, shown = inspect(capsys, "run/checkpoints/step-00000039")
    assert (
        status == 0 and "39 of 39" in shown and best in shown and "optimizer.safetensors, " in shown
    )


def test_damage_is_named_and_nothing_is_changed(capsys):
    run = train("run", "--train.max_steps 2")
    for file in ("best.safetensors", "checkpoints/step-00000002/model.safetensors"):
        whole = (run / file).read_bytes()
        flip_a_bit(run / file)
        before = snapshot(run)
        status, shown = inspect(capsys, "run")
        (line,) = (line for line in shown.splitlines() if "DAMAGED" in line)
        assert status == 1 and Path(file).name in line and snapshot(run) == before
        (run / file).write_bytes(whole)


def test_another_folder_is_a_mistake(capsys):
    Path("notes").mkdir()
    status, shown = inspect(capsys, "notes")
    assert status == 2 and "notes" in shown


def test_control_characters_in_a_commands_error_are_printed_as_text(capsys):
    assert inspect(capsys, "a\x1b[2J\rb") == (2, "error: a\\x1b[2J\\rb does not exist.\n")
