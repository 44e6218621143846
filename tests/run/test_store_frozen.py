"""`checkpoint.store_frozen`, and best weights that take no copy of a frozen base."""

import io
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.support import (
    FSDP,
    ROOT,
    assert_equal,
    history,
    main,
    summary,
    train,
    train_forked,
    weights,
)
from trainlib.checkpoint import writer
from trainlib.cli.main import main as command
from trainlib.loop.model_state import ModelState

pytestmark = pytest.mark.slow

OPTIONS = f"--recipe {ROOT}/tests/run/variants/frozen_base.py --eval.every 4"
OPTIONS += " --train.epochs 1 --checkpoint.every 3 --eval.metric age --eval.goal min"
LEAN = "--checkpoint.store_frozen false"


def write_base(seed=0):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh())
    torch.save(base.state_dict(), "base.pt")
    return base


@pytest.fixture(autouse=True)
def base(fresh_start):
    return write_base()


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


def loaded(folder, which):
    return tl.load_run(folder, weights=which).state_dict()


def assert_same_results(a, b):
    assert history(a) == history(b)
    for which in ("best", "last"):
        assert_equal(loaded(a, which), loaded(b, which))
    for folder in (a, b):
        assert_equal(torch.load(f"{folder}/export/weights.pt"), loaded(a, "best"))


@pytest.mark.parametrize(
    ("more", "processes", "environment"),
    [("--train.ema_decay 0.9", 1, {}), ("", 2, FSDP)],
    ids=["EMA", "FSDP"],
)
def test_a_run_holds_what_it_trained_and_resumes_to_the_same_results(more, processes, environment):
    launch = {"processes": processes, **environment}
    train_forked("whole", OPTIONS, more, **launch)
    train_forked("run", OPTIONS, more, LEAN, fault="SIGKILL step 8", **launch)
    assert "The resume is checked" in train_forked("run", OPTIONS, more, LEAN, **launch)[1]
    assert size_of("run") < 300_000 and size_of("whole") > 4_000_000
    assert weights("run").keys() == {"1.weight", "1.bias"}
    assert_same_results("run", "whole")


def test_eval_predict_init_from_inspect_and_replay_work_without_the_base():
    train("run", OPTIONS, LEAN)
    scores = main("--mode eval --output_dir run")["metrics"]
    assert scores["val/loss"] == summary("run")["best"]["metrics"]["val/loss"]
    main("--mode predict --output_dir run")
    assert len(Path("run/predictions-val.jsonl").read_text().splitlines()) == 37
    train("next", OPTIONS, "--init_from run --eval.at_start")
    assert history("next")[0]["val/loss"] == summary("run")["metrics"]["val/loss"]
    for arguments in (["inspect", "run"], ["replay", "run", "--step", "11"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            command(arguments)


@pytest.mark.parametrize("options", ["", LEAN])
def test_a_weight_that_thaws_after_the_best_validation_is_stored_and_the_best_stay(options, base):
    train_forked("whole", OPTIONS, options, THAW_AT=4)
    train_forked("run", OPTIONS, options, fault="SIGKILL step 8", THAW_AT=4)
    train_forked("run", OPTIONS, options, THAW_AT=4)
    assert summary("run")["best"]["step"] == 4
    assert_equal(loaded("whole", "best")["0.2.weight"], base[2].weight)
    assert not weights("whole")["0.2.weight"].equal(base[2].weight)
    assert_same_results("run", "whole")


def test_what_init_from_has_changed_or_no_build_repeats_is_stored():
    torch.save({"0.0.weight": torch.ones(512, 6)} | {"1.bias": torch.ones(3)}, "start.pt")
    train("run", OPTIONS, LEAN, "--init_from start.pt --model.repeats false")
    Path("start.pt").unlink()
    assert weights("run").keys() == {"0.0.weight", "0.0.bias", "1.weight", "1.bias"}
    assert_equal(loaded("run", "last")["0.0.weight"], torch.ones(512, 6))


def test_a_changed_base_stops_everything_with_its_name():
    train_forked("run", OPTIONS, LEAN, fault="SIGTERM step 5")
    write_base(seed=1)
    for use in (
        lambda: train("run", OPTIONS, LEAN),
        lambda: main("--mode eval --output_dir run"),
        lambda: tl.load_run("run"),
        lambda: train("next", OPTIONS, "--init_from run"),
    ):
        with pytest.raises(tl.UserError, match=r"the base my-base has other values now, in 0\.0"):
            use()
    write_base()
    assert summary(train("run", OPTIONS))["status"] == "finished"


@pytest.mark.parametrize("options", ["", LEAN])
def test_neither_the_best_weights_nor_the_export_copy_the_base(options, monkeypatch):
    copied = []
    to = torch.Tensor.to

    def spy(tensor, *arguments, **keywords):
        if keywords.get("copy"):
            copied.append(tensor.nbytes)
        return to(tensor, *arguments, **keywords)

    monkeypatch.setattr(torch.Tensor, "to", spy)
    monkeypatch.setattr(writer.Writer, "copy", lambda _, name, key, tensor: tensor.clone())
    train("run", OPTIONS, options)
    assert 0 < max(copied) < 2**16


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 128, 128), requires_grad=False)


def test_a_slice_of_a_frozen_weight_is_copied_only_if_it_is_written_to():
    model = Experts()
    with ModelState(model) as snapshot:
        view = model.weight.transpose(1, 2)[1]
        assert (torch.ones(128) @ view).sum() == 128**2 and type(deepcopy(view)) is torch.Tensor
        torch.save(view, file := io.BytesIO())
        assert snapshot._tensors[id(model.weight)].backup is None
        view.zero_()
        snapshot.restore()
    assert model.weight.min() == 1 and torch.load(io.BytesIO(file.getvalue())).min() == 1


def test_a_watched_view_formats_and_copies_as_a_plain_tensor_does():
    model = Experts()
    with ModelState(model):
        assert f"{model.weight[0, 0, 0]:.1f}" == "1.0"
        assert type(deepcopy(nn.Parameter(model.weight.detach()))) is nn.Parameter


def test_weights_that_the_optimizer_freezes_are_left_out_and_load_in_a_wider_type():
    rules = "rules: [{match: '0.0', freeze: true}, {match: '0.2', freeze: true}]"
    Path("rule.yaml").write_text(f"optimizer: {{paramwise_options: {{{rules}}}}}")
    train("run", OPTIONS, LEAN, "--model.freezes false", "--config", Path("rule.yaml"))
    assert weights("run").keys() == {"1.weight", "1.bias"}
    wider = tl.load_run("run").double()
    assert len(tl.load_weights(wider, "run").loaded) == 6


def test_a_lost_file_of_the_best_weights_is_made_up_for_by_a_checkpoint(base):
    train_forked("run", OPTIONS, THAW_AT=7, LOSE_BEST=1)
    assert_equal(loaded("run", "best")["0.2.weight"], base[2].weight)
