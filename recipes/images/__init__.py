"""Image classification, from a folder of photos to predictions. See docs/images.md."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainlib import UserError

from .batch import keep_whole
from .data import build_data as build_data
from .dataset import Images
from .models import small_net, timm_net
from .names import ClassNames
from .reading.pixels import fit

Batch = dict[str, Any]


def describe(data: dict[str, Images]) -> dict[str, Any]:
    """The class names, the size and the channels: stored with the weights."""
    return data["train"].info


def build_collate(split: str) -> Callable[[Batch], Batch]:
    return keep_whole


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
    classes = len(info["classes"])
    if not 0 <= dropout < 1:
        raise UserError(f"model.dropout must be at least 0 and below 1, not {dropout}.")
    if name == "small":
        model = small_net(
            info["channels"], classes, info["size"], width, dropout, activation=activation
        )
    else:  # In the other modes the run's own weights follow, so nothing is downloaded.
        model = timm_net(
            name, classes, info["size"], dropout, pretrained=pretrained and run_mode == "train"
        )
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


@torch.no_grad()
def analyze(
    model: nn.Module,
    data: dict[str, Images],
    folder: Path,
    info: dict[str, Any],
    max_eval_samples: int | None = None,
) -> None:
    from .figures import draw_confusion, draw_mistakes  # matplotlib is slow to import.

    splits = (data[name] for name in ("val", "test", "train") if name in data)
    val = next(split for split in splits if split.labels.min() >= 0)
    classes, device = info["classes"], next(model.parameters()).device
    labels = val.labels[:max_eval_samples]
    batches = (val.__getitems__(part.tolist()) for part in torch.arange(len(labels)).split(32))
    best = [model(batch["image"].to(device)).softmax(1).max(1) for batch in batches]
    confidence, guesses = (torch.cat(column).cpu() for column in zip(*best, strict=True))
    draw_confusion(labels.numpy(), guesses.numpy(), classes, folder / "confusion")
    order = confidence.argsort(descending=True, stable=True)
    worst = order[(guesses != labels)[order]][:18].tolist()
    mistakes = [
        (
            fit(val.picture(i), tuple(info["size"])),
            classes[val.labels[i]],
            classes[guesses[i]],
            confidence[i].item(),
        )
        for i in worst
    ]
    draw_mistakes(mistakes, folder / "mistakes")
