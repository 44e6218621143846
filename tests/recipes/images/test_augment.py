import random

import numpy as np
import pytest
import torch

import trainlib as tl
from recipes.images.augment import Augment
from tests.recipes.images.photos import class_folders, content, load
from trainlib.readers.images.batch import Pixels

IMAGE = torch.arange(1, 61, dtype=torch.uint8).view(1, 4, 5, 3)


def outcomes(augment):
    return {image.numpy().tobytes() for image in augment.batch(IMAGE.repeat(300, 1, 1, 1))}


def test_shift_gives_every_window_of_the_padded_image_and_flip_the_mirror():
    padded = np.pad(IMAGE[0].numpy(), ((1, 1), (1, 1), (0, 0)))
    assert outcomes(Augment(shift=1)) == {
        padded[y : y + 4, x : x + 5].tobytes() for y in range(3) for x in range(3)
    }
    assert outcomes(Augment(flip=True)) == {
        IMAGE.numpy().tobytes(),
        IMAGE.numpy()[:, :, ::-1].tobytes(),
    }


def test_erasing_hits_that_share_of_images_with_one_box():
    changed = (
        Augment(erase=0.25).batch(torch.zeros(1000, 20, 20, 3, dtype=torch.uint8)).any(3).bool()
    )
    areas = changed.sum((1, 2))
    assert torch.equal(areas, changed.any(1).sum(1) * changed.any(2).sum(1))
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.04) and areas.max() < 0.37 * 400


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_a_mixed_images_target_is_its_share_of_each_class(kind):
    random.seed(0)
    labels = torch.arange(30) % 3
    pixels = 255 * torch.eye(3).byte()[labels, None, None].expand(-1, 6, 8, -1)  # Red, green, blue
    shares, targets = Augment(**{kind: 1.0}).draw_mix((6, 8), labels, 3)
    mixed = Pixels(pixels, pixels.roll(1, 0), shares).as_floats()
    torch.testing.assert_close(targets, mixed.mean((2, 3)))
    assert (targets.max(1).values < 0.9).sum() > 10
    assert (len(mixed.unique()) == 2) == (kind == "cutmix")


def test_a_crop_keeps_at_least_its_share_and_at_least_a_pixel():
    random.seed(0)
    pixels = np.stack(np.mgrid[:200, :200].astype(np.uint8)[[0, 1, 1]], 2)
    crops = [Augment(crop=0.4).one_image(pixels, (100, 100)) for _ in range(100)]
    shares = [int(np.ptp(crop[..., 0])) * int(np.ptp(crop[..., 1])) / 200**2 for crop in crops]
    assert 0.37 < min(shares) < 0.45 and max(shares) > 0.85
    thread = np.full((1, 50, 1), 7, np.uint8)
    assert all((Augment(crop=0.01).one_image(thread, (9, 4)) == 7).all() for _ in range(50))


@pytest.mark.parametrize("policy", ["TrivialAugment", "rand-m9-mstd0.5"])
def test_a_policy_changes_training_images_only(policy):
    random.seed(0)
    plain, changed = content(load(class_folders("photos"))), content(load("photos", policy=policy))
    assert changed["val"] == plain["val"] and changed["train"] != plain["train"]


@pytest.mark.parametrize("policy", ["randaugmnet", "rand-q9"])
def test_a_wrong_policy_is_named(policy):
    with pytest.raises(tl.UserError, match=f"data.policy .*{policy}"):
        Augment(policy=policy)


def test_balancing_draws_the_classes_equally_often(accelerator):
    class_folders("photos", 40, ["a"]), class_folders("photos", 3, ["b"])
    images = load("photos", balance=True)["train"]
    loader = tl.build_loader(
        images, accelerator, batch_size=99, weights=images.sample_weights, collate_fn=dict
    )
    labels = torch.cat([next(iter(loader)).micro_batches[0].data["label"] for _ in range(20)])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.06)
