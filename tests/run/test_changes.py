"""What hooks change is there again after a resume, or the resume stops."""

from pathlib import Path

import pytest
import torch

import trainlib as tl
from tests.plain import SGD, assert_trains_like, plain_loop, write
from tests.support import assert_equal, main, summary, train, train_forked, weights

VARIANTS = Path(__file__).with_name("variants")
STEERED = (VARIANTS / "steered.py").read_text()


def steered(at_epoch="pass", at_step="pass"):
    return STEERED.replace("pass  # at_epoch", at_epoch).replace("pass  # at_step", at_step)


def resumed(code, *options, step=6):
    train("whole", recipe := write(code), SGD)
    train("run", recipe, SGD, "--train.max_steps", str(step))
    return train("run", recipe, SGD, "--resume latest", *options)


def stopped(code, step=6):
    code += f"\ndef on_step_after(progress):\n    if progress.step == {step}: visit('step')"
    train("whole", recipe := write(code), SGD)
    train_forked("run", recipe, SGD, fault="SIGTERM step 1")
    return f"{recipe} {SGD}"


OF_THE_MODEL = [
    "model.penalty = 0.1",
    "model.options['gain'] = 2.0",
    "model.scale = torch.tensor(2.0)",
    "model.scale.mul_(2)",
    "model.mask.fill_(2)",
    "model.phase = Phase.LATE",
    "model.shifts = collections.defaultdict(float, b=0.5, a=0.1)",
]
OF_THE_REST = [
    "WEIGHT = 0.5",
    "RECENT.append(0.5)",
    "Rows.power = 2",
    "TRAIN.transform = TRAIN.mild",
    "TRAIN.order.reverse()",
    "TRAIN.offsets += 1",
]


@pytest.mark.parametrize("hook", ["at_epoch", "at_step"])
@pytest.mark.parametrize("change", OF_THE_MODEL + OF_THE_REST)
def test_a_change_outlasts_a_resume(change, hook):
    expected = plain_loop(code := steered(**{hook: change}))
    assert not torch.equal(expected[0].weight, plain_loop(steered())[0].weight)
    train("run", write(code), SGD, "--train.max_steps 6")
    train("run", write(code), SGD, "--resume latest")
    assert_equal(weights("run"), dict(expected.state_dict()))


@pytest.mark.slow
def test_they_do_on_two_processes_and_across_a_kill():
    code = steered("; ".join(OF_THE_REST), "; ".join(OF_THE_MODEL[:2]))
    assert_trains_like(plain_loop(code), code, atol=1e-4, rtol=1e-4)


def test_weights_are_scored_and_loaded_with_what_hooks_had_set_on_their_model():
    train("run", write(steered("; ".join(OF_THE_MODEL))), SGD, "--optimizer.lr 1e-3")
    for choice, expected in (("last", summary("run")), ("best", summary("run")["best"])):
        scored = main("--mode eval --output_dir run --eval.weights", choice)
        assert scored["metrics"] == expected["metrics"]
    model = tl.load_run("run", weights="last")
    assert (model.penalty, model.scale, model.mask) == (0.1, 4, 2)


def test_a_model_with_carried_state_and_a_large_cache_resumes_exactly():
    code = (VARIANTS / "carried_state.py").read_text()
    assert_equal(weights(resumed(code)), dict(plain_loop(code).state_dict()))
    loaded = tl.load_run("run", weights="last")
    assert loaded.calls == 12 and loaded.memory.hidden is None


def test_sample_weights_that_a_step_sets_for_the_next_epoch_leave_this_one_as_it_began():
    code = steered(at_step="TRAIN.sample_weights[:40] = 0")
    code += "TRAIN.sample_weights = torch.ones(56)"
    assert_equal(weights(resumed(code, step=3)), weights("whole"))


def test_a_teacher_that_each_launch_makes_and_each_step_moves_goes_on():
    code = """
import copy
TEACHER = None

def on_run_before(model):
    global TEACHER
    TEACHER = copy.deepcopy(model).requires_grad_(False)

@torch.no_grad()
def on_step_after(model):
    for old, new in zip(TEACHER.parameters(), model.parameters()):
        old.lerp_(new, 0.1)

def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1] + (TEACHER or model)(batch[0]))
"""
    assert_equal(weights(resumed(code)), weights("whole"))


def test_what_a_hook_sets_at_each_launch_is_not_set_twice_and_later_changes_win():
    code = steered("model.penalty = 0.1") + (
        "def on_run_before(model, progress):\n"
        "    model.options['gain'] *= 2\n"
        "    model.penalty = 0.01\n"
        "    if progress.step == 0: model.scale = torch.tensor(0.5)"
    )
    assert_equal(weights(resumed(code)), weights("whole"))


@pytest.mark.slow
def test_an_object_that_no_checkpoint_holds_stops_the_resume_until_a_hook_sets_it_again():
    options = stopped(code := steered("TRAIN.transform = lambda x: 2 * x"))
    with pytest.raises(tl.UserError, match=r"dataset\.transform.*on_run_before.*--resume latest"):
        train("run", options)
    cure = "def on_run_before(progress):\n    if progress.epoch: TRAIN.transform = lambda x: 2 * x"
    assert_equal(
        weights(train("run", write(code + cure), SGD, "--resume latest")), weights("whole")
    )


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "step"), [("step", 6), ("epoch", 8)])
def test_an_object_that_a_hook_sets_again_in_time_stops_nothing(hook, step):
    code = steered() + f"def on_{hook}_before(progress):\n"
    code += "    TRAIN.transform = lambda x, by=progress.epoch + 1: by * x\n"
    code += "on_run_before = on_step_before" if hook == "step" else ""
    assert_equal(weights(train("run", stopped(code, step))), weights("whole"))


def test_weights_are_not_scored_in_a_model_that_lacks_a_hooks_replacement():
    train("run", write(steered("model[1] = nn.ReLU()")), SGD)
    with pytest.raises(tl.UserError, match=r"set model\.1 .*build_model"):
        main("--mode eval --output_dir run --eval.weights last")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [("nn.init.zeros_(model[2].bias)", "2.bias"), ("tl.scale_lr(optimizer, 0.5)", "the lr")],
)
def test_a_launch_hook_that_would_change_a_resumed_run_again_stops_it(change, named):
    options = stopped(f"def on_run_before(model, optimizer): {change}")
    with pytest.raises(tl.UserError, match=f"changed {named}.*progress.step is 0"):
        train("run", options)


@pytest.mark.parametrize("owner", ["model.noise", "NOISE"])
def test_a_generator_of_the_model_or_the_loss_is_moved_on_by_training_alone(owner):
    code = f"""
NOISE = torch.Generator().manual_seed(1)

class Net(nn.Linear):
    def __init__(self):
        super().__init__(8, 1)
        self.noise = torch.Generator().manual_seed(2)

layers = Net

def compute_loss(model, batch):
    x = batch[0] + torch.stack([torch.rand(8, generator={owner}) for _ in batch[0]])
    return nn.functional.mse_loss(model(x), batch[1])
"""
    expected = dict(plain_loop(code).state_dict())
    torch.testing.assert_close(weights(resumed(code, "--train.micro_batch_size 8")), expected)
