"""A decoder like Llama's: rotary positions, grouped queries and gated perceptrons."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 128

# A layer's keys and values, each batch x heads x tokens x HEAD_WIDTH.
Cache = list[Tensor]


class Perceptron(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(width, inner, bias=False), nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(hidden)) * self.up(hidden))


class Attention(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, width: int, key_heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, outputs, bias=False)
            for outputs in (width, key_heads * HEAD_WIDTH, key_heads * HEAD_WIDTH, width)
        )

    def forward(self, hidden: Tensor, turns: tuple[Tensor, Tensor], mask: Tensor | None, cache: Cache | None) -> Tensor:
        def heads(projection: nn.Module) -> Tensor:
            return projection(hidden).unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2)

        def rotate(part: Tensor) -> Tensor:
            (cosines, sines), (first, second) = turns, part.chunk(2, 3)
            return part * cosines + torch.cat([-second, first], 3) * sines

        queries, keys, values = rotate(heads(self.query)), rotate(heads(self.key)), heads(self.value)
        if cache:
            keys, values = torch.cat([cache[0], keys], 2), torch.cat([cache[1], values], 2)
        if cache is not None:
            cache[:] = keys, values
        if mask is None:
            mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        else:
            # The fused kernel that takes a mask does not take grouped queries.
            keys, values = (part.repeat_interleave(queries.shape[1] // part.shape[1], 1) for part in (keys, values))
            mixed = functional.scaled_dot_product_attention(queries, keys, values, mask)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, width: int, key_heads: int, perceptron: nn.Module) -> None:
        super().__init__()
        self.norm, self.attention = nn.RMSNorm(width), Attention(width, key_heads)
        self.perceptron = nn.Sequential(nn.RMSNorm(width), perceptron)

    def forward(self, hidden: Tensor, turns: tuple[Tensor, Tensor], mask: Tensor | None, cache: Cache | None) -> Tensor:
        hidden = hidden + self.attention(self.norm(hidden), turns, mask, cache)
        return hidden + self.perceptron(hidden)


class Decoder(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(
        self, vocabulary: int, width: int, depth: int, key_heads: int, perceptron: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Layer(width, key_heads, perceptron()) for _ in range(depth))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False))
        self.checkpointed = False

    def forward(self, tokens: Tensor, seen: Tensor | None = None, caches: list[Cache] | None = None) -> Tensor:
        """The last hidden states. `seen` says which of the cached and the new tokens are not padding."""
        hidden, new, mask = self.words(tokens), tokens.shape[1], None
        if seen is None:
            positions = torch.arange(new, device="cuda")[None]
        else:
            positions = seen.cumsum(1)[:, -new:] - 1
            mask = seen[:, None, None] & seen.new_ones(new, seen.shape[1]).tril_(seen.shape[1] - new)
        rates = torch.logspace(0, -6, HEAD_WIDTH // 2, device="cuda").repeat(2)
        angles = positions[:, None, :, None] * rates
        turns = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
        for index, layer in enumerate(self.layers):
            if self.checkpointed and self.training:
                hidden = checkpoint(layer, hidden, turns, mask, None, use_reentrant=False)
            else:
                hidden = layer(hidden, turns, mask, caches[index] if caches else None)
        return hidden

    def loss(self, tokens: Tensor) -> Tensor:
        labels = functional.pad(tokens[:, 1:], (0, 1), value=-100)
        return functional.cross_entropy(self.head(self(tokens)).float().flatten(0, 1), labels.flatten())
