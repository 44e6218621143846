"""Image classification, from a folder of photos to predictions."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainlib import UserError
from trainlib.readers.images.batch import ClassNames
from trainlib.readers.images.dataset import Images
from trainlib.readers.images.splits import read_images

from .augment import Augment
from .models import small_net, timm_net

Batch = dict[str, Any]
SAMPLE = Path(__file__).parent / "sample"


def build_data(
    info: dict[str, Any],
    run_mode: str,
    path: str | None = None,  # Default: the bundled sample of Fashion-MNIST.
    size: int | tuple[int, int] | None = None,  # Default: their own up to 64 pixels, or else 64.
    holdout: float | None = None,  # With no val split, the share of train to validate on: 0.1.
    split_folders: bool | None = None,  # Whether train/ is a split. Default: by what it holds.
    label_column: str | None = None,
    class_names: list[str] | None = None,  # For labels that are the numbers 0, 1, ...
    skip_bad: bool = False,
    balance: bool = False,  # Draw each class equally often.
    crop: float = 1.0,  # The smallest share of the area that a random crop keeps.
    shift: int = 0,  # Pad by this many pixels, and crop back at random.
    flip: bool = False,
    erase: float = 0.0,  # The chance that a random box is erased.
    mixup: float = 0.0,  # The alpha of its Beta distribution, such as 0.2.
    cutmix: float = 0.0,  # Likewise, such as 1.
    policy: str | None = None,  # randaugment, trivialaugment, ..., or timm's rand-m9-mstd0.5.
    cache: bool = False,  # Keep resized images on the disk, and decode no photo twice.
    eval_crop: float | str | None = None,  # Score the middle 0.875, or as this timm model does.
) -> dict[str, Images]:
    """In modes eval and predict, `info` comes with the weights, and no training data is needed."""
    is_training = run_mode == "train"
    augment = Augment(crop, shift, flip, erase, mixup, cutmix, policy) if is_training else None
    data = read_images(
        path or str(SAMPLE),
        run_mode,
        info,
        size=size,
        holdout=holdout,
        split_folders=split_folders,
        label_column=label_column,
        class_names=class_names,
        skip_bad=skip_bad,
        cache=cache,
        eval_crop=eval_crop,
    )
    if is_training:
        train = data["train"]
        train.augment = augment
        if balance:
            train.sample_weights = 1 / train.labels.bincount()[train.labels].double()
    return data


def describe(data: dict[str, Images]) -> dict[str, Any]:
    """The class names, the size and the channels: stored with the weights."""
    return data["train"].info


def build_collate(split: str) -> Callable[[Batch], Batch]:
    return _keep_whole


def _keep_whole(batch: Batch) -> Batch:
    return batch  # The dataset has made the whole batch already.


def build_model(
    info: dict[str, Any],
    run_mode: str,
    name: str = "small",  # Or any timm model.
    pretrained: bool = True,  # For timm's.
    width: int = 32,  # For the small net.
    dropout: float = 0.0,
    freeze_statistics: bool = False,  # Keep BatchNorm's pretrained ones: good for few photos.
    mirror: bool = False,  # Outside training, average over the image and its mirror image.
    activation: Literal["relu", "gelu"] = "relu",  # For the small net.
) -> nn.Module:
    classes, size = len(info["classes"]), info["size"]
    if not 0 <= dropout < 1:
        raise UserError(f"model.dropout must be at least 0 and below 1, not {dropout}.")
    if name == "small":
        model = small_net(info["channels"], classes, size, width, dropout, activation=activation)
    else:  # In the other modes the run's own weights follow, so nothing is downloaded.
        download = pretrained and run_mode == "train"
        model = timm_net(name, classes, size, dropout, pretrained=download)
    model.freeze_statistics, model.mirror = freeze_statistics, mirror
    if model.channels_last:
        model.to(memory_format=torch.channels_last)
    return model


def compute_loss(model: nn.Module, batch: Batch, label_smoothing: float = 0.0) -> dict[str, Tensor]:
    if not 0 <= label_smoothing < 1:
        raise UserError("loss.label_smoothing must be at least 0 and below 1.")
    may_lack_labels = not model.training and not getattr(batch, "has_labels", False)
    if may_lack_labels and batch["label"].min() < 0:
        raise UserError("This split has no labels to score against. Use --mode predict.")
    logits = model(batch["image"])
    loss = nn.functional.cross_entropy(logits, batch["target"], label_smoothing=label_smoothing)
    if batch["target"].ndim == 2:  # Mixed images: a guess is as right as its share of the mix.
        return {"loss": loss, "accuracy": batch["target"].gather(1, logits.argmax(1, True)).mean()}
    hits = (logits.topk(min(5, logits.shape[1])).indices == batch["label"][:, None]).float()
    result = {"loss": loss, "accuracy": hits[:, 0].mean(), "top5": hits.sum(1).mean()}
    if not model.training:
        result["class_logits"] = logits  # For `predict`.
    return result


def predict(
    model: nn.Module,
    batch: Batch,
    info: dict[str, Any],
    run_mode: str,
    outputs: dict[str, Any] | None = None,  # In validation, what compute_loss has returned.
) -> dict[str, Any]:
    logits = (outputs or {}).get("class_logits")
    if logits is None:
        logits = model(batch["image"])
    confidence, guesses = logits.float().softmax(1).max(1)

    def named(ids: Tensor) -> ClassNames | list[str]:
        names = ClassNames(ids, info["classes"])
        return names.tolist() if outputs is None else names  # Validation lists them at its end.

    predictions = {"file": batch["file"], "class": named(guesses), "confidence": confidence}
    if run_mode != "predict":
        predictions["label"] = named(batch["label"])
    return predictions


def compute_metrics(means: dict[str, float], outputs: dict[str, Any]) -> dict[str, float]:
    """Macro F1, over the classes that occur among the labels or the predictions."""
    labels, guesses = outputs["label"], outputs["class"]
    hits = Counter(label for label, guess in zip(labels, guesses, strict=True) if label == guess)
    mentions = Counter(labels) + Counter(guesses)
    return {"macro_f1": sum(2 * hits[name] / n for name, n in mentions.items()) / len(mentions)}


def analyze(
    model: nn.Module, data: dict[str, Images], folder: Path, max_eval_samples: int | None = None
) -> None:
    from trainlib.readers.images.figures import draw_figures  # matplotlib is slow to import.

    splits = (data[name] for name in ("val", "test", "train") if name in data)
    labelled = next(split for split in splits if split.labels.min() >= 0)
    draw_figures(model, labelled, folder, max_eval_samples)
