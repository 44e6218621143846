import json
import math
import os
import re
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from PIL import Image

from tests.support import summary, train, write_recipe
from trainlib.cli.main import main


@pytest.mark.slow
def test_a_sweep_is_tabulated_by_what_differs_and_plotted(capsys):
    for lr in ("0.1", "0.01"):
        train("runs/$lr_${optimizer.lr}", f"--optimizer.lr {lr} --train.max_steps 2")
    Path("runs/notes.txt").touch()
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *sorted(map(str, Path("runs").iterdir()))])
    notice, head, first, _, _ = capsys.readouterr().out.splitlines()
    best = summary("runs/$lr_0.01")["best"]
    assert "notes.txt is not a run" in notice
    assert head.split() == ["run", "status", "optimizer.lr", "best", "val/loss", "at", "step"]
    assert first.split() == [
        "runs/$lr_0.01",
        "finished",
        "0.01",
        f"{best['value']:.4f}",
        str(best["step"]),
    ]
    assert Image.open("compare.png").width > 500


def store(name, losses, status="finished", **settings):
    """A run's folder, by hand: a validation at every tenth step."""
    Path(name).mkdir()
    rows = [{"step": 10 * i, "train/loss": x, "val/loss": x} for i, x in enumerate(losses, 1)]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    best = min(rows, key=lambda row: row["val/loss"] or math.inf, default=None)
    record = {"status": status, "step": 10 * len(rows), "metrics": {}}
    record["best"] = best and {"step": best["step"], "metrics": {"val/loss": best["val/loss"]}}
    record["settings"] = {"output_dir": name, "eval.metric": "loss", "seed": 0}
    record["settings"] |= {key.replace("__", "."): value for key, value in settings.items()}
    Path(name, "summary.json").write_text(json.dumps(record))


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def table(capsys, *options):
    with pytest.raises(SystemExit, match="0"):
        main(["compare", *sorted(os.listdir()), *options])
    return [re.split(r"  +", line) for line in capsys.readouterr().out.splitlines()]


def test_seeds_get_one_row_with_their_mean_spread_and_count(capsys, figures):
    for seed, loss in enumerate((1.0, 2.0, 6.0)):
        facts = {"info.mean": seed, "train.num_workers": seed}
        store(f"a{seed}", [9, loss], seed=seed, optimizer__lr=0.1, **facts)
    store("b", [4], optimizer__lr=0.2, data_seed=None)
    head, first, second, *_ = table(capsys)
    assert head[:2] + head[-2:] == ["run", "status", "best val/loss", "at step"]
    assert first[:2] + first[-2:] == ["a0 +2", "3 finished", "3.0000 ± 2.6458 (3)", "20"]  # √7
    assert first[head.index("seed")] == "0,1,2" and second[-2] == "4.0000"
    assert "info.mean" not in head and "data_seed" not in head
    assert [row[0] for row in table(capsys, "--each")[1:5]] == ["a0", "a1", "a2", "b"]


def test_a_link_to_a_run_is_not_another_run(capsys, figures):
    store("b", [1.0], seed=0), store("c", [3.0], seed=1)
    Path("a-latest").symlink_to("c")
    assert table(capsys)[1] == ["b +1", "2 finished", "2.0000 ± 1.4142 (2)", "10"]


def test_failed_runs_and_figures_that_are_not_finite_stay_out_of_the_mean(capsys, figures):
    store("a", [1.0], seed=0), store("b", [5, 3.0], seed=1), store("c", [None], seed=2)
    store("d", [90.0], "failed", seed=3), store("e", [], "failed", seed=4)
    row = table(capsys)[1]
    assert row == ["a +4", "3 finished, 2 failed", "2.0000 ± 1.4142 (2)", "10 to 20"]


