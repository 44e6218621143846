"""The depth net, the pose net, and the autoencoder whose features are matched."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainlib import UserError
from trainlib.readers.extras import import_extra

from .geometry import reversed_pose


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _centred(images: Tensor) -> Tensor:
    # On MPS, torch can give BatchNorm a wrong gradient in channels-last.
    layout = torch.contiguous_format if images.is_mps else torch.channels_last
    return ((images - 0.45) / 0.225).contiguous(memory_format=layout)


class SmallEncoder(nn.Module):
    """Features at 1/2, 1/4, 1/8 and 1/16 of the image's size."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = [width, 2 * width, 4 * width, 8 * width]
        self.stages = nn.ModuleList(
            nn.Sequential(_block(a, b, 2), _block(b, b)) for a, b in pairwise([3, *self.channels])
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        pyramid = [_centred(images)]
        for stage in self.stages:
            pyramid.append(stage(pyramid[-1]))
        return pyramid[1:]


class TimmEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, name: str, pretrained: bool, images: int = 1) -> None:
        """With several `images`, they come stacked as channels."""
        super().__init__()
        timm = import_extra("timm")
        try:
            net = timm.create_model(name, pretrained, features_only=True, in_chans=3 * images)
        except Exception as error:  # A wrong name, no pyramid, or a failed download.
            raise UserError(f"timm cannot build the encoder '{name}': {error}") from None
        self.net = net
        self.channels: list[int] = net.feature_info.channels()
        for key in ("mean", "std"):
            values = torch.tensor(net.pretrained_cfg[key]).repeat(images)
            self.register_buffer(key, values.view(-1, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.net((images - self.mean) / self.std))


class DepthNet(nn.Module):
    """A U-Net. (B, 3, H, W) -> inverse depths (B, 1, H, W), (B, 1, H/2, W/2), ..."""

    def __init__(
        self, encoder: str, pretrained: bool, width: int, scales: int, near: float, far: float
    ) -> None:
        super().__init__()
        self.encoder = (
            SmallEncoder(width) if encoder == "small" else TimmEncoder(encoder, pretrained)
        )
        skips = [0, *self.encoder.channels[:-1]]  # With the image as a skip, texture leaks in.
        if scales > len(skips):
            raise UserError(f"With this encoder, model.scales can be at most {len(skips)}.")
        widths = [-(-width * 2**level // 2) for level in range(len(skips))]
        below = [*widths[1:], self.encoder.channels[-1]]
        self.stages = nn.ModuleList(
            _block(a + b, c) for a, b, c in zip(below, skips, widths, strict=True)
        )
        self.heads = nn.ModuleList(
            nn.Conv2d(c, 1, 3, padding=1, padding_mode="replicate") for c in widths[:scales]
        )
        self.lowest, self.highest = 1 / far, 1 / near

    def forward(self, images: Tensor) -> list[Tensor]:
        pyramid: list[Tensor] = [_centred(images)[:, :0], *self.encoder(images)]
        *skips, x = pyramid
        disparities: list[Tensor] = []
        for level, skip in reversed(list(enumerate(skips))):
            x = self.stages[level](torch.cat([F.interpolate(x, skip.shape[-2:]), skip], 1))
            if level < len(self.heads):
                share = (self.heads[level](x).float() - 2.2).sigmoid()  # A tenth, at first.
                disparities.insert(0, self.lowest + (self.highest - self.lowest) * share)
        return disparities


class PoseNet(nn.Module):
    """(B, 3, H, W), (B, S, 3, H, W) -> (B, S, 6): how points move from target to source."""

    units: Tensor

    def __init__(self, width: int, step: float = 0.005) -> None:
        super().__init__()
        channels = [6, width, 2 * width, 4 * width, 8 * width]
        self.body = nn.Sequential(*(_block(a, b, 2) for a, b in pairwise(channels)))
        self.head = nn.Linear(channels[-1] * 3 * 4, 6, bias=False)
        nn.init.zeros_(self.head.weight)
        # A turn and a step sideways look alike. If both were learnt equally fast, steps would
        # explain half of each turn, and the depth would come out flat.
        self.register_buffer("units", torch.tensor([0.01] * 3 + [step] * 3), persistent=False)

    def forward(self, target: Tensor, sources: Tensor) -> Tensor:
        pairs = torch.cat([target[:, None].expand_as(sources), sources], 2).flatten(0, 1)
        pairs = torch.cat([pairs, pairs.roll(3, 1)])  # Each pair in both orders.
        # Where in the image things move is what tells a turn from a step, so a coarse map is kept.
        features = F.adaptive_avg_pool2d(self.body(_centred(pairs)), (3, 4))
        there, back = self.head(features.flatten(1)).chunk(2)
        # The way back is minus the way there. Else one source could win every pixel's minimum from
        # the start, and the other's pose would never be learnt.
        return torch.unflatten((there - back) * self.units, 0, sources.shape[:2])


class OrderedPoseNet(nn.Module):
    """The same on a timm encoder. As Monodepth2's, it is shown each pair in the order of time.

    So it learns at once that a car mostly drives forward.
    """

    units: Tensor

    def __init__(self, encoder: str, pretrained: bool, step: float) -> None:
        super().__init__()
        self.encoder = TimmEncoder(encoder, pretrained, images=2)
        width = min(self.encoder.channels[-1], 256)
        self.head = nn.Sequential(
            nn.Conv2d(self.encoder.channels[-1], width, 1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(width, 6, 1),
        )
        self.register_buffer("units", torch.tensor([0.01] * 3 + [step] * 3), persistent=False)

    def forward(self, target: Tensor, sources: Tensor, is_later: Tensor) -> Tensor:
        """`is_later` (B, S) says which sources come after the target."""
        pairs = torch.cat([target[:, None].expand_as(sources), sources], 2)
        pairs = pairs.where(is_later[..., None, None, None], pairs.roll(3, 2)).flatten(0, 1)
        onward = self.head(self.encoder(pairs)[-1]).float().mean((2, 3)) * self.units
        onward = onward.unflatten(0, sources.shape[:2])
        return torch.where(is_later[..., None], onward, reversed_pose(onward))


class Autoencoder(nn.Module):
    """(B, 3, H, W) -> features (B, C, H/2, W/2) from -1 to 1, and the image redrawn from them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, channels, 4, 2, padding=1, padding_mode="replicate"),
            nn.ELU(),
            nn.Conv2d(channels, channels, 3, padding=1, padding_mode="replicate"),
            nn.Tanh(),  # Unbounded features would win the discriminative term just by growing.
        )
        self.decoder = nn.Sequential(nn.ConvTranspose2d(channels, 3, 4, 2, 1), nn.Sigmoid())

    def encode(self, images: Tensor) -> Tensor:
        features: Tensor = self.encoder(_centred(images))
        return features

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encode(images)
        return features, F.interpolate(self.decoder(features), images.shape[-2:])


class DepthModel(nn.Module):
    """Only `depth` is needed after training. It is None while the autoencoder trains alone."""

    mirror = False  # Outside training, blend each disparity with that of the mirrored image.
    trains_autoencoder = True

    def __init__(
        self,
        depth: DepthNet | None,
        pose: PoseNet | OrderedPoseNet | None,
        autoencoder: Autoencoder | None,
    ) -> None:
        super().__init__()
        self.depth, self.pose, self.autoencoder = depth, pose, autoencoder
        self.to(memory_format=torch.channels_last)

    def disparities(self, images: Tensor) -> list[Tensor]:
        if self.depth is None:
            raise UserError("This run has trained only an autoencoder, so it predicts no depth.")
        disparities: list[Tensor] = self.depth(images)
        if self.mirror and not self.training:
            disparities[0] = blend_mirrored(disparities[0], self.depth(images.flip(-1))[0].flip(-1))
        return disparities

    def poses(self, target: Tensor, sources: Tensor, is_later: Tensor | None) -> Tensor:
        assert self.pose is not None
        order = [is_later] if isinstance(self.pose, OrderedPoseNet) else []
        poses: Tensor = self.pose(target, sources, *order)
        return poses.float()


def blend_mirrored(disparity: Tensor, of_mirrored: Tensor) -> Tensor:
    """Their mean, but at each side only the one that is sound there (Godard et al. 2017)."""
    across = torch.linspace(0, 1, disparity.shape[-1], device=disparity.device)
    at_left = 1 - (20 * (across - 0.05)).clamp(0, 1)
    return disparity.lerp(of_mirrored, (1 + at_left - at_left.flip(0)) / 2)
