"""Training a model of clicks."""

from __future__ import annotations

from itertools import pairwise

import torch
from job import Job
from torch import Tensor, nn
from torch.nn import functional


def perceptron(*widths: int) -> nn.Module:
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())))


def recommender_train(job: Job) -> None:
    """A model of clicks in fp32: 18 embedding bags with sparse gradients and SGD, their pairwise products, and
    perceptrons with Adagrad, on batches of 65,536. Drawn by the script: each table's rows (1,000 to 6 million) and
    mean bag (1 to 60 ids), and each batch's ids in each table, around a mean that drifts. Every 15th step scores
    three batches of another size, and sorts the scores.
    """
    width, numeric = 128, 96
    with torch.device("cuda"):
        sizes = [int(1000 * 6000 ** job.random.random()) for _ in range(18)]
        tables = nn.ModuleList(nn.EmbeddingBag(size, width, mode="sum", sparse=True) for size in sizes)
        pairs = torch.triu_indices(len(tables) + 1, len(tables) + 1, 1)
        pairs = pairs[0] * (len(tables) + 1) + pairs[1]
        bottom = perceptron(numeric, 512, 256, width)
        top = nn.Sequential(perceptron(width + len(pairs), 1024, 1024, 512, 256), nn.Linear(256, 1))
    bags = [60 ** job.random.random() for _ in tables]
    optimizers = [
        torch.optim.SGD(tables.parameters(), 0.01),
        torch.optim.Adagrad([*bottom.parameters(), *top.parameters()]),
    ]

    def score(examples: int, drift: float) -> Tensor:
        features = [bottom(torch.empty(examples, numeric).cuda(non_blocking=True))]
        for table, bag in zip(tables, bags, strict=True):
            count = int(examples * bag * drift * job.random.uniform(0.85, 1.15))
            ids, starts = (torch.zeros(size, dtype=torch.int32).cuda(non_blocking=True) for size in (count, examples))
            features.append(table(ids, starts))
        stacked = torch.stack(features, 1)
        products = (stacked @ stacked.mT).flatten(1).index_select(1, pairs)
        return top(torch.cat([features[0], products], 1))[:, 0]

    drift = 1.0
    for step in range(1, 46):
        job.step()
        drift = min(max(drift * job.random.uniform(0.88, 1.14), 0.6), 1.5)
        loss = functional.binary_cross_entropy_with_logits(score(65536, drift), torch.zeros(65536, device="cuda"))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 15 == 0:
            with torch.no_grad():
                torch.cat([score(200_000, drift) for _ in range(3)]).argsort().cpu()
            job.waited()
