"""What the modes eval and predict show, and the bytes of a predictions file."""

from pathlib import Path

import pytest

from tests.support import main, summary, train, train_forked, write_recipe


@pytest.mark.parametrize("level", ["info", "error"])
def test_eval_prints_its_result_at_any_log_level_and_each_time(capsys, level):
    train("run", f"--train.max_steps 1 --log.level {level}")
    loss = summary("run")["best"]["value"]
    for _ in range(2):
        capsys.readouterr()
        main("--mode eval --output_dir run")
        *_, metrics, file = capsys.readouterr().out.splitlines()
        assert metrics.startswith(f"val/loss {loss:.4f}") and file == "Written to run/eval-val.json"


def test_two_processes_print_the_result_once():
    train("run", "--train.max_steps 1")
    _, output = train_forked("run", "--mode eval --log.level error", processes=2)
    assert output.count("val/loss") == 1


CELLS = {  # For three samples: what `predict` returns, and how each is written.
    "torch.tensor([0.5, torch.nan, -torch.inf])": ["0.5", "null", "null"],
    "torch.tensor([0.1, 1, 2], dtype=torch.bfloat16)": ["0.10009765625", "1.0", "2.0"],
    "torch.eye(3, 2) > 0": ["[true, false]", "[false, true]", "[false, false]"],
    "torch.zeros(3, 0)": ["[]", "[]", "[]"],
    "np.array([1, 2, 3], dtype=np.uint8)": ["1", "2", "3"],
    r"['猫é', 'a\u2028\x85\n', '\udc80']": ['"猫é"', r'"a\u2028\u0085\n"', r'"\udc80"'],
    "[{1: (np.float32(0.5), None)}, {'a': [np.nan]}, np.ones(1)]": [
        '{"1": [0.5, null]}',
        '{"a": [null]}',
        "[1.0]",
    ],
    "[torch.arange(2), torch.tensor([torch.nan]), 1j]": ["[0, 1]", "[null]", '"1j"'],
}


@pytest.mark.parametrize(("column", "cells"), CELLS.items())
def test_predictions_are_strict_json_with_readable_text(column, cells):
    recipe = write_recipe(f"def predict(model, batch):\n    return {{'y': {column}}}\n")
    train("run", recipe, "--train.max_steps 1 --data.val_size 3")
    file = Path(main("--mode predict --output_dir run")["file"])
    assert file.read_bytes() == "".join(f'{{"y": {cell}}}\n' for cell in cells).encode()


def test_wide_and_narrow_columns_stay_in_step():
    recipe = write_recipe(
        "def predict(model, batch):\n"
        "    ids = torch.tensor([int(text[2:]) for text in batch['id']])\n"
        "    return {'id': ids, 'wide': ids[:, None].expand(-1, 30_000)}\n"
    )
    train("run", recipe, "--train.max_steps 1 --data.val_size 7")
    lines = Path(main("--mode predict --output_dir run")["file"]).read_text().splitlines()
    assert lines == [f'{{"id": {i}, "wide": {[i] * 30_000}}}' for i in range(7)]
