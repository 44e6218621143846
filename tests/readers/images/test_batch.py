"""A batch travels as uint8, and is a dict with floats to whoever reads it."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.data._utils.pin_memory import pin_memory

from recipes.images import build_collate, build_model, compute_loss
from tests.recipes.images.photos import class_folders, everything, load
from tests.support import main, summary
from trainlib.data.nested import copy_nest, map_nest
from trainlib.data.workers import _ToBePinned
from trainlib.readers.images.batch import Batch, Pixels

PIXELS = torch.tensor([0, 51, 255, 102], dtype=torch.uint8).view(2, 1, 2, 1)
FLOATS = torch.tensor([0, 0.2, 1, 0.4]).view(2, 1, 1, 2)


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch["image"],
        lambda batch: batch.get("image"),
        lambda batch: batch.pop("image"),
        lambda batch: batch.setdefault("image"),
        lambda batch: dict(batch)["image"],
        lambda batch: {**batch}["image"],
        lambda batch: (batch | {})["image"],
        lambda batch: batch.copy()["image"],
        lambda batch: copy.deepcopy(batch)["image"],
        lambda batch: copy_nest(batch)["image"],
        lambda batch: next(iter(batch.values())),
        lambda batch: next(iter(batch.items()))[1],
    ],
)
def test_every_way_to_read_a_dict_gives_floats(read):
    assert torch.equal(read(Batch(image=Pixels(PIXELS), file=["a", "b"])), FLOATS)


def test_a_change_in_place_stays():
    batch = Batch(image=Pixels(PIXELS))
    batch["image"].mul_(2)
    assert torch.equal(batch["image"], 2 * FLOATS)


@pytest.mark.parametrize("mix", [{}, {"mixup": 1.0}, {"cutmix": 1.0}])
def test_no_float_image_is_sent_pinned_or_moved_on_the_way_to_a_gpu(mix, monkeypatch):
    batch = build_collate("train")(everything(load(class_folders("photos"), **mix)["train"]))
    expected, handled = copy.copy(batch)["image"], []

    def note(leaf):
        handled.extend([leaf] * torch.is_tensor(leaf))
        return leaf

    monkeypatch.setattr(torch.Tensor, "pin_memory", note)
    arrived = map_nest(note, pin_memory(pickle.loads(pickle.dumps(_ToBePinned(batch)))))
    assert {tensor.dtype for tensor in handled if tensor.ndim == 4} == {torch.uint8}
    assert torch.equal(arrived["image"], expected) and arrived.has_labels
    last_two = map_nest(lambda leaf: leaf[-2:] if torch.is_tensor(leaf) else leaf, batch)
    assert torch.equal(last_two["image"], expected[-2:])


@pytest.mark.slow
def test_the_loss_compiles_once_and_into_one_graph():
    images, counter = load(class_folders("photos"), mixup=1.0)["train"], CompileCounter()
    model = build_model(images.info, "train", width=2)
    compiled = torch.compile(compute_loss, backend=counter, fullgraph=True, dynamic=False)
    for start in range(3):
        compiled(model, images.__getitems__([start, start + 4]))
    assert counter.frame_count == 1


OWN_RECIPE = """
import torch
from recipes.images import build_collate, build_data, compute_metrics, describe, predict

def build_model(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
def compute_loss(model, batch):
    assert batch["image"].dtype == torch.float32 and 0.5 < batch["image"].max() <= 1
    return torch.nn.functional.cross_entropy(model(batch["image"]), batch["target"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("more", ["", "def build_collate(split): return dict"])
def test_a_recipe_with_its_own_model_and_loss_learns_from_our_data(more):
    Path("own.py").write_text(OWN_RECIPE + more)
    options = "--optimizer.lr 0.05 --train.epochs 10 --eval.every 10 --output_dir run"
    main(f"--recipe own.py --data.path {class_folders('photos')}", options)
    assert summary("run")["metrics"]["val/macro_f1"] == 1


@pytest.mark.slow
def test_a_loss_that_alters_the_images_does_not_change_the_imported_predictions():
    Path("dark.py").write_text("""
from recipes import images
from recipes.images import *
del analyze
def compute_loss(model, batch):
    return images.compute_loss(model, {**batch, "image": batch["image"] * model.training})
""")
    class_folders("photos/train"), class_folders("photos/val")
    main(
        "--recipe dark.py --data.path photos --model.width 4 --train.epochs 30 --output_dir run",
        "--eval.every null --checkpoint.every null",
    )
    scores = summary("run")["metrics"]
    assert scores["val/accuracy"] <= 0.5 and scores["val/macro_f1"] == 1
