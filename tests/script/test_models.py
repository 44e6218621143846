"""Models that write to themselves, change shape, derive their weights, or trouble DDP."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import trainlib as tl
from tests.plain import SGD, assert_trains_like, load, plain_loop, write
from tests.support import assert_equal, main, summary, train, train_forked, weights

pytestmark = pytest.mark.slow

VARIANTS = Path(__file__).with_name("variants")


def assert_the_best_weights_score_as_recorded(folder):
    main("--mode eval --output_dir", folder)
    scored = json.loads(Path(folder, "eval-val.json").read_text())["metrics"]
    assert scored == summary(folder)["best"]["metrics"]


QUANTISED = """
import warnings; warnings.simplefilter("ignore")
from torch.ao import quantization
def build_model():
    torch.manual_seed(0)
    model = nn.Sequential(quantization.QuantStub(), *layers(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())
"""
SCALED_BY_ITS_FIRST_BATCH = (VARIANTS / "scaled_by_first_batch.py").read_text()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("code", "on_two"),
    [(QUANTISED, False), (SCALED_BY_ITS_FIRST_BATCH, True)],  # Observers see a process's own half.
    ids=["observers", "first batch"],
)
def test_validation_teaches_the_model_nothing_and_buffers_that_changed_shape_load(code, on_two):
    assert_trains_like(plain_loop(code), code, f"{SGD} --eval.every 1", on_two=on_two)
    assert_the_best_weights_score_as_recorded("one")


@pytest.mark.filterwarnings("ignore")
def test_on_two_processes_observers_learn_nothing_from_validation_and_resume():
    options = f"{write(QUANTISED)} {SGD}"
    train_forked("often", options, "--eval.every 1", processes=2)
    train_forked("never", options, "--data.val false", processes=2, fault="SIGKILL step 7")
    train_forked("never", options, "--data.val false", processes=2)
    assert_equal(weights("often"), weights("never"))


GROWING_CACHE = (VARIANTS / "growing_cache.py").read_text()


def test_a_cache_that_ddp_must_ignore_may_grow_on_each_process():
    assert_trains_like(plain_loop(GROWING_CACHE), GROWING_CACHE)


LAZY = """
def layers():
    return nn.Sequential(nn.LazyLinear(16), nn.Tanh(), nn.LazyLinear(1))
"""


def test_lazy_layers_train_alike_with_and_without_validation():
    train("start", write(LAZY), "--data.val false --checkpoint.at_start --train.ema_decay 0.5")
    start = """
from safetensors.torch import load_file
def build_model():
    model = layers()
    model.load_state_dict(load_file("start/checkpoints/step-00000000/model.safetensors"))
    return model
"""
    assert_trains_like(plain_loop(start), LAZY)
    assert_equal(weights(train("alone", write(LAZY), SGD, "--data.val false")), weights("one"))
    unused = (
        "def build_model():\n    m = nn.Linear(8, 1)\n    m.spare = nn.LazyLinear(1)\n    return m"
    )
    with pytest.raises(tl.UserError, match="leaves these lazy: spare.weight"):
        train("run", write(unused))


MERGING = """
import loralib
def layers():
    return nn.Sequential(loralib.Linear(8, 16, r=2, lora_alpha=4), nn.Tanh(), nn.Linear(16, 1))

def export(model, folder):
    assert not any(module.training for module in model.modules())
    torch.save(model.state_dict(), folder / "weights.pt")
"""


def test_layers_that_merge_in_eval_mode_are_exported_as_they_are_saved():
    expected = plain_loop(MERGING)
    assert_trains_like(expected, MERGING, f"{SGD} --eval.every 1")
    assert_equal(weights("one"), dict(expected.state_dict()))
    assert_equal(dict(torch.load("one/export/weights.pt")), weights("one", "best"))
    assert_the_best_weights_score_as_recorded("one")


@pytest.mark.parametrize("kind", ["parametrizations.spectral_norm", "spectral_norm"])
def test_averaged_weights_get_spectral_norms_of_their_own(kind):
    code = f"""
def layers():
    return nn.Sequential(nn.utils.{kind}(nn.Linear(8, 16)), nn.Tanh(), nn.Linear(16, 1))
"""
    options = f"{write(code)} --optimizer.lr 0.1 --train.ema_decay 0.8 --eval.batch_size 8"
    train_forked("run", options, processes=2)
    train_forked("rest", options, "--resume run/checkpoints/step-00000006", processes=2)
    last = "run/checkpoints/step-00000012"
    assert_equal(weights("rest"), weights("run"))
    assert_equal(weights(last, "ema"), weights("run"))
    model = load(code).build_model().eval()
    model.load_state_dict(weights("run"))
    model(torch.ones(1, 8))
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=1e-4)
    assert_the_best_weights_score_as_recorded("run")

    expected = plain_loop(code, lambda model: torch.optim.AdamW(model.parameters(), 0.1))
    torch.testing.assert_close(weights(last), dict(expected.state_dict()), rtol=1e-3, atol=1e-4)


REENTRANT = """
from torch.utils.checkpoint import checkpoint
def compute_loss(model, batch):
    hidden = model[1](model[0](batch[0]))
    return nn.functional.mse_loss(checkpoint(model[2], hidden, use_reentrant=True), batch[1])
"""


@pytest.mark.parametrize("cure", ["find_unused_parameters false", "static_graph true"])
def test_reentrant_checkpointing_is_told_torchs_cures_and_they_work(cure):
    statuses, output = train_forked("two", write(REENTRANT), SGD, processes=2, succeeds=False)
    assert 0 not in statuses and f"--train.ddp.{cure}" in output
    options = f"{SGD} --train.ddp.{cure} --train.micro_batch_size 4"
    assert_trains_like(plain_loop(REENTRANT), REENTRANT, options)


SPARSE = """
def layers():
    names = ("all", "rare", "spare")
    return nn.ModuleDict({name: nn.Embedding(2, 1, sparse=True) for name in names})

def compute_loss(model, batch):
    x, y = batch
    loss = (model["all"]((x[:, 0] > 0).long()) - y).square().sum()
    if (rare := x[:, 1] > 1.5).any():
        loss = loss + (model["rare"]((x[rare, 0] > 0).long()) - y[rare]).square().sum()
    return loss / len(x)
"""


def test_sparse_embeddings_may_go_unused_on_one_process_or_on_all():
    expected = plain_loop(SPARSE, lambda model: torch.optim.SparseAdam(model.parameters(), 0.05))
    assert expected["rare"].weight.ne(load(SPARSE).build_model()["rare"].weight).any()
    assert_trains_like(expected, SPARSE, "--optimizer.type SparseAdam --optimizer.lr 0.05")


SLOPES = """
def compute_loss(model, batch, enable=True):
    with torch.set_grad_enabled(enable or torch.is_grad_enabled()):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope - x.detach().cos()).square().mean()
"""


def test_a_loss_that_needs_gradients_in_validation_is_told_how_and_that_works():
    with pytest.raises(tl.UserError, match=r"without gradients.*torch.enable_grad\(\)"):
        train("run", write(SLOPES), "--loss.enable false")
    assert_trains_like(plain_loop(SLOPES), SLOPES)


def test_the_average_covers_complex_parameters():
    model = nn.Linear(1, 1, bias=False, dtype=torch.complex64)
    model.weight.data.fill_(0)
    ema = tl.ModelEma(model, decay=0.75)
    ema.update()
    model.weight.data.fill_(7 + 14j)
    ema.update()
    assert ema.state_dict()["weight"].item() == pytest.approx(4 + 8j)


OWN_BOOKKEEPING = (VARIANTS / "own_bookkeeping.py").read_text()


def test_a_models_own_bookkeeping_trains_as_in_a_loop_with_no_validation_and_no_filler_pass():
    options = f"{write(OWN_BOOKKEEPING)} {SGD} --eval.every 2 --eval.batch_size 4"
    train_forked("run", options, processes=2)
    torch.testing.assert_close(weights("run"), dict(plain_loop(OWN_BOOKKEEPING).state_dict()))
