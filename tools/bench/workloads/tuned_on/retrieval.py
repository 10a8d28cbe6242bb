"""Serving searches, with reranking, over an index that changes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from job import Job
from layers import encoder, for_serving
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, WIDTH, PASSAGE_TOKENS = 50368, 1024, 320
MOST_CANDIDATES, MOST_SEGMENTS = 600, 6
PAIRS_A_REQUEST, PAIRS_A_STEP = 48, 512


@dataclass(eq=False)
class Segment:
    """A part of the index: a vector and the tokens of each passage."""

    vectors: Tensor
    tokens: Tensor

    def __len__(self) -> int:
        return len(self.vectors)


@dataclass(eq=False)
class Request:
    """A query joined to each of its candidates and embedded, and the scores of those reranked so far."""

    pairs: Tensor
    scores: Tensor
    scored: int = 0


class Index:
    def __init__(self) -> None:
        self._segments: list[Segment] = []

    def add(self, passages: int) -> None:
        vectors = torch.empty(passages, WIDTH, dtype=torch.half, device="cuda")
        self._segments.append(Segment(vectors, vectors.new_empty(passages, PASSAGE_TOKENS, dtype=torch.int32)))
        if len(self._segments) > MOST_SEGMENTS:
            self._segments.sort(key=len)
            smallest = self._segments[:3]
            vectors, tokens = torch.cat([s.vectors for s in smallest]), torch.cat([s.tokens for s in smallest])
            self._segments[:3] = [Segment(vectors, tokens)]

    def search(self, queries: Tensor) -> Tensor:
        """The tokens of each query's best passages, best first."""
        scores, found = [], []
        for segment in self._segments:
            best, rows = (queries @ segment.vectors.T).topk(MOST_CANDIDATES)
            scores.append(best)
            found.append(segment.tokens[rows])
        ranks = torch.cat(scores, 1).topk(MOST_CANDIDATES).indices
        return torch.cat(found, 1).gather(1, ranks[:, :, None].expand(-1, -1, PASSAGE_TOKENS))


def retrieval_rerank(job: Job) -> None:
    """Dense retrieval and reranking in fp16. A step embeds the queries that have arrived, searches every segment of
    the index, and reranks one padded batch of at most 512 pairs, 48 from each waiting request. A request keeps its
    embedded pairs until it is answered or cancelled. New passages come as segments, and past six the three smallest
    are merged. Drawn by the script: arrivals, in bursts; cancellations; queries (8 to 64 tokens); each request's 20 to
    600 candidates and their length (64 to 320); and the segments' sizes. A new segment is allocated, and not filled.
    """
    embedder = for_serving(lambda: nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder(WIDTH, 4)))
    words, reranker, head = for_serving(
        lambda: nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), encoder(WIDTH, 6), nn.Linear(WIDTH, 1)])
    )
    index = Index()
    for _ in range(4):
        index.add(job.random.randint(150_000, 500_000))
    waiting: list[Request] = []

    def admit(arrivals: int) -> None:
        lengths = [job.random.randint(8, 64) for _ in range(arrivals)]
        queries = torch.zeros(arrivals, max(lengths), dtype=torch.int32).cuda(non_blocking=True)
        found = index.search(functional.normalize(embedder(queries).mean(1)))
        for query, length, passages in zip(queries, lengths, found, strict=True):
            count = round(20 * (MOST_CANDIDATES / 20) ** job.random.random())
            candidates = passages[:count, : job.random.randint(64, PASSAGE_TOKENS)]
            pairs = words(torch.cat([query[:length].expand(count, -1), candidates], 1))
            waiting.append(Request(pairs, pairs.new_empty(count)))

    def rerank() -> None:
        pieces: dict[Request, Tensor] = {}
        room = PAIRS_A_STEP
        for request in waiting:
            if room:
                pieces[request] = request.pairs[request.scored :][: min(PAIRS_A_REQUEST, room)]
                room -= len(pieces[request])
        longest = max(piece.shape[1] for piece in pieces.values())
        batch = torch.cat([functional.pad(piece, (0, 0, 0, longest - piece.shape[1])) for piece in pieces.values()])
        scores = head(reranker(batch)[:, 0])[:, 0].split([len(piece) for piece in pieces.values()])
        for request, part in zip(pieces, scores, strict=True):
            request.scores[request.scored :][: len(part)] = part
            request.scored += len(part)

    def retire() -> None:
        answers = [request.scores.topk(10).indices for request in waiting if request.scored == len(request.pairs)]
        if answers:
            torch.stack(answers).cpu()
            job.waited()
        waiting[:] = [each for each in waiting if each.scored < len(each.pairs) and job.random.random() > 0.03]

    busy = False
    for _ in range(90):
        job.step()
        busy ^= job.random.random() < (0.25 if busy else 0.1)
        if job.random.random() < 0.15:
            index.add(job.random.randint(10_000, 120_000))
        if arrivals := job.random.randint(0 if waiting else 1, 14 if busy else 3):
            admit(arrivals)
        rerank()
        retire()
