import inspect
import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import datasets
import pytest
import torch
from torch import nn

import trainlib as tl
from recipes import anticipation, depth, frame_order, images, language, navigation
from recipes.navigation import grid_cells
from tests.support import ROOT, column, main, summary, train, weights, write_recipe
from trainlib.config.fields import show, walk
from trainlib.loop.hooks import EVENTS


def page(name):
    return (ROOT / name).read_text()


def settings_table():
    rows = ["| Key | Default | Free | Meaning |", "|---|---|---|---|"]
    for key, value, rules in walk(tl.Config()):
        rows.append(
            f"| `{key}` | `{show(value)}` | {'yes' * rules.get('free', 0)} | {rules['help']} |"
        )
    return "\n".join(rows).replace("<config or recipe name>", "&lt;config or recipe name&gt;")


def test_the_readmes_recipe_learns():
    Path("my.py").write_text(re.search(r"```python\n(.*?)```", page("README.md"), re.S)[1])
    main(re.search(r"train.py (--recipe my.py.*)", page("README.md"))[1])
    assert summary("runs/my")["metrics"]["val/loss"] < 0.35  # A tenth of the targets' variance.


def test_the_config_reference_matches_the_dataclasses():
    assert settings_table() in page("docs/config.md")


def test_every_public_name_event_and_recipe_setting_is_documented():
    expected = {"api": tl.__all__, "recipes": EVENTS}
    for recipe in (images, depth, navigation, grid_cells, frame_order, anticipation, language):
        loss = getattr(recipe, "compute_loss", None) or recipe.compute_joint_loss
        functions = recipe.build_data, recipe.build_model, loss
        names = {name for function in functions for name in inspect.signature(function).parameters}
        given = {"info", "run_mode", "model", "batch", "paths"}
        given |= {"features"} if recipe is grid_cells else set()
        name = "video" if recipe in (frame_order, anticipation) else recipe.__name__.split(".")[1]
        expected.setdefault(name, set()).update(names - given)
    for name, words in expected.items():
        assert [
            word for word in words if not re.search(rf"[`.]{word}`", page(f"docs/{name}.md"))
        ] == []


