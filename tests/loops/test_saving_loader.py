"""`resumable` with a folder: a custom loop saves, stops, resumes and checks itself."""

import logging
import os
import re
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import trainlib as tl
from tests.loops import shapes
from tests.support import ROOT, assert_equal, fork, on_processes, run_script

STEPS = range(1, 13)
EXACT = "The resume is checked: it has repeated the update after step"


class Killed(Exception):
    pass


def die_at(at, step):
    if step == at:
        raise Killed


def signal_at(number, at, step):
    if step == at and os.environ.get("RANK", "1") == "1":  # Only the last process gets it.
        os.kill(os.getpid(), number)


def unbroken(step):
    pass


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-*"))


def kill_and_resume_at_each_step(shape, leave_out):
    """Return what became of each resume, by the step of the kill."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("trainlib").addHandler(handler)
    whole = shape(f"whole-{leave_out}", unbroken)
    outcomes = {}
    for step in STEPS:
        folder = f"{leave_out}-{step}"
        with suppress(Killed):
            shape(folder, partial(die_at, step), leave_out, every=4)
        messages.clear()
        try:
            weights = shape(folder, unbroken, leave_out, every=4)
        except tl.UserError as error:
            assert "Some state is not saved" in str(error)
            outcomes[step] = "stopped"
            continue
        is_same = all(map(torch.equal, weights, whole))
        is_checked = any(EXACT in message for message in messages)
        outcomes[step] = ("checked " if is_checked else "") + ("same" if is_same else "differs")
    return outcomes


def try_all_pieces(shape):
    pieces = [None, *shapes.PIECES[shape]]
    return {piece: kill_and_resume_at_each_step(shape, piece) for piece in pieces}


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.system)])
@pytest.mark.parametrize("shape", shapes.PIECES)
def test_a_resume_is_exact_with_all_state_and_a_checked_one_stops_without_a_piece(shape, processes):
    outcomes = on_processes(processes, try_all_pieces, shape)[0]
    with_all_state = list(outcomes.pop(None).values())
    assert set(with_all_state) == {"same", "checked same"}
    assert with_all_state.count("checked same") >= 2
    for piece, by_step in outcomes.items():
        assert "stopped" in by_step.values(), piece
        assert "checked differs" not in by_step.values(), piece


@pytest.mark.system
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("shape", shapes.PIECES)
def test_a_real_kill_at_each_step_in_turn_changes_nothing(shape, processes):
    run = partial(shape, every=1)
    for step in STEPS:
        kill = partial(signal_at, signal.SIGKILL, step)
        assert -9 in fork(run, "killed", kill, processes=processes)[0]
    ends = [on_processes(processes, run, folder, unbroken) for folder in ("killed", "whole")]
    assert_equal(*ends)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "saved", "processes"), [(3, 3, 1), (6, 5, 1), (1, 1, 2)])
def test_sigterm_saves_and_exits_and_the_resume_is_checked(step, saved, processes):
    shape = shapes.truncated_backpropagation
    stop = partial(signal_at, signal.SIGTERM, step)
    statuses, output, _ = fork(shape, "run", stop, processes=processes)
    assert statuses == [143] * processes and saved_steps("run") == [saved], output
    assert f"Stopped by SIGTERM. Batch {saved} is saved" in output
    assert (
        "Some state is not saved" in fork(shape, "run", unbroken, "carried", processes=processes)[1]
    )
    _, output, weights = fork(shape, "run", unbroken, processes=processes)
    assert f"Resuming after batch {saved}" in output and f"{EXACT} {saved} exactly" in output
    assert_equal(weights, on_processes(processes, shape, "whole", unbroken))


def small_script(folder="run", lr=0.1, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, **options.pop("state", {})}
    if "cosine" in options:
        length = options.pop("cosine")
        state["scheduler"] = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length)
    data = DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True)

    def update(x):
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()

    return tl.resumable(data, folder=folder, state=state, **options), update, state


def with_validation_workers(where):
    loader, update, _ = small_script()
    validation = DataLoader(range(40), num_workers=1, persistent_workers=True)

    def signal_all_processes(place):
        if (place, loader.step) == where:
            workers = [child.pid for child in torch.multiprocessing.active_children()]
            if os.fork() == 0:  # torch's workers take a signal from their parent as a normal end.
                for pid in [os.getppid(), *workers]:
                    os.kill(pid, signal.SIGTERM)
                os._exit(0)
            time.sleep(1)

    for _ in range(loader.epoch, 2):
        for x in loader:
            update(x)
            signal_all_processes("training")
        for _ in validation:
            signal_all_processes("validation")


@pytest.mark.slow
@pytest.mark.parametrize(("where", "saved"), [(("training", 8), 8), (("validation", 12), 11)])
def test_sigterm_saves_although_it_kills_another_loaders_workers(where, saved):
    statuses, output, _ = fork(with_validation_workers, where)
    assert statuses == [143] and saved_steps("run") == [saved], output


def signalled_twice(first, second):
    loader, update, _ = small_script()
    for x in loader:
        update(x)
        for step in (first, second):
            signal_at(signal.SIGTERM, step, loader.step)
        print("finished", loader.step)


@pytest.mark.slow
@pytest.mark.parametrize("second", [2, 3])
def test_a_second_signal_skips_the_update_for_the_record(second):
    statuses, output, _ = fork(signalled_twice, 2, second)
    assert statuses == [143] and saved_steps("run") == [2] and "finished 3" not in output


@pytest.mark.slow
def test_the_folder_is_locked():
    small_script()
    assert "Another run is writing" in fork(small_script)[1]


def train_until(step, **options):
    loader, update, state = small_script(every=2, **options)
    for x in loader:
        update(x)
        if "scheduler" in state:
            state["scheduler"].step()
        if loader.step == step:
            return state


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"lr": 0.2, "cosine": 10}, "optimizer's lr was 0.1, and is now 0.2"),
        ({"cosine": 20}, "scheduler's T_max was 10, and is now 20"),
        ({"cosine": 10, "state": {"sums": {}}}, "'sums' is not in the checkpoint"),
    ],
)
def test_an_edit_that_loading_would_undo_stops_the_script(edit, message):
    train_until(4, cosine=10)
    with pytest.raises(tl.UserError, match=f"{message}.*exact=False"):
        small_script(**edit)


def test_with_exact_false_the_edited_settings_apply_and_the_position_stays():
    saved_lr = train_until(2, cosine=10, folder="other")["optimizer"].param_groups[0]["lr"]
    train_until(4, cosine=10)
    loader, _, state = small_script(lr=0.2, cosine=20, exact=False)
    next(iter(loader))
    assert (state["scheduler"].T_max, state["scheduler"].last_epoch) == (20, 2)
    assert state["optimizer"].param_groups[0]["lr"] == pytest.approx(2 * saved_lr)


def test_a_failed_check_changes_no_file_and_fails_again_until_exact_is_false(caplog):
    shape = partial(shapes.truncated_backpropagation, "run", leave_out="carried", every=2)
    with suppress(Killed):
        shape(partial(die_at, 4))
    files = {file: file.read_bytes() for file in Path("run").rglob("*.*")}
    for _ in range(2):
        with pytest.raises(tl.UserError, match=r"(?s)not saved.*`state`.*exact=False"):
            shape(unbroken)
        assert {file: file.read_bytes() for file in Path("run").rglob("*.*")} == files
    shape(unbroken, exact=False)
    assert "The resume is not exact" in caplog.text and saved_steps("run") == [6, 8, 10]


def test_plain_values_are_restored_in_place():
    def declare():
        return {
            "count": 0,
            "losses": [],
            "recent": deque(maxlen=2),
            "total": torch.zeros(2),
            "bins": np.zeros(2),
            "dropped": 1,
            "teacher": nn.Linear(1, 1),
        }

    values = declare()
    loader, update, _ = small_script(every=3, state={"values": values})
    for x in loader:
        update(x)
        values["count"] += 1
        values["losses"].append(loader.step)
        values["recent"].append(loader.step)
        values["total"] += 1
        values["bins"] += 2
        values.pop("dropped", None)

    restored = declare()
    aliases = dict(restored)
    small_script(state={"values": restored})
    assert restored["count"] == 3 and "dropped" not in restored
    assert aliases["losses"] == [1, 2, 3] and aliases["recent"] == deque([2, 3])
    assert aliases["total"].tolist() == [3, 3] and aliases["bins"].tolist() == [6, 6]
    assert_equal(aliases["teacher"].weight, values["teacher"].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"hidden": torch.zeros(2)}}, "'hidden' is a Tensor.*in a dict"),
        ({"state": {"values": {"file": sys.stdout}}}, r"values.*\['file'\].*cannot be saved"),
        ({"state": {"loader": {}}}, "saves a 'loader' itself"),
        ({"folder": None}, "both `folder` and `state`"),
        ({"every": 0}, "more than 0"),
        ({"every": "soon"}, "not an interval"),
    ],
)
def test_a_mistake_is_named_before_training(options, message):
    with pytest.raises(tl.UserError, match=message):
        small_script(**options)


def assert_exact_after_a_kill_at_each_step(script):
    whole = script("whole", None)
    for step in STEPS:
        with pytest.raises(Killed):
            script(f"run-{step}", step)
        assert_equal(script(f"run-{step}", None), whole)


def peek_evaluate_and_break(folder, kill_at):
    loader, update, state = small_script(folder, every=1, cosine=4)
    next(iter(loader))
    noise = torch.randn(4)
    for _ in range(loader.epoch, 3):
        state["scheduler"].step()  # The resume runs this line again.
        for index, x in enumerate(loader, loader.position):
            update(x + noise)
            die_at(kill_at, loader.step)
            if index == 3:
                break
        with torch.no_grad():
            assert len(list(loader)) == 6
    return state["model"].weight


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_peeks_evaluations_breaks_and_lines_before_the_loop_resume_exactly():
    assert_exact_after_a_kill_at_each_step(peek_evaluate_and_break)


def zip_decay_and_replace(folder, kill_at):
    torch.manual_seed(1)
    other = tl.resumable(DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True))
    nets = {"target": nn.Linear(4, 4)}
    loader, update, state = small_script(folder, every=1, state={"other": other, "nets": nets})
    for _ in range(loader.epoch, 2):
        state["optimizer"].param_groups[0]["lr"] *= 0.5
        for x, y in zip(loader, other, strict=False):
            update(x + nets["target"](y).detach())
            die_at(kill_at, loader.step)
        nets["target"] = deepcopy(state["model"])
    return state["model"].weight


def test_a_second_loader_a_rate_set_by_hand_and_a_replaced_module_resume_exactly():
    assert_exact_after_a_kill_at_each_step(zip_decay_and_replace)


def test_a_scheduler_that_is_not_declared_is_named_at_the_start(caplog):
    shapes.scheduler_after_optimizer("run", unbroken, "scheduler")
    assert "'optimizer' has a scheduler, which is not in `state`" in caplog.text


def one_optimizer_accumulates(folder, kill_at):
    head = nn.Linear(4, 4)
    nn.init.ones_(head.weight), nn.init.zeros_(head.bias)
    slow = torch.optim.SGD(head.parameters(), 0.01)
    loader, update, _ = small_script(folder, every=1, state={"head": head, "slow": slow})
    for x in loader:
        update(x)
        head(x).square().mean().backward()
        die_at(kill_at, loader.step)
        if loader.step % 3 == 0:
            slow.step()
            slow.zero_grad()
    return head.weight


def test_gradients_that_another_optimizer_has_yet_to_apply_are_saved():
    with pytest.raises(Killed):
        one_optimizer_accumulates("run", 3)
    assert_equal(one_optimizer_accumulates("run", None), one_optimizer_accumulates("whole", None))


def batches_of_this_process(seed_by_rank, prepare):
    accelerator = tl.build_accelerator()
    torch.manual_seed(accelerator.process_index if seed_by_rank else 0)
    data = DataLoader(range(16), batch_size=2, shuffle=True)
    return torch.cat(list(tl.resumable(accelerator.prepare(data) if prepare else data))).tolist()


def all_ways_to_divide():
    return [batches_of_this_process(*way) for way in [(False, False), (True, False), (False, True)]]


@pytest.mark.slow
def test_without_an_accelerator_each_process_gets_the_batches_that_the_script_gives_it():
    alike, seeded_by_rank, prepared = zip(*on_processes(2, all_ways_to_divide), strict=True)
    assert alike[0] == alike[1] and len(alike[0]) == 16
    assert seeded_by_rank[0] != seeded_by_rank[1] and len(seeded_by_rank[0]) == 16
    assert sorted(prepared[0] + prepared[1]) == list(range(16))


PLAIN_SCRIPT = """import os, sys, torch
torch.manual_seed(0)
epochs = 3
loader = torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4, shuffle=True)
model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
{lines}
    for x in loader:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        if sys.argv[1:] == [str(loader.step)]:
            os.kill(os.getpid(), 15)
print(model[1].weight.tolist())
"""


@pytest.mark.slow
def test_the_three_lines_of_the_readme_make_a_script_resume():
    diff = re.search(r"(?s)```diff\n(.*?)```", (ROOT / "README.md").read_text())[1]
    lines = re.findall(r"(?m)^\+(.*)", diff)
    assert len(lines) == 3
    Path("script.py").write_text(PLAIN_SCRIPT.format(lines="\n".join(lines)))
    whole = fork(run_script, "script.py")[1]
    assert fork(run_script, "script.py", "9")[0] == [143]
    resumed = fork(run_script, "script.py")[1]
    assert f"{EXACT} 9 exactly" in resumed and resumed.endswith(whole)
