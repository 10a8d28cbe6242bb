"""The workloads of tests/traces/held-out. They are a fair test only while no constant is chosen by them."""

from __future__ import annotations

from unittest.mock import patch

import torch
import torch.distributed as dist
from job import Job, update
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore


def fsdp1_translate(job: Job) -> None:
    """An encoder-decoder of 1.7 billion weights as one of 8 ranks of real FSDP1, on a fake process group:
    fp32 shards, bf16 compute, AdamW, batch 16 padded to a source length drawn from 64 to 512. Each wait
    of FSDP's rate limiter, which is for an event, is written as a wait for the whole stream.
    """
    vocabulary, width = 64000, 2048
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())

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


def speech_beam(job: Job) -> None:
    """Speech recognition in fp16: 4 to 24 clips of 5 to 30 s are encoded, then decoded with 5 beams for 8 to 24
    tokens. Each token extends and reorders the caches, and a finished clip's rows are dropped from them.
    """
    vocabulary, width, heads, layers, beams = 51865, 1280, 20, 8, 5
    with torch.device("cuda"):
        listen = nn.Sequential(
            nn.Linear(160, width), *(nn.TransformerEncoderLayer(width, heads, 4 * width) for _ in range(12))
        )
        words, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        decoder = nn.ModuleList(
            nn.ModuleList(nn.Linear(width, times * width) for times in (3, 1, 2)) for _ in range(layers)
        )
    nn.ModuleList([listen, words, head, decoder]).half().requires_grad_(False)

    def attend(query: Tensor, cache: Tensor) -> Tensor:
        parts = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (query, *cache.chunk(2, 2))]
        return functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    for _ in range(16):
        job.step()
        clips, frames = job.random.randint(4, 24), job.random.randint(250, 1500)
        heard = listen(torch.randn(frames, clips, 160, dtype=torch.half, device="cuda")).transpose(0, 1)
        audio = [of_audio(heard).repeat_interleave(beams, 0) for _, _, of_audio in decoder]
        past = [heard.new_empty(clips * beams, 0, 2 * width) for _ in decoder]
        del heard
        for _ in range(job.random.randint(8, 24)):
            rows = torch.zeros(clips * beams, dtype=torch.long, device="cuda")
            hidden = words(rows[:, None])
            for index, (own, ask, _) in enumerate(decoder):
                query, new = own(hidden).split([width, 2 * width], 2)
                past[index] = torch.cat([past[index].index_select(0, rows), new], 1)
                hidden = hidden + attend(query, past[index])
                hidden = hidden + attend(ask(hidden), audio[index])
            head(hidden).float().log_softmax(2).view(clips, -1).amax(1).cpu()
            job.waited()
            if clips > 1 and job.random.random() < 0.3:
                clips -= 1
                for index in range(layers):
                    audio[index] = audio[index][beams:].clone()
        del audio, past


def points_densify(job: Job) -> None:
    """Fits a cloud of points to views, as Gaussian splatting does: from 1 million points with 59 values each,
    in fp32 with Adam. Every tenth step adds up to 18% more, and makes the weights and Adam's state anew.
    """
    points = [torch.randn(1_000_000, size, device="cuda", requires_grad=True) for size in (3, 3, 4, 1, 48)]
    optimizer = torch.optim.Adam(points)

    def render(visible: Tensor, pixels: int) -> Tensor:
        place, scale, turn, opacity, harmonics = (values.index_select(0, visible) for values in points)
        shape = functional.normalize(turn)[:, :3, None] * scale.exp()[:, None, :]
        colour = (harmonics.view(-1, 3, 16) * place.sum(1).view(-1, 1, 1)).sum(2)
        splats = (shape * colour[:, None]).sum(2) * opacity.sigmoid()
        hits = visible.new_zeros(int(len(visible) * job.random.uniform(3, 12)))
        return splats.new_zeros(pixels, 3).index_add(0, hits, splats.index_select(0, hits))

    def extended(values: Tensor, count: int) -> Tensor:
        return torch.cat([values.detach(), values.new_zeros(count, values.shape[1])])

    for step in range(1, 251):
        job.step()
        visible = torch.zeros(int(len(points[0]) * job.random.uniform(0.2, 0.9)), dtype=torch.long, device="cuda")
        photo = torch.empty(job.random.choice([1280 * 720, 1600 * 1066, 1920 * 1080]), 3, device="cuda")
        loss = functional.l1_loss(render(visible, len(photo)), photo)
        update(loss, optimizer)
        if step % 10 == 0:
            loss.item()
            job.waited()
            count = int(len(points[0]) * job.random.uniform(0.02, 0.18))
            for index, values in enumerate(points):
                state = optimizer.state.pop(values)
                points[index] = extended(values, count).requires_grad_()
                state.update({name: extended(state[name], count) for name in ("exp_avg", "exp_avg_sq")})
                optimizer.state[points[index]] = state
            optimizer.param_groups[0]["params"] = list(points)
            del values


WORKLOADS = (fsdp1_translate, speech_beam, points_densify)
