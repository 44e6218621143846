"""The edits of docs/step.md, and reference models."""

import json
import math
import re
import runpy
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.script.test_edits import edited_as_documented
from tests.support import (
    ROOT,
    assert_same_run,
    column,
    main,
    summary,
    train,
    train_forked,
    weights,
    write_recipe,
)

PAGE = (ROOT / "docs/step.md").read_text()
NOTES_ITS_BATCHES = """
import json
_loss = compute_loss
def compute_loss(model, batch, progress):
    row = [progress.epoch, batch["id"], batch["x"].tolist(), torch.rand(2).tolist()]
    if model.training and os.environ.get("NOTES"):
        print(json.dumps(row), file=open(os.environ["NOTES"], "a"))
    return _loss(model, batch)
"""


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["A new optimizer at step 50", "A batch-size ramp"])
def test_a_stage_begins_at_its_step_resumes_exactly_and_draws_nothing_twice(heading):
    script = {"script": edited_as_documented(heading, PAGE)}
    options = (
        write_recipe(NOTES_ITS_BATCHES),
        "--train.max_steps 110 --checkpoint.every 10 --log.every 1",
    )
    train_forked("whole", *options, NOTES="notes", **script)
    for count in (22, 4, 25, 56):  # They fall back on steps 20, 20, 40 and 90.
        train_forked("run", *options, fault=f"SIGKILL train {count}", **script)
    train_forked("run", *options, fault="SIGKILL train 13", **script)  # Both stages have had 50.
    assert "Resuming at step 100" in train_forked("run", *options, **script)[1]
    assert_same_run("run", "whole")

    rows = list(map(json.loads, Path("notes").read_text().splitlines()))
    noise = [str(x) for row in rows for x in (*row[2], row[3])]
    assert len(set(noise)) == len(noise)
    for epoch in range(rows[-1][0]):
        assert len({name for row in rows if row[0] == epoch for name in row[1]}) == 203
    if "ramp" in heading:
        assert [len(rows[step][1]) for step in (19, 20, 41)] == [16, 32, 64]
    else:
        rates = column("whole", "lr")
        assert (rates[50], rates[51], rates[81]) == pytest.approx((1e-3, 0.05, 0.025))


def test_the_folds_validate_each_sample_once():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.S)[1]
    names = {
        "torch": torch,
        "Subset": torch.utils.data.Subset,
        "load_everything": lambda: range(23),
    }
    exec(code, names)
    held_out = []
    for fold in range(5):
        tl.seed_everything(0)
        data = names["build_data"](fold)
        assert sorted([*data["train"], *data["val"]]) == list(range(23))
        held_out += data["val"]
    assert sorted(held_out) == list(range(23))


DPO = ROOT / "examples/dpo.py"
SMALL = "--data.size 64 --train.batch_size 16 --train.shuffle false --train.epochs 2 --log.every 1"


def test_dpo_starts_at_ln_2_equals_a_plain_loop_and_stores_no_reference():
    main("--recipe", DPO, SMALL, "--loss.supervised true --optimizer.lr 0.1 --output_dir sft")
    options = "--recipe", DPO, SMALL, "--init_from sft --optimizer.lr 0.01 --output_dir dpo"
    main(*options, "--train.epochs 1")
    main(*options, "--resume latest")
    assert column("dpo", "train/loss")[1] == pytest.approx(math.log(2))

    recipe = runpy.run_path(str(DPO))
    tl.seed_everything(0, purpose="data")
    pairs = recipe["build_data"](64)["train"]
    model, reference = recipe["build_model"](), recipe["build_model"]()
    model.load_state_dict(weights("sft")), reference.load_state_dict(weights("sft"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for rows in torch.arange(64).split(16) * 2:
        optimizer.zero_grad()
        recipe["compute_loss"](model, pairs[rows], reference)["loss"].backward()
        optimizer.step()
    torch.testing.assert_close(weights("dpo"), dict(model.state_dict()))
    assert weights("dpo/checkpoints/step-00000008").keys() == model.state_dict().keys()
    assert not list(Path("dpo").rglob("*frozen*"))
    assert main("--mode eval --output_dir dpo")["metrics"] == summary("dpo")["best"]["metrics"]


def test_a_reference_that_has_changed_or_is_the_model_itself_is_refused():
    recipe = write_recipe("def build_frozen(model): return tl.load_run('base')")
    train("base", "--train.epochs 1")
    train_forked("run", recipe, fault="SIGTERM train 3")
    train("base", "--resume never --seed 1 --train.epochs 1")
    with pytest.raises(tl.UserError, match="build_frozen gives other weights"):
        train("run", recipe)
    with pytest.raises(tl.UserError, match="deepcopy"):
        train("other", write_recipe("def build_frozen(model): return model"))
