"""Action anticipation: name an action from the frames before it begins.

After DCR (Xu et al. 2022). A sample's "frames" (T, D) are the observed ones, then those of the gap,
and then the action's own. The model redraws the hidden frames, and classifies what it has drawn.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError

from .curriculum import Curriculum
from .data import Segments
from .data import build_data as build_data
from .network import Anticipator

Batch = dict[str, Any]


def describe(data: dict[str, Segments]) -> dict[str, Any]:
    """The clip's shape, the classes with their counts, and the number of training samples."""
    return data["train"].info


def build_model(
    info: dict[str, Any],
    width: int = 64,  # These three must be those of the frame_order run that `init_from` names.
    layers: int = 3,
    heads: int = 4,
    dropout: float = 0.0,
    curriculum: bool = True,  # Without it, the gap is always hidden.
) -> Anticipator:
    if min(width, layers, heads) < 1 or width % heads or not 0 <= dropout < 1:
        raise UserError("model needs sizes above 0, heads that divide width, and 0 <= dropout < 1.")
    course = Curriculum(info["samples"], info["gap"]) if curriculum else None
    return Anticipator(info, width, layers, heads, dropout, course)


def compute_loss(
    model: Anticipator,
    batch: Batch,
    info: dict[str, Any],
    classification: float = 0.5,  # The action's weight. A verb and a noun each get half of it.
    label_smoothing: float = 0.2,
    balance: float = 1.0,  # A class's weight is its count to minus this power.
) -> dict[str, Tensor]:
    if not 0 <= label_smoothing < 1:
        raise UserError("loss.label_smoothing must be at least 0 and below 1.")
    frames, course = batch["frames"], model.curriculum if model.training else None
    visible = model.visible(len(frames), course.shown(batch["index"]) if course else None)
    redrawn, logits = model(frames, visible)
    errors = (redrawn.float() - frames).square().mean(2)  # (B, T)

    terms = {"reconstruction": ((errors * ~visible).sum(1) / (~visible).sum(1)).mean()}
    for name, classifier in model.classifiers.items():
        losses = weighted_cross_entropy(
            logits[name], batch[name], classifier.counts, label_smoothing, balance
        )
        terms[name] = (classification if name == "action" else classification / 2) * losses.mean()
    result = {"loss": torch.stack(list(terms.values())).sum(), **terms}
    result |= top_k(logits["action"], batch["action"])
    if course:  # The curriculum reads "index" and "error" after the step.
        result["easiness"] = course.easiness[batch["index"]].mean()
        result["index"] = batch["index"]
        result["error"] = error_ahead(errors.detach(), visible, min(4, info["action"]))
    if not model.training:
        commonest = model.classifiers["action"].counts.expand_as(logits["action"])
        result |= top_k(commonest, batch["action"], "commonest_")
        for name in logits.keys() - {"action"}:
            result |= top_k(logits[name], batch[name], f"{name}_")
    return result


def weighted_cross_entropy(
    logits: Tensor, labels: Tensor, counts: Tensor, smoothing: float, balance: float
) -> Tensor:
    """(B,). The weights average 1 over the training set. A class that is not in it has no loss."""
    weights = counts**-balance
    weights = weights * counts.sum() / (weights * counts).sum()
    known = labels.clamp(max=len(counts) - 1)
    losses = F.cross_entropy(logits, known, reduction="none", label_smoothing=smoothing)
    return losses * weights[known] * (labels == known)


def error_ahead(errors: Tensor, visible: Tensor, distance: int) -> Tensor:
    """(B, T) -> (B,): each sample's error so many frames after its last visible one."""
    last = (visible * torch.arange(visible.shape[1], device=visible.device)).amax(1, keepdim=True)
    return errors.gather(1, last + distance)[:, 0]


def top_k(logits: Tensor, labels: Tensor, prefix: str = "") -> dict[str, Tensor]:
    hits = (_best_five(logits) == labels[:, None]).float()
    return {f"{prefix}top1": hits[:, 0].mean(), f"{prefix}top5": hits.sum(1).mean()}


def _best_five(logits: Tensor) -> Tensor:
    return logits.argsort(descending=True, stable=True)[:, :5]


def predict(model: Anticipator, batch: Batch, info: dict[str, Any], run_mode: str) -> Batch:
    logits = model(batch["frames"], model.visible(len(batch["frames"])))[1]
    if run_mode != "predict":  # For compute_metrics.
        return {"label": batch["action"], "best": _best_five(logits["action"])}
    rows = {"video": batch["video"], "start": batch["start"]}
    for name, scores in logits.items():
        classes = info["classes"][name]
        rows[name] = [[classes[i] for i in best] for best in _best_five(scores).tolist()]
    return rows | {"confidence": logits["action"].float().softmax(1).amax(1)}


def compute_metrics(means: dict[str, float], outputs: dict[str, Tensor]) -> dict[str, float]:
    """The top-5 recall of each action that occurs, averaged over those actions."""
    labels, best = outputs["label"], outputs["best"]
    found = (best == labels[:, None]).any(1).float()
    recalls = labels.bincount(found) / labels.bincount()
    return {"recall5": recalls.nanmean().item()}


@torch.no_grad()
def analyze(model: Anticipator, data: dict[str, Segments], folder: Path) -> None:
    from .figures import draw_sample  # matplotlib is slow to import.

    split = data.get("val", data["train"])
    sample = split[len(split) // 2]
    frames = sample["frames"][None].to(model.position_codes.device)
    redrawn, logits = model(frames, model.visible(1))
    easiness = model.curriculum.easiness.cpu() if model.curriculum else None
    chances = logits["action"][0].softmax(0).cpu()
    draw_sample(
        sample, redrawn[0].cpu(), chances, easiness, split.info, folder / "anticipation.png"
    )
