"""Training a denoiser on images of many shapes."""

from __future__ import annotations

import copy
from itertools import pairwise

import torch
from job import Job, update
from torch import Tensor, nn
from torch.nn import functional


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
