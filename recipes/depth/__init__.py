"""Self-supervised depth, from video, stereo pairs or both.

After Monodepth2 (Godard et al. 2019) and FeatDepth (Shu et al. 2020). A depth is right if it lets
one view be redrawn from another. True depth is used only to score.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import UserError, load_weights, sum_losses

from . import losses
from .data import build_data as build_data
from .geometry import camera_path, project, rigid_motion, sample
from .metrics import median_scaled, score, score_kitti, score_path
from .networks import Autoencoder, DepthModel, DepthNet, OrderedPoseNet, PoseNet
from .views import Views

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
    pose_encoder: str = "small",  # Or a timm model.
    pose_step: float = 0.005,  # The distance that a pose net's output of 1 stands for.
    mirror: bool = False,  # Flip post-processing, outside training.
    autoencoder_only: bool = False,  # The first of two stages.
    autoencoder_from: str | None = None,  # The second: that run's autoencoder, frozen.
) -> DepthModel:
    if not 0 < min_depth < max_depth or min(width, scales) < 1 or features < 0:
        raise UserError(
            "model needs 0 < min_depth < max_depth, width and scales above 0, and features >= 0."
        )
    if (autoencoder_only or autoencoder_from) and not features:
        raise UserError("model.features is 0, so there is no autoencoder to train or to load.")
    if autoencoder_only:
        return DepthModel(None, None, Autoencoder(features))

    is_training = run_mode == "train"  # In the other modes, the run's own weights follow.
    depth = DepthNet(encoder, pretrained and is_training, width, scales, min_depth, max_depth)
    pose: PoseNet | OrderedPoseNet | None = None
    if info["video"] and pose_encoder == "small":
        pose = PoseNet(width, pose_step)
    elif info["video"]:
        pose = OrderedPoseNet(pose_encoder, pretrained and is_training, pose_step)
    model = DepthModel(depth, pose, Autoencoder(features) if features else None)
    model.mirror, model.trains_autoencoder = mirror, not autoencoder_from
    if autoencoder_from and model.autoencoder is not None:
        model.autoencoder.requires_grad_(False)
        if is_training:
            load_weights(nn.ModuleDict({"autoencoder": model.autoencoder}), autoencoder_from)
    return model


def source_views(model: DepthModel, batch: Batch) -> tuple[Tensor, Tensor]:
    """The other views (B, S, 3, H, W), and the motions (B, S, 3, 4) into their cameras."""
    views, motions = [], []
    if model.pose is not None and "neighbours" in batch:
        views.append(batch["neighbours"])
        whole = batch["whole"]
        motions.append(model.poses(whole[:, 0], whole[:, 1:], batch.get("is_later")))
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
    curvature: float = 0.0,  # As smoothness, for second derivatives.
) -> dict[str, Tensor]:
    image = batch["image"]
    if model.depth is None:
        return sum_losses(_autoencoder_terms(model, image, discriminative, convergent)[1])
    sources, motions = source_views(model, batch)
    disparities = model.disparities(batch["input"])  # Inverse depths (B, 1, h, w), finest first.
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
    if curvature:
        bends = [losses.curvature(each, image) / 2**n for n, each in enumerate(disparities)]
        terms["curvature"] = [curvature * bend / len(bends) for bend in bends]

    if model.autoencoder is not None:
        features, own_terms = _autoencoder_terms(model, image, discriminative, convergent)
        with torch.no_grad():  # Features that could learn from the matching would become flat.
            theirs = model.autoencoder.encode(sources.flatten(0, 1)).unflatten(0, (len(image), -1))
        mismatch = (sample(theirs, grids[0]) - features.detach()[:, None]).abs().mean(2)
        terms["feature_metric"] = feature_metric * losses.least_error(mismatch)
        terms |= own_terms

    named = sum_losses(terms)
    if model.training or not batch.keys() & {"depth", "path"}:
        return named
    scaled = not info["stereo"] if median_scaling is None else median_scaling
    return {"loss": named["loss"], **_scores(model, batch, disparities[0], scaled)}


def _autoencoder_terms(
    model: DepthModel, image: Tensor, discriminative: float, convergent: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The image's features, and the terms that train them unless they are frozen."""
    assert model.autoencoder is not None
    if not model.trains_autoencoder:
        return model.autoencoder.encode(image), {}
    features, redrawn = model.autoencoder(image)
    return features, {
        "reconstruction": (redrawn - image).abs(),
        "discriminative": discriminative * losses.discriminative(features, image),
        "convergent": convergent * losses.convergent(features),
    }


def _scores(model: DepthModel, batch: Batch, disparity: Tensor, scaled: bool) -> dict[str, Tensor]:
    if "depth_size" in batch:
        return score_kitti(disparity, batch["depth"], batch["depth_size"], median_scaling=scaled)
    if "depth" in batch:
        return score(disparity, batch["depth"], median_scaling=scaled)
    snippet = batch["snippet"]  # (B, N, 3, H, W)
    earlier, later = snippet[:, :-1].flatten(0, 1), snippet[:, 1:].flatten(0, 1)[:, None]
    poses = model.poses(earlier, later, later.new_ones(len(later), 1, dtype=torch.bool))
    return score_path(camera_path(poses.view(len(snippet), -1, 6)), batch["path"])


def predict(
    model: DepthModel, batch: Batch, predictions_folder: Path | None = None
) -> dict[str, Any]:
    disparities = model.disparities(batch["image"])[0][:, 0]
    rows = {"file": batch["file"]}
    if predictions_folder is None or "camera" in batch:  # For photos, the files alone hold it.
        rows["depth"] = 1 / disparities
    if predictions_folder is not None and "name" in batch:
        from .figures import write_depth  # matplotlib is slow to import.

        frames = zip(disparities.cpu(), batch["file"], batch["name"], strict=True)
        written = [
            write_depth(d, Path(file), predictions_folder / name) for d, file, name in frames
        ]
        rows["depth_map"] = [str(depth_map) for depth_map, _ in written]
        rows["picture"] = [str(picture) for _, picture in written]
    return rows


@torch.no_grad()
def analyze(model: DepthModel, data: dict[str, Views], folder: Path, info: dict[str, Any]) -> None:
    from .figures import draw_depths  # matplotlib is slow to import.

    if model.depth is None:
        return
    views, device, rows = data.get("val", data["train"]), next(model.parameters()).device, []
    for index in torch.linspace(0, len(views) - 1, min(len(views), 5)).long().tolist():
        view = views[index]
        depth = 1 / model.disparities(view["image"][None].to(device))[0][0, 0].cpu()
        truth: Any = view.get("depth")
        if "depth_size" in view:
            truth = truth[: view["depth_size"][0], : view["depth_size"][1]]
        if truth is not None and not info["stereo"]:
            depth = F.interpolate(depth[None, None], truth.shape, mode="bilinear")[0, 0]
            depth = median_scaled(depth, truth)
        if "depth_size" in view:  # A scan's points would be too fine to see.
            truth = F.max_pool2d(truth[None], 5)[0]
        rows.append((view["image"], depth, truth))
    draw_depths(rows, folder / "depth.png")
