"""`train.main(argv)`: what it returns, and many calls in one process."""

import json
import logging
import random
import runpy
import signal
import sys
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch

import trainlib as tl
from tests.support import (
    BASE,
    ROOT,
    assert_same_run,
    on_processes,
    summary,
    train_forked,
    weights,
    words,
    write_recipe,
)
from trainlib.distributed import launcher, processes

SHORT = "--train.epochs 1"


def call(folder, *arguments):
    """Unlike `support.main`, it resets nothing."""
    main = runpy.run_path(str(ROOT / "train.py"))["main"]
    return main([*BASE, *words("--output_dir", folder, SHORT, *arguments)])


def test_it_returns_the_summary_also_of_a_run_that_had_finished():
    first = call("run")
    assert first == summary("run") and (first["status"], first["step"]) == ("finished", 13)
    assert call("run") == first


def test_modes_eval_and_predict_return_what_they_wrote():
    trained = call("run")
    scored, predicted = call("run", "--mode eval"), call("run", "--mode predict")
    assert json.loads(Path(scored.pop("file")).read_text()) == scored
    assert scored["metrics"] == trained["best"]["metrics"]
    assert len(Path(predicted["file"]).read_text().splitlines()) == 37


@pytest.mark.slow
def test_on_two_processes_each_gets_the_summary_of_each_run():
    assert on_processes(2, two_runs) == [[summary("a"), summary("b")]] * 2


def two_runs():
    return [call("a"), call("b", "--seed 1")]


def process_state():
    logger = logging.getLogger("trainlib")
    return (
        [signal.getsignal(number) for number in processes.STOP_SIGNALS],
        (list(logger.handlers), logger.level, logger.propagate),
        (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()),
        (torch.get_default_dtype(), random.getstate(), torch.get_rng_state().tolist()),
        {thread for thread in threading.enumerate() if type(thread).__name__ != "TMonitor"},
        (psutil.Process().num_fds(), psutil.Process().children()),
    )


@pytest.mark.slow
def test_runs_of_all_sorts_leave_nothing_and_the_next_has_the_weights_of_a_new_process():
    train_forked("fresh", SHORT)
    call("first", "--train.num_workers 1")  # Libraries open some files for good as they load.
    before = process_state()
    call("a", "--train.deterministic --train.threads 2 --train.precision bf16 --log.level debug")
    call("b", write_recipe("torch.set_default_dtype(torch.float64)"))
    with pytest.raises(ZeroDivisionError):
        call("c", write_recipe("def on_step_after(): 1 / 0"), "--train.num_workers 1")
    with pytest.raises(tl.UserError, match="fp16 is not supported"):
        call("d", "--train.precision fp16 --train.deterministic")
    with pytest.raises(tl.Interrupted):
        call("e", write_recipe("def on_step_after(): os.kill(os.getpid(), signal.SIGINT)"))
    call("last")
    assert process_state() == before
    assert_same_run("last", "fresh")
    assert Path("last/train.log").read_text().count("status ") == 1


def test_an_edited_recipe_is_read_again_with_its_parts_and_its_neighbours():
    Path("net").mkdir()
    code = "from .part import A\nfrom beside import B\nplain = build_model\n"
    code += "def build_model(info): return plain(info, width=A + B + {})\n"
    for a, b, c in ((1, 2, 3), (10, 20, 4)):
        Path("net/part.py").write_text(f"A = {a}")
        Path("beside.py").write_text(f"B = {b}")
        recipe = write_recipe(code.format(c), "net/__init__.py")
        call(f"run{a}", recipe)
        assert len(weights(f"run{a}")["0.weight"]) == a + b + c


def test_a_module_that_the_caller_imported_stays_the_callers(monkeypatch):
    Path("notes.py").write_text("steps = []")
    monkeypatch.syspath_prepend(Path.cwd())
    import notes

    recipe = write_recipe(
        "import notes\ndef on_run_after(progress): notes.steps += [progress.step]"
    )
    call("a", recipe), call("b", recipe)
    assert sys.modules.pop("notes") is notes and notes.steps == [13, 13]


def test_the_time_limit_counts_from_the_call(monkeypatch):
    monkeypatch.setattr(launcher, "STARTED", launcher.STARTED - 7200)
    assert call("run", "--train.time_limit 1h")["status"] == "finished"


def test_the_weights_are_freed_also_after_an_error(monkeypatch):
    seen = weakref.WeakSet()
    monkeypatch.setattr(torch, "seen", seen, raising=False)
    code = "def on_run_before(model): torch.seen.add(model)\n"
    call("a", write_recipe(code))
    assert not seen
    with pytest.raises(ZeroDivisionError):
        call("b", write_recipe(code + "def on_step_after(): 1 / 0"))
    call("c")
    assert not seen


@pytest.mark.slow
def test_every_run_is_compiled_however_many_came_before():
    code = "def compute_loss(model, batch):\n    compiled = float(torch.compiler.is_compiling())\n"
    code += "    return {'loss': model(batch['x']).mean(), 'compiled': torch.tensor(compiled)}"
    torch.compiler.reset()  # Other tests compile outside any run.
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (3, 4):
            options = f"--train.compile eager --model.width {width} --train.max_steps 1"
            call(f"run{width}", write_recipe(code), options)
            assert tl.read_history(f"run{width}")[0]["train/compiled"] == 1
