"""Parts of models that several workloads use."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn


def encoder(width: int, depth: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def allocate(build: Callable[[], nn.Module], dtype: torch.dtype) -> nn.Module:
    """The model that `build` makes, with its weights allocated on the device once and never filled."""
    with torch.device("meta"):
        model = build()
    return model.to(dtype).to_empty(device="cuda")


def for_serving(build: Callable[[], nn.Module]) -> nn.Module:
    return allocate(build, torch.half).eval().requires_grad_(False)


def upload(*shape: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype).cuda(non_blocking=True)


def autocast() -> torch.autocast:
    """To bf16. Its cache of weights is off: it frees them in an order that differs from one run to the next."""
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
