"""Training a model of protein structure."""

from __future__ import annotations

import torch
from job import Job, update
from layers import allocate
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

ALIGNMENT_WIDTH, PAIR_WIDTH, OUTER_WIDTH, HEADS = 256, 128, 32, 8
LETTERS, OFFSETS, DISTANCE_BINS = 23, 65, 64


class RowAttention(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    """Gated attention within each row, biased by the pairs. Its weights are a tensor: rows x heads x length^2."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width, bias=False))
        self.bias, self.output = nn.Linear(PAIR_WIDTH, HEADS, bias=False), nn.Linear(width, width, bias=False)

    def forward(self, rows: Tensor, pairs: Tensor) -> Tensor:
        queries, keys, values, gates = self.project(rows).unflatten(2, (4, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.mT).add_(self.bias(pairs).permute(2, 0, 1)).softmax(3)
        return self.output((weights @ values * gates.sigmoid()).transpose(1, 2).flatten(2))


class Block(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self) -> None:
        super().__init__()
        self.alignment_attention, self.pair_attention = RowAttention(ALIGNMENT_WIDTH), RowAttention(PAIR_WIDTH)
        self.to_outer = nn.Linear(ALIGNMENT_WIDTH, 2 * OUTER_WIDTH)
        self.from_outer = nn.Linear(OUTER_WIDTH**2, PAIR_WIDTH)
        self.to_edges = nn.Sequential(nn.LayerNorm(PAIR_WIDTH), nn.Linear(PAIR_WIDTH, 4 * PAIR_WIDTH), nn.GLU())
        self.from_triangles = nn.Sequential(nn.LayerNorm(PAIR_WIDTH), nn.Linear(PAIR_WIDTH, PAIR_WIDTH))
        self.transition = nn.Sequential(
            nn.Linear(PAIR_WIDTH, 4 * PAIR_WIDTH), nn.ReLU(), nn.Linear(4 * PAIR_WIDTH, PAIR_WIDTH)
        )

    def forward(self, alignment: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        alignment = alignment + self.alignment_attention(alignment, pairs)
        left, right = self.to_outer(alignment).chunk(2, 2)
        pairs = pairs + self.from_outer(torch.einsum("sia,sjb->ijab", left / len(alignment), right).flatten(2))
        pairs = pairs + self.from_triangles(torch.einsum("ikc,jkc->ijc", *self.to_edges(pairs).chunk(2, 2)))
        pairs = pairs + self.pair_attention(pairs, pairs)
        # Transposing makes the next block work on the pairs' other axis.
        return alignment, (pairs + self.transition(pairs)).transpose(0, 1).contiguous()


class Model(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self) -> None:
        super().__init__()
        self.letters, self.offsets = nn.Linear(LETTERS, ALIGNMENT_WIDTH), nn.Linear(OFFSETS, PAIR_WIDTH)
        self.recycle = nn.LayerNorm(PAIR_WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.to_letters, self.to_distances = nn.Linear(ALIGNMENT_WIDTH, LETTERS), nn.Linear(PAIR_WIDTH, DISTANCE_BINS)

    def forward(self, letters: Tensor, offsets: Tensor, recycled: Tensor) -> tuple[Tensor, Tensor]:
        alignment, pairs = self.letters(letters), self.offsets(offsets) + self.recycle(recycled)
        for block in self.blocks:
            alignment, pairs = checkpoint(block, alignment, pairs, use_reentrant=False)
        return alignment, pairs


def protein_train(job: Job) -> None:
    """A model of protein structure in bf16 with fused Adam, on one stream: four checkpointed blocks over an alignment
    and a representation of every pair of residues, with outer products, triangle products, and attention whose
    weights grow with the cube of the length. A step is one protein. Its pairs are recycled without gradients, and a
    last pass learns distances and letters. Drawn by the script: the length (log-normal, median 450, from 64 to 832),
    the alignment's 32 to 512 sequences, and the 0 to 3 recycling passes. There are no data, and no 3D coordinates.
    """
    model = allocate(Model, torch.bfloat16)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def upload(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16).cuda(non_blocking=True)

    def error(logits: Tensor) -> Tensor:
        logits = logits.flatten(0, 1).float()
        return functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long))

    def loss_of(length: int, sequences: int, recycles: int) -> Tensor:
        letters, offsets = upload(sequences, length, LETTERS), upload(length, length, OFFSETS)
        pairs = offsets.new_zeros(length, length, PAIR_WIDTH)
        with torch.no_grad():
            for _ in range(recycles):
                pairs = model(letters, offsets, pairs)[1]
        alignment, pairs = model(letters, offsets, pairs)
        return error(model.to_letters(alignment)) + error(model.to_distances(pairs + pairs.transpose(0, 1)))

    for _ in range(16):
        job.step()
        length = min(max(int(450 * job.random.lognormvariate(0, 0.45)), 64), 832)
        loss = loss_of(length, round(32 * 16 ** job.random.random()), job.random.randint(0, 3))
        update(loss, optimizer)
        loss.item()
        job.waited()