def test_links_lead_somewhere():
    for file in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        prose = re.sub(r"```.*?```", "", file.read_text(), flags=re.S)
        for target, anchor in re.findall(r'(?:\]\(|src=")([^)#":]*)#?([^)":]*)[)"]', prose):
            path = file.parent / target if target else file
            assert path.exists(), (file.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert not anchor or anchor in anchors, (file.name, anchor)


def example(name, start):
    (code,) = [c for c in re.findall(r"```\w+\n(.*?)```", page(name), re.S) if c.startswith(start)]
    return code


@pytest.mark.slow
def test_the_examples_of_generated_and_streamed_data_train():
    simulate = "simulate = lambda n: {'x': torch.randn(n, 6), 'y': torch.randint(3, (n,))}\n"
    train("generated", write_recipe(simulate + example("docs/recipes.md", "def build_data()")))
    assert summary("generated")["step"] == 300
    datasets.Dataset.from_dict({"x": [[0.0] * 6] * 40, "y": [1] * 40}).to_parquet("a.parquet")
    recipe = write_recipe("import datasets\n" + example("docs/scaling.md", "def build_data"))
    assert (
        summary(train("streamed", recipe, "--data.files *.parquet --train.max_steps 2"))["step"]
        == 2
    )


@pytest.mark.slow
def test_the_example_of_training_and_loading_from_python():
    code = example("docs/tools.md", "import train")
    code = code.replace('["--', f'["--recipe", "{ROOT}/recipes/blank.py", "--')
    exec(code, names := {})
    assert names["summary"]["status"] == "finished" and not names["model"].training


def test_the_example_of_helpers_learns_and_saves():
    names = {}
    exec(example("docs/library.md", "import"), names)
    assert names["metrics"]["loss"] < 0.05 and tl.find_checkpoint("checkpoint")


def test_the_example_of_a_plain_loop_resumes_exactly(capsys):
    def launch(steps=None):
        def criterion(*pair):
            if next(calls) == steps:
                raise KeyboardInterrupt
            return nn.functional.mse_loss(*pair)

        torch.manual_seed(0)
        calls, model = count(), nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
        data = torch.utils.data.TensorDataset(torch.randn(20, 3), torch.randn(20, 1))
        optimizer = torch.optim.Adam(model.parameters())
        names = {"tl": tl, "model": model, "criterion": criterion, "optimizer": optimizer}
        names["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        names["dataloader"] = torch.utils.data.DataLoader(data, 2, shuffle=True)
        with suppress(KeyboardInterrupt):
            exec(example("docs/library.md", "sums ="), names)
        return model[1].weight.tolist(), capsys.readouterr().out.splitlines()[-1]

    whole = launch()
    shutil.rmtree("checkpoints")
    assert launch(26) != whole == launch()


PACKED_TAGGER = """
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
del on_epoch_before, on_epoch_after, predict, loss_per_micro_batch
def build_data():
    tokens = [torch.randint(1, 5, (2 + n,)) for n in range(40)]
    return {"train": [(each, each * (len(each) > 20)) for each in tokens]}
def build_model(): return nn.ModuleList([nn.Embedding(5, 4), nn.GRU(4, 5)])
def compute_loss(model, batch):
    packed = pack_padded_sequence(model[0](batch[0]), batch[0].count_nonzero(1), True, False)
    logits = pad_packed_sequence(model[1](packed)[0], True)[0]
    return nn.functional.cross_entropy(logits.mT, batch[1])
"""


def test_a_packed_rnn_on_the_examples_padded_batches_must_count_its_tokens():
    code = PACKED_TAGGER + example("docs/recipes.md", "def build_collate")
    options = "--train.micro_batch_size 8 --train.max_steps 1"
    with pytest.raises(tl.UserError, match="count_items"):
        train("run", write_recipe(code), options)
    code += "def count_items(batch): return batch[0].count_nonzero()"
    assert summary(train("run", write_recipe(code), options))["status"] == "finished"


def test_the_examples_of_own_fields_and_of_parameter_groups():
    names = {"tl": tl, "dataclass": dataclass}
    exec(example("docs/config.md", "@dataclass"), names)
    Path("a.yaml").write_text(example("docs/optimization.md", "optimizer:\n"))
    cfg = tl.parse_config(names["MyConfig"], argv=["--config", "a.yaml", "--plots", "2"])
    backbone = nn.ModuleDict({"conv1": nn.Linear(1, 1), "conv2": nn.Linear(1, 1)})
    model = nn.ModuleDict({"backbone": backbone, "head": nn.Linear(1, 1)})
    rates = [group["lr"] for group in tl.build_optimizer(model, **cfg.optimizer).param_groups]
    assert cfg.plots == 2 and rates == [1e-4, 1e-3] and not backbone.conv1.weight.requires_grad


def test_the_example_of_predicting_uses_the_training_mean():
    table = """
from torch.utils.data import TensorDataset
def read_table(path): return torch.full((4, 1), float(path)), torch.zeros(4)
def build_model(): return nn.Linear(1, 1, bias=False)
def compute_loss(model, batch): return model(batch[0]).mean()
del on_epoch_before, on_epoch_after
"""
    recipe = write_recipe(table + example("docs/recipes.md", "def build_data(info"))
    weight = weights(train("run", recipe, "--data.path 3"))["weight"].item()
    main("--mode predict --output_dir run --data.path 5 --eval.split new")
    row = json.loads(Path("run/predictions-new.jsonl").read_text().splitlines()[0])
    assert row == {"value": [2 * weight]}


PAIRS = """
from torch.nn import functional as F
del compute_loss, on_epoch_before, on_epoch_after
def build_data():
    x = torch.randn(80, 4)
    return {"train": torch.utils.data.TensorDataset(x, x.roll(1, 1))}
def build_model():
    model = nn.Module()
    model.student, model.teacher = nn.Linear(4, 4), nn.Linear(4, 4)
    model.register_buffer("centre", torch.zeros(4))
    return model
"""


def test_the_example_of_a_centre_trains():
    train("dino", write_recipe(PAIRS + example("docs/contrastive.md", "def compute_loss")))
    assert weights("dino")["centre"].abs().min() > 0


def test_the_example_of_logging_from_a_hook():
    train("run", write_recipe(example("docs/metrics.md", "def on_step_after")))
    assert list(column("run", "weights/norm")) == [10, 20, 30]


@pytest.mark.slow
def test_the_example_of_a_detector_validates_with_no_loss():
    detector = """
from torchvision.models import detection
del on_epoch_before, on_epoch_after, predict
def build_data():
    target = {"boxes": torch.tensor([[2.0, 2, 20, 20]]), "labels": torch.tensor([1])}
    return dict.fromkeys(["train", "val"], [(torch.rand(3, 32, 32), target) for _ in range(2)])
def build_collate(split): return lambda samples: [list(each) for each in zip(*samples)]
def build_model():
    backbone = nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    return detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors)
SEEN = []
def on_eval_step_after(outputs): SEEN.extend(each["boxes"] for each in outputs["found"])
def on_eval_after(metrics): metrics["images"] = len(SEEN)
"""
    recipe = write_recipe(detector + example("docs/metrics.md", "def compute_loss"))
    train("run", recipe, "--eval.metric images --eval.goal max --train.epochs 1")
    assert summary("run")["metrics"] == {"val/images": 2}


@pytest.mark.slow
def test_dcrs_own_settings_train():
    Path("dcr.yaml").write_text(example("docs/video.md", "# dcr.yaml"))
    smaller = "--model.width 16 --model.layers 1 --data.videos 3 --train.num_workers 0"
    main("--config dcr.yaml --train.epochs 6", smaller)
    assert "val/recall5" in summary("runs/dcr")["metrics"]
