"""Training with FSDP2."""

from __future__ import annotations

import torch
from job import Job, join_fake_group, update
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional


def fsdp2_train(job: Job) -> None:
    """A transformer of 1.4 billion weights as one of 4 ranks of real FSDP2 (`fully_shard`), on a fake
    process group: fp32 shards, bf16 compute, AdamW, batch 8 padded to a length drawn from 256 to 1536.
    """
    vocabulary, width, layers = 32000, 2560, 16
    join_fake_group(4)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    with torch.device("meta"):
        blocks = [
            nn.TransformerEncoderLayer(width, 20, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        ]
        model = nn.Sequential(
            nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        )
    for module in [*blocks, model]:
        fully_shard(module, mp_policy=policy)
    model.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        job.step()
        text = torch.zeros(8, job.random.randint(256, 1536), dtype=torch.long, device="cuda")
        loss = functional.cross_entropy(model(text).flatten(0, 1).float(), text.flatten())
        update(loss, optimizer)
        loss.item()
        job.waited()
