"""Serving a decoder with continuous batching."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from job import Job
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

VOCABULARY, WIDTH, HEADS, LAYERS = 100352, 6144, 48, 10
TOKENS_A_STEP, CACHE_INCREMENT, CACHED_TOKENS = 6144, 256, 170_000


@dataclass(eq=False)
class Conversation:
    """Its keys and values, and what is left of its current turn."""

    cache: Tensor
    cached: int = 0
    to_read: int = 0
    to_write: int = 0

    def make_room(self, tokens: int) -> None:
        if self.cached + tokens > self.cache.shape[2]:
            room = -(-(self.cached + tokens) // CACHE_INCREMENT) * CACHE_INCREMENT
            larger = self.cache.new_empty(LAYERS, 2, room, WIDTH)
            larger[:, :, : self.cached] = self.cache[:, :, : self.cached]
            self.cache = larger


def offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).cuda(non_blocking=True)


def next_tokens(model: nn.ModuleList, batch: dict[Conversation, int]) -> Tensor:
    """One pass over the given number of new tokens of each conversation, packed without padding."""
    words, layers, head = model
    new, known = list(batch.values()), [talk.cached + tokens for talk, tokens in batch.items()]
    new_offsets, known_offsets = offsets(new), offsets(known)

    def attend(layer: int, projected: Tensor) -> Tensor:
        query, fresh = projected[:, 0], projected[:, 1:].transpose(0, 1)
        for talk, part, end in zip(batch, fresh.split(new, 1), known, strict=True):
            talk.cache[layer, :, talk.cached : end] = part
        gathered = torch.cat([talk.cache[layer, :, :end] for talk, end in zip(batch, known, strict=True)], 1)
        inputs = [part.unflatten(1, (HEADS, -1)) for part in (query, *gathered)]
        return varlen_attn(*inputs, new_offsets, known_offsets, max(new), max(known), window_size=(-1, 0)).flatten(1)

    hidden = words(torch.zeros(sum(new), dtype=torch.long).cuda(non_blocking=True))
    for index, (norm, project, mix, up, down) in enumerate(layers):
        normed = norm(hidden)
        hidden += mix(attend(index, project(normed).unflatten(1, (3, WIDTH))))
        hidden += down(functional.gelu(up(normed)))
    chances = head(hidden.index_select(0, new_offsets[1:] - 1)).float().softmax(1)
    return chances.div_(torch.empty_like(chances).exponential_()).argmax(1)


def chat_continuous(job: Job) -> None:
    """Continuous batching of a decoder of 5.8 billion weights in bf16. A step is one pass over at most 6,144 packed
    tokens: one for each answer, then pieces of prompts. Each conversation has one cache, which is made anew in
    multiples of 256 tokens as it grows and is kept between turns. Past 170,000 cached tokens, the longest idle go.
    Drawn by the script: arrivals, in waves; prompts (log-normal, median 900, at most 8,000); answers of 3 to 40
    tokens; and which conversations return.
    """

    def layer() -> nn.Module:
        shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        return nn.ModuleList([nn.RMSNorm(WIDTH), *(nn.Linear(*shape, bias=False) for shape in shapes)])

    def begin_turn() -> Conversation:
        if idle and job.random.random() < 0.45:
            talk = idle.pop(job.random.randrange(len(idle)))
        else:
            talk = Conversation(torch.empty(LAYERS, 2, 0, WIDTH, dtype=torch.bfloat16, device="cuda"))
        talk.to_read = min(1 + int(900 * job.random.lognormvariate(0, 1)), 8000)
        talk.to_write = job.random.randint(3, 40)
        return talk

    def schedule() -> dict[Conversation, int]:
        batch = {talk: 1 for talk in active if not talk.to_read}
        for talk in active:
            if tokens := min(talk.to_read, TOKENS_A_STEP - sum(batch.values())):
                batch[talk] = tokens
        while idle and sum(talk.cached for talk in active + idle) + sum(batch.values()) > CACHED_TOKENS:
            del idle[0]
        return batch

    def advance(batch: dict[Conversation, int]) -> None:
        for talk, tokens in batch.items():
            talk.make_room(tokens)
        next_tokens(model, batch).cpu()
        job.waited()
        for talk, tokens in batch.items():
            talk.cached += tokens
            talk.to_read = max(talk.to_read - tokens, 0)
            if not talk.to_read:
                talk.to_write -= 1
            if not talk.to_write:
                active.remove(talk)
                if job.random.random() < 0.7:
                    idle.append(talk)

    with torch.device("meta"):
        layers = nn.ModuleList(layer() for _ in range(LAYERS))
        model = nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), layers, nn.Linear(WIDTH, VOCABULARY, bias=False)])
    model.bfloat16().requires_grad_(False).to_empty(device="cuda")
    active: list[Conversation] = []
    idle: list[Conversation] = []
    for step in range(160):
        job.step()
        arrivals = job.random.randint(0, 5 if step % 60 < 35 else 1)
        active.extend(begin_turn() for _ in range(arrivals if active else max(arrivals, 1)))
        advance(schedule())
