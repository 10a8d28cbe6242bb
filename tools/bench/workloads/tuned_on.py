"""The workloads of tests/traces/tuned-on."""

from __future__ import annotations

import copy
from itertools import pairwise

import torch
import torch.distributed as dist
from job import Job, update
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore


def fsdp2_train(job: Job) -> None:
    """A transformer of 1.4 billion weights as one of 4 ranks of real FSDP2 (`fully_shard`), on a fake
    process group: fp32 shards, bf16 compute, AdamW, batch 8 padded to a length drawn from 256 to 1536.
    """
    vocabulary, width, layers = 32000, 2560, 16
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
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


def unet_buckets(job: Job) -> None:
    """A U-Net denoiser in fp16 autocast with Adam and an averaged copy, on images in buckets of aspect
    ratio and area. A second stream uploads each batch, and every tenth step the copy samples larger images.
    """
    widths = [128, 256, 512, 1024]

    def stage(inputs: int, outputs: int) -> nn.Module:
        def layer(inputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(32, outputs), nn.SiLU()]

        return nn.Sequential(*layer(inputs), *layer(outputs))

    def denoise(net: nn.ModuleDict, image: Tensor) -> Tensor:
        skips = [net["first"](image)]
        for down in net["down"]:
            skips.append(down(functional.avg_pool2d(skips[-1], 2)))
        hidden = skips.pop()
        for up in net["up"]:
            hidden = up(torch.cat([functional.interpolate(hidden, scale_factor=2), skips.pop()], 1))
        return net["last"](hidden)

    model = nn.ModuleDict(
        {
            "first": stage(4, widths[0]),
            "down": nn.ModuleList(stage(a, b) for a, b in pairwise(widths)),
            "up": nn.ModuleList(stage(a + b, b) for a, b in pairwise(reversed(widths))),
            "last": nn.Conv2d(widths[0], 4, 1),
        }
    ).cuda()
    average, optimizer = copy.deepcopy(model).requires_grad_(False), torch.optim.Adam(model.parameters())
    uploads = torch.cuda.Stream()
    for step in range(1, 61):
        job.step()
        side, aspect = job.random.choice([128, 160, 192]), job.random.choice([0.5, 0.67, 0.75, 1, 1.33, 1.5, 2])
        shape = [8 * round(side * aspect**power / 8) for power in (0.5, -0.5)]
        with torch.cuda.stream(uploads):
            images = torch.empty(32, 4, *shape).cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(uploads)
        images.record_stream(torch.cuda.current_stream())
        noise = torch.randn_like(images)
        with torch.autocast("cuda", torch.float16):
            loss = functional.mse_loss(denoise(model, images + noise), noise)
        update(loss, optimizer)
        torch._foreach_lerp_(list(average.parameters()), [weight.detach() for weight in model.parameters()], 0.001)
        if step % 10 == 0:
            sample = torch.randn(8, 4, 384, 384, device="cuda")
            for _ in range(4):
                with torch.autocast("cuda", torch.float16):
                    sample = sample - denoise(average, sample)
            sample.cpu()
            job.waited()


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


WORKLOADS = (fsdp2_train, unet_buckets, graph_sampled)
