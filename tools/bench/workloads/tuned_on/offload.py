"""Training with activations kept on the host."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from job import Job
from torch import Tensor, nn
from torch.nn import functional

SMALLEST_OFFLOADED = 4 << 20
PREFETCHED = 4


@dataclass
class Saved:
    """An offloaded activation, and its copy on the device once that has been asked for."""

    host: Tensor
    stored: torch.cuda.Event
    copy: tuple[Tensor, torch.cuda.Event] | None = None


class Offloader:
    """Autograd's hooks for saved tensors, with a stream for each direction."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = {weight.untyped_storage().data_ptr() for weight in weights}
        self._outward, self._inward = torch.cuda.Stream(), torch.cuda.Stream()
        self._unread: list[Saved] = []
        # No value is ever read, so one buffer stands for the many GiB that a real job would pin.
        self._buffer = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)

    def pack(self, tensor: Tensor) -> Tensor | Saved:
        if tensor.nbytes < SMALLEST_OFFLOADED or tensor.untyped_storage().data_ptr() in self._weights:
            return tensor.detach()
        host = self._buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._outward.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._outward):
            host.copy_(tensor.detach(), non_blocking=True)
        tensor.record_stream(self._outward)
        self._unread.append(Saved(host, self._outward.record_event()))
        return self._unread[-1]

    def unpack(self, saved: Tensor | Saved) -> Tensor:
        if not isinstance(saved, Saved):
            return saved
        tensor, fetched = self._fetch(saved)
        self._unread = [other for other in self._unread if other is not saved]
        for upcoming in reversed(self._unread[-PREFETCHED:]):
            self._fetch(upcoming)
        torch.cuda.current_stream().wait_event(fetched)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _fetch(self, saved: Saved) -> tuple[Tensor, torch.cuda.Event]:
        if saved.copy is None:
            self._inward.wait_event(saved.stored)
            with torch.cuda.stream(self._inward):
                saved.copy = saved.host.to("cuda", non_blocking=True), self._inward.record_event()
        return saved.copy


def offload_train(job: Job) -> None:
    """A decoder of 1.6 billion weights in bf16 with fused AdamW. A step adds up the gradients of two documents,
    each of a length drawn from 2,048 to 12,288 tokens. Saved activations of 4 MiB or more go to the host on a
    second stream, and return on a third, four ahead of the backward pass. All share one buffer on the host.
    """
    vocabulary, width, heads, inner = 32768, 3072, 24, 8192

    def layer() -> nn.Module:
        shapes = [(width, width)] * 4 + [(width, inner)] * 2 + [(inner, width)]
        return nn.ModuleList([nn.RMSNorm(width), nn.RMSNorm(width), *(nn.Linear(*s, bias=False) for s in shapes)])

    def transform(hidden: Tensor, parts: nn.ModuleList) -> Tensor:
        first_norm, second_norm, query, key, value, mix, gate, up, down = parts
        normed = first_norm(hidden)
        inputs = [part(normed).unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, key, value)]
        attended = functional.scaled_dot_product_attention(*inputs, is_causal=True)
        hidden = hidden + mix(attended.transpose(1, 2).flatten(2))
        del inputs, attended
        normed = second_norm(hidden)
        return hidden + down(functional.silu(gate(normed)) * up(normed))

    def loss_of(text: Tensor) -> Tensor:
        hidden = words(text[None, :-1])
        for parts in layers:
            hidden = transform(hidden, parts)
        return functional.cross_entropy(head(hidden[0]), text[1:])

    with torch.device("meta"):
        words, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
        layers = nn.ModuleList(layer() for _ in range(12))
    model = nn.ModuleList([words, layers, head]).bfloat16().to_empty(device="cuda")
    optimizer, offloader = torch.optim.AdamW(model.parameters(), fused=True), Offloader(model.parameters())
    for _ in range(10):
        job.step()
        for _ in range(2):
            text = torch.zeros(job.random.randint(2048, 12288) + 1, dtype=torch.long, device="cuda")
            with torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack):
                loss = loss_of(text)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        job.waited()
