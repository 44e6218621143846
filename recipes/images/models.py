"""The networks. Each has a `backbone` and a `head`, and takes images with values from 0 to 1."""

from difflib import get_close_matches
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainlib import UserError
from trainlib.readers.extras import import_extra


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor
    channels_last = True
    mirror = False
    freeze_statistics = False

    def __init__(
        self, backbone: nn.Module, features: int, classes: int, dropout: float, mean: Any, std: Any
    ) -> None:
        super().__init__()
        self.backbone, self.dropout = backbone, nn.Dropout(dropout)
        self.head = nn.Linear(features, classes)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, classes). A mean with three channels makes a grey image RGB."""
        images = (images - self.mean) / self.std
        images = images if self.channels_last else images.contiguous()
        features = self.backbone(images)
        if self.mirror and not self.training:
            features = (features + self.backbone(images.flip(-1))) / 2
        logits: Tensor = self.head(self.dropout(features))
        return logits

    def on_run_before(self) -> None:
        """A BatchNorm whose parameters are frozen keeps its statistics too."""
        for module in self.backbone.modules():
            is_frozen = not any(parameter.requires_grad for parameter in module.parameters())
            if hasattr(module, "running_mean") and (is_frozen or self.freeze_statistics):
                module.eval()


def small_net(
    channels: int,
    classes: int,
    size: list[int],
    width: int,
    dropout: float,
    *,
    activation: str = "relu",
) -> Classifier:
    """Pairs of convolutions that halve the image until it is at most 8 pixels, and a hidden layer.

    That makes five layers for an image of 28 or 32 pixels.
    """
    if width < 1:
        raise UserError(f"model.width must be at least 1, not {width}.")
    act = nn.GELU if activation == "gelu" else partial(nn.ReLU, inplace=True)
    stages: list[nn.Module] = []
    while not stages or max(size) > 8:
        outputs = width * 2 ** min(len(stages), 2)
        stages.append(
            nn.Sequential(
                nn.Conv2d(channels, outputs, 3, padding=1, bias=False),
                nn.MaxPool2d(2, ceil_mode=True),  # Before the norm, to save it most of its work.
                nn.BatchNorm2d(outputs),
                act(),
                nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
                act(),
            )
        )
        channels, size = outputs, [-(-side // 2) for side in size]
    hidden = nn.Linear(channels * size[0] * size[1], 4 * width), nn.LayerNorm(4 * width), act()
    backbone = nn.Sequential(*stages, nn.Sequential(nn.Flatten(), *hidden))
    return Classifier(backbone, 4 * width, classes, dropout, [0.5], [0.25])


def timm_net(
    name: str, classes: int, size: list[int], dropout: float, *, pretrained: bool
) -> Classifier:
    """Any timm model, with its own normalisation and a new head."""
    timm = import_extra("timm")
    name = name.removeprefix("timm/")
    is_known = timm.is_model(name)
    if not is_known and ":" not in name:  # With a colon it is on the Hub or in a folder.
        near = get_close_matches(name, timm.list_models() + timm.list_pretrained(), n=1)
        hint = f" Did you mean '{near[0]}'?" if near else ""
        raise UserError(f"timm has no model '{name}'.{hint}")
    try:
        settings = timm.models.get_pretrained_cfg(name) if is_known else None
        options = {"img_size": tuple(size)} if settings and settings.fixed_input_size else {}
        backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # A wrong tag, a size that it cannot take, or a failed download.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"timm cannot build '{name}': {cause}") from None
    features = getattr(backbone, "head_hidden_size", None) or backbone.num_features
    mean, std = backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"]
    model = Classifier(backbone, features, classes, dropout, mean, std)
    nn.init.normal_(model.head.weight, std=1e-3)  # So that a new head does not upset the backbone.
    # On a CPU, torch 2.14 corrupts memory in the channels-last backward pass of such a layer.
    strided = [m for m in backbone.modules() if isinstance(m, nn.Conv2d) and m.stride != (1, 1)]
    model.channels_last = not any(m.kernel_size == (1, 1) and m.in_channels < 16 for m in strided)
    try:
        with torch.no_grad():
            model.eval()(torch.zeros(1, len(mean), *size))
    except (RuntimeError, AssertionError, ValueError):
        usual = backbone.pretrained_cfg["input_size"][-1]
        raise UserError(f"{name} cannot take images of {size}. Try --data.size {usual}.") from None
    return model.train()
