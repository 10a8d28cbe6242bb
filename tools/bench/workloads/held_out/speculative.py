"""Serving a decoder with speculative decoding, on a padded batch that requests join and leave."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from job import Job
from layers import for_serving, upload
from llama import Cache, Decoder, Perceptron
from torch import Tensor
from torch.nn import functional

VOCABULARY, GUESSES, ACCEPTANCE = 128256, 4, 0.7
MOST_REQUESTS, MOST_PROMPT_TOKENS = 48, 16384


@dataclass
class Request:
    """The columns of the caches since its first token, and the tokens that it has yet to write."""

    columns: int
    to_write: int


@dataclass
class Batch:
    """Requests padded on the left. `seen` hides the padding, and the guesses that were rejected."""

    requests: list[Request]
    last: Tensor
    seen: Tensor
    target: list[Cache]
    draft: list[Cache]

    def join(self, other: Batch) -> None:
        columns = max(self.seen.shape[1], other.seen.shape[1])

        def stack(first: Tensor, second: Tensor) -> Tensor:
            both = first.new_zeros(len(first) + len(second), first.shape[1], columns, first.shape[3])
            both[: len(first), :, -first.shape[2] :], both[len(first) :, :, -second.shape[2] :] = first, second
            return both

        self.requests += other.requests
        self.last = torch.cat([self.last, other.last])
        self.seen = torch.cat([functional.pad(each.seen, (columns - each.seen.shape[1], 0)) for each in (self, other)])
        for ours, theirs in zip(self.target + self.draft, other.target + other.draft, strict=True):
            ours[:] = map(stack, ours, theirs)
            theirs.clear()

    def keep(self, rows: list[int]) -> None:
        self.requests = [self.requests[row] for row in rows]
        columns, kept = max(each.columns for each in self.requests), torch.tensor(rows).cuda(non_blocking=True)
        self.last, self.seen = self.last[kept], self.seen[kept, -columns:]
        for cache in self.target + self.draft:
            cache[:] = [part[kept, :, -columns:] for part in cache]


def sample(chances: Tensor) -> Tensor:
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1)


class Server:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._target = for_serving(lambda: Decoder(VOCABULARY, 6144, 16, 8, lambda: Perceptron(6144, 16384)))
        self._draft = for_serving(lambda: Decoder(VOCABULARY, 2048, 2, 4, lambda: Perceptron(2048, 8192)))

    def read(self, requests: list[Request]) -> Batch:
        prompts = upload(len(requests), max(each.columns for each in requests))
        seen = upload(*prompts.shape, dtype=torch.bool)
        target: list[Cache] = [[] for _ in self._target.layers]
        draft: list[Cache] = [[] for _ in self._draft.layers]
        self._draft(prompts, seen, draft)
        last = sample(self._target.head(self._target(prompts, seen, target)[:, -1:]).float().softmax(2))
        return Batch(requests, last, seen, target, draft)

    def write(self, batch: Batch) -> None:
        """The draft guesses, and the target checks all the guesses in one pass."""
        tokens, drafted, seen = [batch.last], [], batch.seen
        # The last pass only enters the last guess in the draft's cache.
        for index in range(GUESSES + 1):
            seen = functional.pad(seen, (0, 1), value=True)
            hidden = self._draft(tokens[-1], seen, batch.draft)
            if index < GUESSES:
                drafted.append(self._draft.head(hidden).float().softmax(2))
                tokens.append(sample(drafted[-1]))
        guessed, proposed = torch.cat(tokens, 1), torch.cat(drafted, 1)
        chances = self._target.head(self._target(guessed, seen, batch.target)).float().softmax(2)
        ratios = (chances.gather(2, guessed[:, 1:, None]) / proposed.gather(2, guessed[:, 1:, None]))[:, :, 0]
        accepted = (torch.rand_like(ratios) < ratios).cumprod(1)
        chances[:, :-1].sub_(proposed).clamp_(min=0)
        batch.last = sample(chances[torch.arange(len(chances), device="cuda"), accepted.sum(1)])[:, None]
        seen[:, -GUESSES:] = accepted
        torch.cat([guessed, accepted, batch.last], 1).cpu()
        self._job.waited()

        counts = [self._draw_accepted() for _ in batch.requests]
        end = batch.seen.shape[1] + 1 + max(counts)
        batch.seen = seen[:, :end]
        for cache in batch.target + batch.draft:
            cache[:] = [part[:, :, :end] for part in cache]
        for request, count in zip(batch.requests, counts, strict=True):
            request.columns += 1 + max(counts)
            request.to_write -= 1 + count

    def _draw_accepted(self) -> int:
        return next((count for count in range(GUESSES) if self._job.random.random() > ACCEPTANCE), GUESSES)


def speculative_serve(job: Job) -> None:
    """Speculative decoding in fp16, on one stream: a draft of 0.6 billion weights guesses 4 tokens, and a decoder of
    7.8 billion checks them. A step is one such round over a padded batch of at most 48 requests, whose caches grow by
    concatenation. Every fourth step reads the waiting prompts, within 16,384 padded tokens, and joins them to the
    batch. Finished requests' rows are dropped. Drawn by the script: arrivals; prompts (log-normal, median 500, at
    most 3,000); answers (log-normal, median 50, at most 200); and the guesses accepted, each with a chance of 0.7.
    """
    server = Server(job)

    def arrivals(count: int) -> list[Request]:
        return [Request(job.draw_length(500, 0.8, 16, 3000), job.draw_length(50, 0.7, 4, 200)) for _ in range(count)]

    def admit(room: int) -> list[Request]:
        admitted: list[Request] = []
        while waiting and len(admitted) < room:
            if (len(admitted) + 1) * max(each.columns for each in [*admitted, waiting[0]]) > MOST_PROMPT_TOKENS:
                break
            admitted.append(waiting.pop(0))
        return admitted

    waiting = arrivals(12)
    batch = server.read(admit(MOST_REQUESTS))
    for step in range(1, 41):
        job.step()
        waiting += arrivals(job.random.randint(0, 4))
        if step % 4 == 0 and (admitted := admit(MOST_REQUESTS - len(batch.requests))):
            batch.join(server.read(admitted))
        server.write(batch)
        unfinished = [row for row, request in enumerate(batch.requests) if request.to_write > 0]
        if len(unfinished) < len(batch.requests):
            batch.keep(unfinished)
