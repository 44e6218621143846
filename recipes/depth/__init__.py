"""Self-supervised depth, from video, stereo pairs or both. See docs/depth.md.

After Monodepth2 (Godard et al. 2019) and FeatDepth (Shu et al. 2020). A depth is right if it lets
one view be redrawn from another. True depth is used only to score.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from trainlib import UserError, sum_losses

from . import losses
from .data import Views
from .data import build_data as build_data
from .geometry import project, rigid_motion, sample
from .metrics import median_scaled, score
from .networks import Autoencoder, DepthModel, DepthNet, PoseNet

Batch = dict[str, Any]


def describe(data: dict[str, Views]) -> dict[str, Any]:
    return {"video": data["train"].video, "stereo": data["train"].stereo}


def build_model(
    info: dict[str, Any],
    run_mode: str,
    encoder: str = "small",  # Or a timm model with a feature pyramid, such as resnet18.
    pretrained: bool = True,  # For timm's.
    width: int = 16,
    scales: int = 2,
    min_depth: float = 0.1,  # An untrained net predicts about ten times this.
    max_depth: float = 100.0,
    features: int = 8,  # Channels for the feature-metric loss. 0 turns it off.
) -> DepthModel:
    if not 0 < min_depth < max_depth or min(width, scales) < 1 or features < 0:
        raise UserError(
            "model needs 0 < min_depth < max_depth, width and scales above 0, and features >= 0."
        )
    pretrained = pretrained and run_mode == "train"  # In other modes, the run's weights follow.
    return DepthModel(
        DepthNet(encoder, pretrained, width, scales, min_depth, max_depth),
        PoseNet(width) if info["video"] else None,
        Autoencoder(features) if features else None,
    )


def source_views(model: DepthModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """The other views (B, S, 3, H, W), and the motions (B, S, 3, 4) into their cameras."""
    views, motions = [], []
    if model.pose is not None and "neighbours" in batch:
        views.append(batch["neighbours"])
        motions.append(model.pose(batch["whole"][:, 0], batch["whole"][:, 1:]))
    if "partner" in batch:  # Its camera is `baseline` to the right, so points move to the left.
        views.append(batch["partner"][:, None])
        motions.append(F.pad(-batch["baseline"][:, None, None], (3, 2)))
    return torch.cat(views, 1), rigid_motion(torch.cat(motions, 1).float())


def compute_loss(
    model: DepthModel,
    batch: Batch,
    info: dict[str, Any],
    smoothness: float = 1e-3,
    automask: bool = True,
    feature_metric: float = 0.1,
    discriminative: float = 1e-3,
    convergent: float = 1e-3,
    median_scaling: bool | None = None,  # For the scores. Default: unless stereo gives the scale.
) -> dict[str, Tensor]:
    image = batch["image"]
    sources, motions = source_views(model, batch)
    disparities = model.depth(batch["input"])  # Inverse depths (B, 1, h, w), finest first.
    unmoved = losses.photometric_error(sources, image[:, None]) if automask else None

    photometric, smooth, grids = [], [], []
    for scale, disparity in enumerate(disparities):
        depth = 1 / F.interpolate(disparity, image.shape[-2:], mode="bilinear")
        grids.append(project(depth, batch["camera"], motions))
        errors = losses.photometric_error(sample(sources, grids[-1]), image[:, None])
        photometric.append(losses.least_error(errors, unmoved) / len(disparities))
        roughness = losses.smoothness(disparity, image) / 2**scale
        smooth.append(smoothness * roughness / len(disparities))
    terms: dict[str, Any] = {"photometric": photometric, "smooth": smooth}

    if model.autoencoder is not None:
        features, redrawn = model.autoencoder(image)
        with torch.no_grad():  # Features that could learn from the matching would become flat.
            theirs = model.autoencoder.encode(sources.flatten(0, 1)).unflatten(0, (len(image), -1))
        mismatch = (sample(theirs, grids[0]) - features.detach()[:, None]).abs().mean(2)
        terms["feature_metric"] = feature_metric * losses.least_error(mismatch)
        terms["reconstruction"] = (redrawn - image).abs()
        terms["discriminative"] = discriminative * losses.discriminative(features, image)
        terms["convergent"] = convergent * losses.convergent(features)

    named = sum_losses(terms)
    if model.training or "depth" not in batch:
        return named
    scaled = not info["stereo"] if median_scaling is None else median_scaling
    return {"loss": named["loss"], **score(disparities[0], batch["depth"], median_scaling=scaled)}


def predict(model: DepthModel, batch: Batch) -> dict[str, Any]:
    return {"file": batch["file"], "depth": 1 / model.depth(batch["image"])[0][:, 0]}


@torch.no_grad()
def analyze(model: DepthModel, data: dict[str, Views], folder: Path, info: dict[str, Any]) -> None:
    from .figures import draw_depths  # matplotlib is slow to import.

    val, device, rows = data["val"], next(model.parameters()).device, []
    for index in torch.linspace(0, len(val) - 1, min(len(val), 5)).long().tolist():
        view = val[index]
        depth = 1 / model.depth(view["image"][None].to(device))[0][0, 0].cpu()
        if (truth := view.get("depth")) is not None and not info["stereo"]:
            depth = F.interpolate(depth[None, None], truth.shape, mode="bilinear")[0, 0]
            depth = median_scaled(depth, truth)
        rows.append((view["image"], depth, truth))
    draw_depths(rows, folder / "depth.png")
