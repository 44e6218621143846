"""The networks."""

from torch import Tensor, nn


class SmallNet(nn.Module):
    """Five convolutions, for images of about 32 pixels. It takes values from 0 to 1."""

    def __init__(self, channels: int, classes: int, width: int, dropout: float) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, *, pool: bool = False) -> nn.Sequential:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            # Pooling comes first, which leaves the norm and the ReLU a quarter of the work.
            pooling = [nn.MaxPool2d(2, ceil_mode=True)] if pool else []
            return nn.Sequential(convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(True))

        self.backbone = nn.Sequential(
            layer(channels, width, pool=True),
            layer(width, 2 * width),
            layer(2 * width, 2 * width, pool=True),
            layer(2 * width, 4 * width),
            layer(4 * width, 4 * width),
        )
        self.head = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(4 * width, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(images - 0.5))  # (B, C, H, W) -> (B, classes)
        return logits
