"""Training a translator with FSDP1."""

from __future__ import annotations

from unittest.mock import patch

import torch
from job import Job, join_fake_group, update
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional


def fsdp1_translate(job: Job) -> None:
    """An encoder-decoder of 1.7 billion weights as one of 8 ranks of real FSDP1, on a fake process group:
    fp32 shards, bf16 compute, AdamW, batch 16 padded to a source length drawn from 64 to 512. Each wait
    of FSDP's rate limiter, which is for an event, is written as a wait for the whole stream.
    """
    vocabulary, width = 64000, 2048
    join_fake_group(8)

    def shard(module: nn.Module) -> nn.Module:
        return FullyShardedDataParallel(
            module,
            auto_wrap_policy=ModuleWrapPolicy([nn.TransformerEncoderLayer, nn.TransformerDecoderLayer]),
            mixed_precision=MixedPrecision(torch.bfloat16, torch.float32),
            param_init_fn=lambda part: part.to_empty(device="cuda", recurse=False),
            device_id=0,
        )

    with torch.device("meta"):
        model = nn.Transformer(width, 16, 12, 12, 4 * width, batch_first=True)
        words, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
    model, words, head = shard(model), shard(words), shard(head)
    optimizer = torch.optim.AdamW(nn.ModuleList([model, words, head]).parameters())
    for _ in range(12):
        job.step()
        length = job.random.randint(64, 512)
        text = torch.zeros(16, length + int(length * job.random.uniform(0.7, 1.1)), dtype=torch.long, device="cuda")
        with patch.object(torch.cuda.Event, "synchronize", lambda _: job.waited()):
            embedded = words(text)
            logits = head(model(embedded[:, :length], embedded[:, length:]))
            loss = functional.cross_entropy(logits.flatten(0, 1), text[:, length:].flatten())
            del embedded, logits
            update(loss, optimizer)
        loss.item()
        job.waited()
