"""Eval, predict, inspect and compare beside a live run, beside each other, and without rights."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.support import (
    ROOT,
    assert_same_run,
    column,
    fork,
    main,
    run_script,
    snapshot,
    summary,
    train,
    train_forked,
    wait_until,
    write_recipe,
)
from trainlib.checkpoint import store
from trainlib.cli.compare import compare
from trainlib.cli.inspect import inspect


@pytest.mark.slow
def test_readers_beside_a_run_that_prunes_get_the_figures_of_the_step_that_they_name():
    options = "--checkpoint.every 1 --checkpoint.keep 1 --eval.every 1 --train.epochs 6"
    seen = []
    with ThreadPoolExecutor(1) as pool:
        live = pool.submit(train_forked, "run", options, TOY_DELAY=0.01)
        wait_until(lambda: Path("run/best.safetensors").exists() and tl.find_checkpoint("run"))
        while not live.done():
            for choice in ("best", "last", "run"):
                seen.append(main("--mode eval --output_dir run --eval.weights", choice))
            assert inspect(Path("run"))
            if len(seen) == 3:
                compare([Path("run")], Path("curves.png"))
        live.result()
    losses = column("run", "val/loss")
    assert len({each["step"] for each in seen}) > 1
    assert all(each["metrics"]["val/loss"] == losses[each["step"]] for each in seen)
    assert_same_run("run", train("whole", options))


def test_a_checkpoint_that_is_pruned_while_it_is_read_gives_way_to_the_next(monkeypatch, caplog):
    model, mismatch = torch.nn.Linear(2, 2), store.mismatch
    tl.save_state("run/step-1", {"model": model})

    def prune_first(file, expected):
        if file.parent.name == "step-1" and file.exists():
            tl.save_state("run/step-2", {"model": model})
            store.prune(Path("run"), 1)
        return mismatch(file, expected)

    monkeypatch.setattr(store, "mismatch", prune_first)
    assert tl.find_checkpoint("run").name == "step-2" and "damaged" not in caplog.text


def test_weights_that_are_replaced_while_the_data_is_built_are_scored_as_they_were():
    code = "_build = build_data\ndef build_data(run_mode):\n"
    code += "    if run_mode == 'eval': __import__('shutil').rmtree('run/checkpoints')\n"
    train_forked("run", write_recipe(code + "    return _build()"), fault="SIGKILL train 31")
    main("--mode eval --output_dir run --eval.weights last")
    scored = json.loads(Path("run/eval-val.json").read_text())
    assert scored["step"] == 26 and scored["metrics"] == summary("run")["metrics"]
    assert scored["settings"] == {"eval.weights": "last"}


WAIT_FOR_THE_OTHER = """
def predict(model, batch):
    open(f"ready-{os.getpid()}", "w").close()
    while len([name for name in os.listdir() if name.startswith("ready-")]) < 2:
        time.sleep(0.01)
    return {"id": batch["id"]}
"""


def test_two_predictions_at_once_each_name_a_file_with_their_own_rows():
    train("run", recipe := write_recipe(WAIT_FOR_THE_OTHER))
    with ThreadPoolExecutor(2) as pool:
        options = {size: f"{recipe} --mode predict --data.val_size {size}" for size in (30, 50)}
        jobs = {size: pool.submit(train_forked, "run", each) for size, each in options.items()}
    for size, job in jobs.items():
        file = Path(job.result()[1].rpartition("written to ")[2].strip())
        assert len(file.read_text().splitlines()) == size


def read_only(*arguments):
    """Permissions would not stop root."""

    def refuse(event, details):
        is_write = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and os.path.relpath(str(details[0])).startswith("run"):
            raise OSError(30, "Read-only file system")

    sys.addaudithook(refuse)
    run_script(ROOT / "train.py", "--output_dir", "run", *arguments)


def test_a_read_only_run_is_scored_and_predicts_into_the_current_folder():
    before = snapshot(train("run"))
    statuses, output, _ = fork(read_only, "--mode", "eval")
    loss = summary("run")["best"]["metrics"]["val/loss"]
    assert statuses == [0] and f"val/loss {loss:.4f}" in output and "Read-only" in output

    Path("predictions-val.jsonl").write_text("mine")
    assert fork(read_only, "--mode", "predict")[0] == [0] and snapshot("run") == before
    assert len(Path("predictions-val-2.jsonl").read_text().splitlines()) == 37
    assert Path("predictions-val.jsonl").read_text() == "mine"
