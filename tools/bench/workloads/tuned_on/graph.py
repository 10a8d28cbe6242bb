"""Training on sampled subgraphs."""

from __future__ import annotations

import torch
from job import Job, update
from torch import Tensor, nn
from torch.nn import functional


def graph_sampled(job: Job) -> None:
    """A six-layer message-passing network in fp32 with Adam, on sampled subgraphs: nodes log-normal
    (median 30,000, at most 150,000), with 4 to 16 edges each. No two steps have the same sizes.
    """
    features, width, classes = 602, 192, 41

    def layer() -> nn.Module:
        message = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU())
        return nn.ModuleList([message, nn.Sequential(nn.Linear(2 * width, width), nn.LayerNorm(width), nn.ReLU())])

    def classify(nodes: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        hidden = first(nodes)
        for message, combine in layers:
            messages = message(torch.cat([hidden.index_select(0, sources), hidden.index_select(0, targets)], 1))
            received = torch.zeros_like(hidden).index_add_(0, targets, messages)
            hidden = hidden + combine(torch.cat([hidden, received], 1))
        return last(hidden)

    first, last = nn.Linear(features, width), nn.Linear(width, classes)
    layers = nn.ModuleList(layer() for _ in range(6))
    optimizer = torch.optim.Adam(nn.ModuleList([first, layers, last]).cuda().parameters())
    for _ in range(80):
        job.step()
        count = min(int(30_000 * job.random.lognormvariate(0, 0.7)), 150_000)
        edges = torch.zeros(2, int(count * job.random.uniform(4, 16)), dtype=torch.long, device="cuda")
        labels = torch.zeros(count, dtype=torch.long, device="cuda")
        loss = functional.cross_entropy(classify(torch.randn(count, features, device="cuda"), *edges), labels)
        update(loss, optimizer)
        loss.item()
        job.waited()
