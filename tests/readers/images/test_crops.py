from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import trainlib as tl
from tests.recipes.images.photos import class_folders, everything, load
from tests.support import ROOT

SIZES = [(500, 375), (333, 500), (131, 97), (1100, 1000)]


def imagenet():
    """Returns the validation photos, in the dataset's order."""
    class_folders("photos/train", 1, ["n01", "n02"], size=(90, 80))
    photos = []
    for number, size in enumerate(SIZES):
        file = f"photos/val/n01/{number}.JPEG"
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (*size[::-1], 3), np.uint8)
        Image.fromarray(noise).save(file, "JPEG")
        photos.append(Image.open(file))
    return photos


@pytest.mark.parametrize(
    ("size", "scaled", "cache"), [(224, 256, False), (224, 256, True), (56, 64, False)]
)
def test_a_share_gives_torchvisions_pixels(size, scaled, cache):
    usual = [transforms.Resize(scaled), transforms.CenterCrop(size), transforms.ToTensor()]
    expected = torch.stack([transforms.Compose(usual)(photo) for photo in imagenet()])
    data = load("photos", size=size, eval_crop=0.875, cache=cache)
    assert everything(data["val"])["image"].equal(expected)
    uncut = load("photos", size=size, cache=cache)
    assert everything(data["train"])["image"].equal(everything(uncut["train"])["image"])


@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "convnext_tiny.fb_in22k_ft_in1k_384"])
def test_a_models_name_gives_timms_pixels(name):
    own = timm.models.get_pretrained_cfg(name).to_dict() | {"input_size": (3, 96, 96)}
    config = timm.data.resolve_data_config(pretrained_cfg=own) | {"mean": (0,) * 3, "std": (1,) * 3}
    expected = torch.stack([timm.data.create_transform(**config)(photo) for photo in imagenet()])
    assert everything(load("photos", size=96, eval_crop=name)["val"])["image"].equal(expected)


@pytest.mark.parametrize("setting", [0.0, 87.5, "resnett50", "resnet50.nope"])
def test_another_crop_is_refused(setting):
    with pytest.raises(tl.UserError, match="data.eval_crop must be"):
        load(class_folders("photos"), eval_crop=setting)


def test_the_imagenet_config_has_di_engines_rates():
    cfg = tl.parse_config(tl.Config, argv=["--config", str(ROOT / "configs/imagenet.yaml")])
    optimizer = tl.build_optimizer(torch.nn.Linear(1, 1), **cfg.optimizer)
    scheduler = tl.build_scheduler(optimizer, total_steps=200, steps_per_epoch=1, **cfg.scheduler)
    for epoch in range(cfg.train.epochs):
        expected = 1e-4 if epoch <= 3 else 0.01 * 0.1 ** (epoch // 30)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, rel=1e-9, abs=0)
        optimizer.step(), scheduler.step()
