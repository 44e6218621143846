"""Three models, each trained by a hand-tuned loop, by train.py and by Lightning.

All get the same batches from tensors on the host, a fused AdamW and the same precision. On a CPU
they are tiny, which only shows that the code runs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from .mlp import lightning_fit
from .trials import Clock, device, peer, report, train_py


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = peer("torchvision.models").resnet50().to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        """uint8 (B, H, W, 3) -> (B, 1000)."""
        logits: Tensor = self.net(pixels.permute(0, 3, 1, 2) / 255)
        return logits


class GPT(nn.Module):
    mask: Tensor

    def __init__(self, tokens: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.positions = nn.Parameter(torch.zeros(length, width))
        options: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, **options) for _ in range(layers)
        )
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """(B, T) -> (B, T, tokens)."""
        x = self.embed(ids) + self.positions
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        logits: Tensor = self.head(x)
        return logits


@dataclass
class Work:
    model: nn.Module
    data: TensorDataset
    batch_size: int
    steps: int  # Those that are timed.
    wants_bf16: bool = True

    @property
    def is_bf16(self) -> bool:
        return self.wants_bf16 and device() == "cuda" and torch.cuda.is_bf16_supported(False)

    def timed_loss(self) -> Callable[[list[Tensor]], Tensor]:
        clock = Clock(self.steps // 5 + 1, self.steps)

        def loss(batch: list[Tensor]) -> Tensor:
            clock()
            return _loss(self.model, batch)

        return loss

    def __iter__(self) -> Iterator[list[Tensor]]:
        """An epoch of shuffled batches, pinned for a GPU."""
        for rows in torch.randperm(len(self.data)).split(self.batch_size):
            batch = [tensor.index_select(0, rows) for tensor in self.data.tensors]
            yield [tensor.pin_memory() for tensor in batch] if device() == "cuda" else batch


def _loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def mlp() -> Work:
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    )
    data = TensorDataset(torch.randn(64_000, 64), torch.randint(10, (64_000,)))
    return Work(model, data, 32, 1500 if device() == "cuda" else 20, wants_bf16=False)


def resnet() -> Work:
    batch_size, side, steps = (64, 224, 40) if device() == "cuda" else (4, 64, 2)
    count = batch_size * (2 * steps + 2)
    pixels = torch.randint(256, (batch_size, side, side, 3), dtype=torch.uint8)
    data = TensorDataset(pixels.repeat(count // batch_size, 1, 1, 1), torch.randint(1000, (count,)))
    return Work(ResNet(), data, batch_size, steps)


def gpt() -> Work:
    tokens, length, width, layers = (8192, 512, 512, 8) if device() == "cuda" else (32, 8, 16, 1)
    ids = torch.randint(tokens, (4096, length + 1))
    data = TensorDataset(ids[:, :-1].contiguous(), ids[:, 1:].contiguous())
    return Work(GPT(tokens, length, width, layers), data, 16, 100 if device() == "cuda" else 5)


WORKS = {"Small MLP": mlp, "ResNet-50": resnet, "Small GPT": gpt}


def _tune() -> None:
    """As `build_accelerator` does."""
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True


def by_hand(build: Callable[[], Work]) -> None:
    _tune()
    work, on = build(), device()
    optimizer = torch.optim.AdamW(work.model.to(on).parameters(), fused=True)
    loss_of, is_bf16 = work.timed_loss(), work.is_bf16
    while True:
        for batch in work:
            batch = [tensor.to(on, non_blocking=True) for tensor in batch]
            optimizer.zero_grad()
            if is_bf16:
                with torch.autocast(on, torch.bfloat16):
                    loss = loss_of(batch)
            else:
                loss = loss_of(batch)
            loss.backward()
            optimizer.step()


def _train_py(work: Work, options: str, compute_loss: Callable[..., Tensor]) -> None:
    precision = "bf16" if work.is_bf16 else "fp32"
    train_py(
        f"--train.batch_size {work.batch_size} --train.precision {precision} {options}",
        build_data=lambda: {"train": work.data},
        build_model=lambda: work.model,
        compute_loss=compute_loss,
    )


def trainlib(build: Callable[[], Work]) -> None:
    work = build()
    loss_of = work.timed_loss()
    _train_py(work, "--checkpoint.every null", lambda model, batch: loss_of(batch))


def lightning(build: Callable[[], Work]) -> None:
    _tune()
    work = build()
    lightning_fit(
        work.model,
        work.timed_loss(),
        lambda: torch.optim.AdamW(work.model.parameters(), fused=True),
        work,
        tuned=True,
        precision="bf16-mixed" if work.is_bf16 else "32-true",
    )


def resume() -> None:
    """Train the GPT, with its dropout, in one go, and again from its checkpoint halfway."""
    options = "--train.max_steps 10 --checkpoint.every 5 --train.deterministic true"
    for more in ("", "--output_dir rest --resume run/checkpoints/step-00000005"):
        torch.manual_seed(0)
        _train_py(gpt(), f"{options} {more}", _loss)
    whole, resumed = (load_file(Path(name, "model.safetensors")) for name in ("run", "rest"))
    report(gap=max((whole[key] - resumed[key]).abs().max().item() for key in whole))
