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
        and shown.count("whole") == 5
    )
    status, shown = inspect(capsys, "run/checkpoints/step-00000039")
    assert (
        status == 0 and "39 of 39" in shown and best in shown and "optimizer.safetensors, " in shown
    )


@pytest.mark.parametrize(
    "file", ["best.safetensors", "checkpoints/step-00000013/model.safetensors"]
)
def test_damage_is_named_and_nothing_is_changed(capsys, file):
    flip_a_bit(train("run") / file)
    before = snapshot("run")
    status, shown = inspect(capsys, "run")
    assert (
        status == 1
        and f"{Path(file).name} fails its checksum" in shown
        and snapshot("run") == before
    )


def test_another_folder_is_a_mistake(capsys):
    assert inspect(capsys, ".") == (2, "error: . is neither a run's folder nor a checkpoint.\n")
