"""The workloads of tests/traces/tuned-on."""

from __future__ import annotations

import copy
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.distributed as dist
from job import Job, update
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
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


WORKLOADS = (fsdp2_train, unet_buckets, graph_sampled, fsdp1_translate, speech_beam, points_densify)
