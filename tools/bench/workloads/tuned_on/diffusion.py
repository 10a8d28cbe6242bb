"""Serving text-to-image requests with three models that run side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from job import Job
from layers import convolution, encoder, for_serving
from torch import Tensor, nn
from torch.nn import functional

WIDTH, LATENT_CHANNELS, PATCH = 4096, 16, 2
PIXELS_A_PATCH, MOST_PIXELS = 16, 16_000_000


@dataclass
class Handover:
    """What one model made for the next, and the order's images, rows of patches and columns of patches."""

    shape: tuple[int, int, int]
    tensor: Tensor
    ready: torch.cuda.Event

    def take(self) -> Tensor:
        torch.cuda.current_stream().wait_event(self.ready)
        self.tensor.record_stream(torch.cuda.current_stream())
        return self.tensor


def build_denoiser() -> nn.Module:
    values = LATENT_CHANNELS * PATCH**2
    blocks = (
        nn.TransformerDecoderLayer(WIDTH, 32, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        for _ in range(8)
    )
    return nn.ModuleList([nn.Linear(values, WIDTH), nn.ModuleList(blocks), nn.Linear(WIDTH, values)])


def build_decoder() -> nn.Module:
    def residual(width: int) -> nn.Module:
        return nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(True), convolution(width, width))

    widths = [512, 512, 256, 128]
    levels = (nn.ModuleList([convolution(wider, width), residual(width)]) for wider, width in pairwise(widths))
    return nn.ModuleList([convolution(LATENT_CHANNELS, widths[0]), nn.ModuleList(levels), convolution(widths[-1], 3)])


class Service:
    """A worker for each model. A worker yields wherever the host turns to the next one."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reader = for_serving(lambda: nn.Sequential(nn.Embedding(32128, WIDTH), encoder(WIDTH, 10)))
        self._denoiser, self._decoder = for_serving(build_denoiser), for_serving(build_decoder)
        self._prompts: deque[Handover] = deque()
        self._latents: deque[Handover] = deque()

    def read(self) -> Iterator[None]:
        random = self._job.random
        rows, columns = 4 * random.randint(8, 32), 4 * random.randint(8, 32)
        images = min(random.randint(1, 12), MOST_PIXELS // (rows * columns * PIXELS_A_PATCH**2))
        # Guidance needs a second, negative prompt for each image.
        hidden = torch.zeros(2 * images, random.randint(16, 512), dtype=torch.long).cuda(non_blocking=True)
        words, transformer = self._reader
        hidden = words(hidden)
        for layer in transformer.layers:
            yield
            hidden = layer(hidden)
        self._prompts.append(Handover((images, rows, columns), hidden, torch.cuda.current_stream().record_event()))

    def denoise(self) -> Iterator[None]:
        if not self._prompts:
            return
        order = self._prompts.popleft()
        (images, rows, columns), prompts = order.shape, order.take()
        first, blocks, last = self._denoiser
        latents = torch.randn(images, rows * columns, first.in_features, dtype=torch.half, device="cuda")
        passes = self._job.random.randint(1, 4)
        for _ in range(passes):
            hidden = first(latents.repeat(2, 1, 1))
            for block in blocks:
                yield
                hidden = block(hidden, prompts)
            latents = latents - torch.lerp(*last(hidden).chunk(2), 4.0) / passes
            del hidden
        self._latents.append(Handover(order.shape, latents, torch.cuda.current_stream().record_event()))

    def decode(self) -> Iterator[None]:
        if not self._latents:
            return
        order = self._latents.popleft()
        first, levels, last = self._decoder
        hidden = first(functional.pixel_shuffle(order.take().mT.unflatten(2, order.shape[1:]).contiguous(), PATCH))
        for narrow, residual in levels:
            yield
            hidden = narrow(functional.interpolate(hidden, scale_factor=2))
            yield
            hidden = hidden + residual(hidden)
        hidden = last(hidden).mul_(255).clamp_(0, 255).byte()
        yield
        hidden.cpu()
        self._job.waited()


def diffusion_serve(job: Job) -> None:
    """Text to image in fp16, with three models on a stream each: a text encoder of 2.1 billion weights, a denoising
    transformer of 2.1 billion with guidance, and a convolutional decoder on the default stream. In a step one order
    is read, the one before it denoised, and the one before that decoded and fetched. One thread takes the models in
    turn, a layer at a time, where a server might have three. Drawn by the script: an order's sides (512 to 2,048), its
    1 to 12 images, within 16 million pixels, its prompts' length (16 to 512) and its 1 to 4 denoising passes.
    """
    service = Service(job)
    denoising, reading = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(28):
        job.step()
        workers = {
            torch.cuda.default_stream(): service.decode(),
            denoising: service.denoise(),
            reading: service.read(),
        }
        while workers:
            for stream, worker in list(workers.items()):
                with torch.cuda.stream(stream):
                    try:
                        next(worker)
                    except StopIteration:
                        del workers[stream]
