import json
import shutil
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from PIL import Image

import trainlib as tl
from recipes.images import analyze, build_model, compute_loss, compute_metrics, predict
from tests.recipes.files import without_figures
from tests.recipes.images.photos import COLOURS, class_folders, load, photo
from tests.support import (
    ROOT,
    assert_equal,
    assert_same_run,
    fork,
    main,
    run_script,
    summary,
    weights,
)

INFO = {"classes": list("abcdefg"), "size": [32, 32], "channels": 1}


@pytest.mark.slow
def test_the_quick_start_learns_in_a_fraction_of_its_time():
    """.ci/wheel runs it in full, and checks its accuracy."""
    main("--train.epochs 1 --model.width 8")
    assert summary("runs/default")["metrics"]["val/accuracy"] >= 0.7


@pytest.mark.slow
def test_from_photos_to_predictions_with_a_copied_recipe_and_the_run_folder_alone():
    shutil.copytree(ROOT / "recipes/images", "copied", ignore=shutil.ignore_patterns("sample"))
    classes = {"bus": "bus", "test_tube": "$5 <é>", "train": "train"}
    class_folders("photos", 10)
    Path("photos/test_tube").rename("photos/$5 <é>")
    main("--recipe copied --data.path photos --output_dir run --train.epochs 25 --eval.every 5")
    assert summary("run")["metrics"]["val/macro_f1"] == 1
    for name in ("confusion", "mistakes"):
        assert Image.open(f"run/analysis/step-00000025/{name}.png").width > 500
    main("--mode eval --output_dir run --eval.weights last")
    assert json.loads(Path("run/eval-val.json").read_text())["metrics"] == summary("run")["metrics"]

    shutil.rmtree("photos"), shutil.move("run", "moved")
    for name, colour in COLOURS.items():
        photo(f"new/2024/{name}.png" if name == "bus" else f"new/{name}.png", colour, (40, 30))
    main("--mode predict --output_dir moved --data.path new")
    rows = [
        json.loads(line) for line in Path("moved/predictions-val.jsonl").read_text().splitlines()
    ]
    assert {Path(row["file"]).stem: row["class"] for row in rows} == classes
    assert all(
        list(row) == ["file", "class", "confidence"] and 1 / 3 < row["confidence"] <= 1
        for row in rows
    )
    shutil.rmtree("new/2024")
    with pytest.raises(tl.UserError, match="no label"):
        main("--mode eval --output_dir moved --data.path new")


@pytest.mark.slow
def test_all_augmentation_is_the_same_with_workers_and_on_two_processes():
    options = " ".join(
        [
            without_figures("recipes/images"),
            f"--data.path {class_folders('photos', 6)} --data.size 72 --data.crop 0.5",
            "--data.shift 2 --data.erase 0.5 --data.mixup 1 --data.cutmix 1 --data.balance true",
            "--model.width 2 --train.batch_size 8 --train.micro_batch_size 4 --train.epochs 2",
            "--optimizer.type SGD",
        ]
    )
    main(options, "--output_dir alone")
    main(options, "--output_dir helped --train.num_workers 2")
    assert_same_run("helped", "alone")
    statuses, output, _ = fork(
        run_script, ROOT / "train.py", *options.split(), "--output_dir", "two", processes=2
    )
    assert statuses == [0, 0], output
    torch.testing.assert_close(weights("two")["head.weight"], weights("alone")["head.weight"])