def test_the_band_ends_with_the_shortest_run_and_the_rest_is_drawn_alone(capsys, figures):
    store("a", [4, 2], seed=0), store("b", [6, 4, 1], seed=1)
    table(capsys)
    axes = figures[0].axes[1]
    mean, rest = (line.get_xydata().tolist() for line in axes.lines)
    assert mean == [[10, 5], [20, 3]] and rest == [[20, 4], [30, 1]]
    heights = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((3 - 2**0.5, 5 + 2**0.5))


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ([{"seed": s, "data_seed": d} for d in (0, 1) for s in (0, 1)], ["0 +1", "2 +1"]),
        ([{"seed": s, "data_seed": s} for s in (0, 1)], ["0 +1"]),
        ([{"seed": s, "log.every": n} for s in (0, 1) for n in (1, 2)], ["0 +1", "1 +1"]),
        ([{"seed": s, "data_seed": 5, "content of val": s} for s in (0, 1)], ["0", "1"]),
        ([{}, {}], ["0", "1"]),
    ],
    ids=["two splits", "the seed's own split", "a free setting", "other data", "the same seed"],
)
def test_only_runs_that_differ_in_nothing_but_the_seed_are_grouped(
    capsys, figures, settings, names
):
    for number, each in enumerate(settings):
        store(str(number), [1], **each)
    assert [row[0] for row in table(capsys)[1:] if len(row) > 1] == names


def test_many_differing_settings_are_listed_below_a_narrow_table(capsys, figures):
    store("a", [1]), store("b", [1], optimizer__lr=3)
    store("c", [1], **{f"model__setting_{n}": "x" for n in range(12)})
    lines = ["  ".join(row) for row in table(capsys)]
    assert lines[0] == "run  status  best val/loss  at step" and "b  optimizer.lr  3" in lines
    assert "most runs  optimizer.lr  -" in lines and "c  model.setting_11  x" in lines


@pytest.mark.parametrize("edited", ["#script", "#recipe", "layers"])
@pytest.mark.parametrize("other", [{"seed": 1}, {"optimizer__lr": 3}])
def test_an_edit_to_any_code_is_a_difference_between_runs(capsys, figures, edited, other):
    store("a", [1.0]), store("b", [3.0], **other)
    code = {"#script": "s", "#recipe": "r", "layers": "l"}
    for name, digests in {"a": code, "b": code | {edited: "new"}}.items():
        Path(name, "summary.json").write_text(json.dumps(summary(name) | {"code": digests}))
    head, first, second, (note,), _ = table(capsys)
    column = head.index("code")
    assert (first[-2], second[-2]) == ("1.0000", "3.0000")
    assert (first[column], second[column]) == ("v1", "v2")
    assert f"v2 differs from v1 in {edited.replace('#', 'the ')}. " in note


def test_the_files_that_differ_are_named_and_their_diff_is_shown_on_request(capsys, figures):
    def compare(*options):
        capsys.readouterr()
        with pytest.raises(SystemExit, match="0"):
            main(["compare", "a", "b", *options])
        return capsys.readouterr().out.splitlines()

    Path("extra.py").write_text("DEPTH = 3\n")
    train("a", write_recipe("SCALE = 1\n"), "--train.max_steps 1")
    train("b", write_recipe("SCALE = 2\nimport extra\n"), "--train.max_steps 1")
    changes = {"--- a: mine.py", "+++ b: mine.py", "-SCALE = 1", "+SCALE = 2", "+DEPTH = 3"}
    assert "Code v2 differs from v1 in mine.py, extra.py. --diff shows how." in compare()
    assert changes.isdisjoint(compare()) and changes <= set(compare("--diff"))

    Path("b/code/mine.py").write_text("SCALE = 5\n")
    assert "b has no copy of mine.py as it was trained." in compare("--diff")


def test_control_characters_in_a_runs_files_are_printed_as_text(capsys, figures):
    store("a", [1], status="\x1b[2Jdone"), store("b", [1], data__path="é\x9b猫\udc9b")
    _, first, second, _ = table(capsys)
    assert first[1] == r"\x1b[2Jdone" and second[2] == r"é\x9b猫\udc9b"
