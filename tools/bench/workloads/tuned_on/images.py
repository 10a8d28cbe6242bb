"""Serving several image models from one process."""

from __future__ import annotations

from collections.abc import Callable

import torch
from job import Job
from layers import convolution, encoder, for_serving
from torch import Tensor, nn
from torch.nn import functional

RESIDENT_MODELS = 3


def embedder(width: int, depth: int) -> nn.Module:
    return nn.ModuleList([nn.Conv2d(3, width, 16, 16), encoder(width, depth)])


def embed(model: nn.Module, images: Tensor) -> Tensor:
    patches, transformer = model
    return functional.normalize(transformer(patches(images).flatten(2).transpose(1, 2)).mean(1))


def upscaler(width: int, depth: int) -> nn.Module:
    blocks = (nn.Sequential(convolution(width, width), nn.ReLU(True), convolution(width, width)) for _ in range(depth))
    last = nn.Sequential(convolution(width, 4 * width), nn.PixelShuffle(2), convolution(width, 3))
    return nn.ModuleList([convolution(3, width), nn.ModuleList(blocks), last])


def upscale(model: nn.Module, images: Tensor) -> Tensor:
    first, blocks, last = model
    hidden = first(images)
    for block in blocks:
        hidden = hidden + block(hidden)
    return last(hidden).mul_(255).clamp_(0, 255).byte()


def images_serve(job: Job) -> None:
    """A server of five fp16 image models, of which the three last used stay on the device: three vision transformers
    that embed, and two convolutional networks that double an image's size. A step is one batch. Drawn by the script:
    the model, the size of each uploaded photo, the batch's sides (224 to 768), and its 1 to 96 images, within a cap on
    pixels. A model that is loaded is allocated, and no weights are copied.
    """
    # Each model's share of the batches, how it is built and run, and the most pixels in one of its batches.
    catalogue: list[tuple[int, Callable[[], nn.Module], Callable[[nn.Module, Tensor], Tensor], int]] = [
        (8, lambda: embedder(768, 12), embed, 24_000_000),
        (4, lambda: embedder(1024, 16), embed, 16_000_000),
        (1, lambda: embedder(1536, 20), embed, 10_000_000),
        (4, lambda: upscaler(48, 6), upscale, 3_000_000),
        (1, lambda: upscaler(128, 12), upscale, 1_200_000),
    ]
    resident: dict[int, nn.Module] = {}

    def load(index: int) -> nn.Module:
        if index in resident:
            resident[index] = resident.pop(index)
            return resident[index]
        if len(resident) == RESIDENT_MODELS:
            del resident[next(iter(resident))]
        resident[index] = for_serving(catalogue[index][1])
        return resident[index]

    def photo(shape: tuple[int, int]) -> Tensor:
        height = job.random.randint(400, 3000)
        pixels = torch.empty(1, 3, height, int(height * job.random.uniform(0.6, 1.8)), dtype=torch.uint8)
        return functional.interpolate(pixels.cuda(non_blocking=True).half(), shape, mode="bilinear").div_(255)

    for _ in range(84):
        job.step()
        [index] = job.random.choices(range(len(catalogue)), [share for share, *_ in catalogue])
        *_, run, most_pixels = catalogue[index]
        shape = 32 * job.random.randint(7, 24), 32 * job.random.randint(7, 24)
        count = min(round(96 ** job.random.random()), most_pixels // (shape[0] * shape[1]))
        run(load(index), torch.cat([photo(shape) for _ in range(count)])).cpu()
        job.waited()
