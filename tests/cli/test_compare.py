from pathlib import Path

import pytest
from PIL import Image

from tests.support import summary, train
from trainlib.cli.main import main


@pytest.mark.slow
def test_a_sweep_is_tabulated_by_what_differs_and_plotted(capsys):
    for lr in ("0.1", "0.01"):
        train("runs/$lr_${optimizer.lr}", f"--optimizer.lr {lr}")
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


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_names_that_the_font_lacks_give_one_message(capsys):
    train("实验一")
    with pytest.raises(SystemExit, match="0"):
        main(["compare", "实验一"])
    assert capsys.readouterr().out.count("font lacks letters") == 1
