import os
import re
import runpy
import shutil
from datetime import datetime
from pathlib import Path

import optuna
import pytest

import trainlib as tl
from tests.support import ROOT, assert_equal, column, fork, main, run_script, summary, weights
from trainlib.cli.check import check


def run_example(name, folder, updates_until_death=None):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    updates = []

    def count(*_):
        updates.append(None)
        if len(updates) == updates_until_death:
            os._exit(9)

    register_optimizer_step_pre_hook(count)
    run_script(ROOT / "examples" / name, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "processes", "models", "figure", "expected"),
    [
        ("minimal.py", 1, ["model"], "loss", 0.1),
        ("gan.py", 2, ["generator", "critic"], "radius", 2),
    ],
)
def test_an_example_learns_and_resumes_exactly(name, processes, models, figure, expected):
    statuses, whole, _ = fork(run_example, name, "whole", processes=processes)
    assert statuses == [0] * processes, whole
    assert float(re.findall(rf"{figure} (\S+)", whole)[-1]) == pytest.approx(expected, rel=0.3)
    assert fork(run_example, name, "killed", 333, processes=processes)[0] == [9] * processes
    _, resumed, _ = fork(run_example, name, "killed", processes=processes)
    assert "epoch 1:" not in resumed and resumed.splitlines()[-2:] == whole.splitlines()[-2:]
    for model in models:
        assert_equal(weights("killed", model), weights("whole", model))


RECIPES = {
    "contrastive": ("--train.batch_size 250 --train.epochs 2 --optimizer.lr 3e-3", "found", 0.1),
    "segmentation": (
        "--train.batch_size 16 --train.epochs 2 --optimizer.lr 0.02 --eval.metric miou "
        "--eval.goal max",
        "miou",
        0.7,  # Finding the shapes, and calling all of them squares, gives 0.53.
    ),
    "text_classification": (
        # A new encoder can only learn 90 texts by heart, so it is scored on those.
        "--train.batch_size 8 --train.epochs 20 --optimizer.lr 5e-3 --train.group_by_length "
        "--data.path requests.csv --data.val_path requests.csv",
        "accuracy",
        0.7,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_an_example_recipe_learns(name):
    options, figure, least = RECIPES[name]
    recipe = ROOT / f"examples/{name}.py"
    shutil.copy(ROOT / "examples/requests.csv", ".")
    main("--recipe", recipe, options, "--eval.at_start --output_dir run")
    first, *_, last = column("run", f"val/{figure}").values()
    assert first < least < last


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.system
def test_an_example_recipe_passes_the_check(name):
    recipe = str(ROOT / f"examples/{name}.py")
    assert check(ROOT / "train.py", ["--recipe", recipe, "--train.batch_size", "8"])


@pytest.mark.slow
def test_the_seq2seq_example_learns_and_scores_with_the_beams_that_are_asked_for(monkeypatch):
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=259, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained("tiny")
    transformers.ByT5Tokenizer(extra_ids=0).save_pretrained("tiny")
    options = "--model.name tiny --data.tokenizer tiny --data.size 40 --train.batch_size 12"
    options += " --train.micro_batch_size 6 --train.epochs 2 --optimizer.lr 0.02 --eval.at_start"
    main("--recipe", ROOT / "examples/seq2seq.py", options, "--output_dir run")
    first, *_, last = column("run", "val/loss").values()
    assert last < 0.8 * first

    def generate(self, ids, num_beams, **_):
        """Write ByT5's tokens for the date that is asked for, but only with 4 beams."""
        texts = [bytes(token - 3 for token in row if token > 2).decode() for row in ids.tolist()]
        dates = [datetime.strptime(text, "%B %d, %Y").date().isoformat() for text in texts]
        return [[ord(letter) + 3 for letter in date if num_beams == 4] for date in dates]

    monkeypatch.setattr(transformers.T5ForConditionalGeneration, "generate", generate)
    for beams, exact in (("", 0), ("--predict.num_beams 4", 1)):
        assert main("--mode eval --output_dir run", beams)["metrics"]["val/exact"] == exact


def texts_of(rows, **options):
    """The splits that the text classification example makes of these rows."""
    Path("a.csv").write_text("\n".join(["text,category", *rows]))
    build_data = runpy.run_path(str(ROOT / "examples/text_classification.py"))["build_data"]
    return build_data("a.csv", **options)


def test_texts_are_scored_with_the_class_ids_of_training():
    info = texts_of(["x,billing", "y,delivery", "z,returns"])["train"].info
    val = texts_of(["y,delivery", "z,returns"], val_path="a.csv", info=info)["val"]
    assert [label for _, label in val] == [1, 2]
    with pytest.raises(tl.UserError, match="no class 'other'"):
        texts_of(["y,delivery", "z,other"], info=info)


def test_copies_of_a_text_stay_on_one_side_of_the_holdout():
    data = texts_of([f"text {number},{'ab'[number % 2]}" for number in range(20)] * 3)
    train, val = ({tuple(ids) for ids, _ in data[split]} for split in ("train", "val"))
    assert val and not train & val and len(train | val) == 20


@pytest.mark.parametrize(
    ("row", "message"),
    [("y,NA", "line 3"), ('"y,a', "line 3"), ("y, z,a", "line 3"), ("y,A", "'A', 'a'")],
)
def test_a_faulty_row_of_texts_is_named(row, message):
    with pytest.raises(tl.UserError, match=message):
        texts_of(["x,a", row, "z,b"])


def read_study(folder):
    study = optuna.load_study(study_name="study", storage=f"sqlite:///{folder}/study.db")
    return [(t.state.name, t.params, t.intermediate_values, t.value) for t in study.trials]


@pytest.mark.slow
@pytest.mark.system
def test_the_optuna_study_prunes_and_goes_on_in_the_trial_that_was_killed():
    statuses, output, _ = fork(run_example, "optuna_study.py", "whole")
    assert statuses == [0], output
    whole = read_study("whole")
    pruned = [number for number, trial in enumerate(whole) if trial[0] == "PRUNED"]
    assert len(whole) == 10 and pruned and summary(f"whole/trial-{pruned[0]}")["step"] < 78

    assert fork(run_example, "optuna_study.py", "killed", 78 + 30)[0] == [9]  # 78 steps a trial.
    assert [trial[0] for trial in read_study("killed")] == ["COMPLETE", "RUNNING"]
    statuses, output, _ = fork(run_example, "optuna_study.py", "killed")
    assert statuses == [0] and "trial 0:" not in output and read_study("killed") == whole
    assert "Resuming at step 26" in Path("killed/trial-1/train.log").read_text()
    assert_equal(weights("killed/trial-1"), weights("whole/trial-1"))
