"""The private part of torch that knows the CPU."""

import torch


def cpu_has_bf16() -> bool:
    """Return whether the CPU has instructions for bf16. Many with AVX-512 only emulate them."""
    return torch.cpu._is_avx512_bf16_supported()