@pytest.mark.slow
def test_validation_makes_one_forward_pass_for_each_batch():
    options = f"--data.path {class_folders('photos')} --output_dir run --train.epochs 1"
    main(without_figures("recipes/images"), options)
    sizes = []

    def count(module, arguments):
        if type(module).__name__ == "Classifier":
            sizes.append(len(arguments[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        main("--mode eval --output_dir run --eval.batch_size 2")
    assert sizes == [2, 1] and "macro_f1" in Path("run/eval-val.json").read_text()


def test_predict_alone_gives_lists_of_names_and_a_loss_without_labels_is_refused():
    model, labels = torch.nn.Identity().eval(), torch.tensor([2, 0])
    batch = {"image": torch.eye(7)[[1, 0]], "label": labels, "target": labels, "file": ["x", "y"]}
    found = predict(model, batch, INFO, "eval")
    assert (found["class"], found["label"]) == (["b", "a"], ["c", "a"])
    with pytest.raises(tl.UserError, match="no labels to score against"):
        compute_loss(model, batch | {"label": torch.tensor([-1, -1])})


def test_the_metrics_on_a_hand_worked_case():
    logits = torch.tensor([[7.0, 6, 5, 4, 3, 2, 1]]).repeat(4, 1)
    labels = torch.tensor([0, 1, 4, 5])
    result = compute_loss(torch.nn.Identity(), {"image": logits, "label": labels, "target": labels})
    assert (result["accuracy"], result["top5"]) == (0.25, 0.75)
    # a: precision 1, recall 1/2. b: precision 1/3, recall 1. c: never predicted.
    metrics = compute_metrics({}, {"label": list("aabc"), "class": list("abbb")})
    assert metrics["macro_f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


@pytest.mark.parametrize(
    ("name", "mean"), [("resnet18", 0.485), ("test_vit", 0.5), ("repvgg_a0", 0.485)]
)
def test_a_timm_model_brings_its_normalisation_and_takes_grey_images(name, mean):
    model = build_model(INFO, "train", name, pretrained=False)
    model(torch.rand(2, 1, 32, 32)).sum().backward()
    assert model.mean[0].item() == pytest.approx(mean) and model(
        torch.rand(2, 1, 32, 32)
    ).shape == (2, 7)


def test_layer_decay_follows_a_timm_models_blocks():
    model = build_model(INFO, "predict", "test_vit")
    optimizer = tl.build_optimizer(
        model, type="AdamW", lr=1, paramwise_options={"layer_decay": 0.5}
    )
    found = {
        name: (g["lr"], g["weight_decay"])
        for g in optimizer.param_groups
        for name in g["param_names"]
    }
    assert found["head.weight"] == (1, 0.01) and found["backbone.blocks.5.mlp.fc1.weight"] == (
        0.5,
        0.01,
    )
    assert found["backbone.pos_embed"] == (0.5**7, 0)


def test_a_frozen_backbone_keeps_its_weights_and_statistics():
    freeze = "--optimizer.paramwise_options.rules", Path("[{match: backbone, freeze: true}]")
    main(
        without_figures("recipes/images"),
        f"--data.path {class_folders('photos')}",
        *freeze,
        "--train.epochs 2 --checkpoint.at_start --output_dir run",
    )
    first, last = weights("run/checkpoints/step-00000000"), weights("run")
    assert not torch.equal(first.pop("head.weight"), last.pop("head.weight"))
    assert_equal(first | {"head.bias": last["head.bias"]}, last)


def test_a_wrong_model_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(tl.UserError, match="Did you mean 'resnet18'"):
        build_model(INFO, "train", "resnett18")
    with pytest.raises(tl.UserError, match="Try --data.size 299"):
        build_model(INFO, "predict", "inception_v3")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(tl.UserError, match="pip install timm"):
        build_model(INFO, "train", "resnet18")


def test_mirror_makes_evaluation_symmetric_and_statistics_can_be_frozen_alone():
    model, images = (
        build_model(INFO, "train", mirror=True, freeze_statistics=True),
        torch.rand(2, 1, 32, 32),
    )
    model.on_run_before()
    assert not torch.allclose(model(images), model(images.flip(-1)))
    assert model.backbone[0][2].num_batches_tracked == 0
    assert_equal(model.eval()(images), model(images.flip(-1)))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_class_names_that_the_font_lacks_give_one_message(caplog):
    data = load(class_folders("photos", classes=["猫咪", "कुत्ता"]))
    caplog.clear()
    with matplotlib.rc_context({"font.family": "DejaVu Sans"}):
        analyze(build_model(data["val"].info, "train", width=1).eval(), data, Path())
    (record,) = caplog.records
    assert "font.family" in record.message
