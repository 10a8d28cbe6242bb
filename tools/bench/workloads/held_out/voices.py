"""Serving text to speech with several workers that share one model."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import torch
from job import Job
from layers import encoder, for_serving, upload
from torch import Tensor, nn
from torch.nn import functional

PHONEMES, VOICES, WIDTH, BANDS = 256, 1000, 1024, 100
WORKERS, MOST_SENTENCES, FRAMES_A_PHONEME = 3, 32, 7


class Residual(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, width: int, side: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv1d(width, width, side, padding=dilation * (side // 2), dilation=dilation) for dilation in (1, 3)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        for convolution in self.convolutions:
            hidden = hidden + convolution(functional.leaky_relu(hidden, 0.1))
        return hidden


class Upsampling(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, inputs: int, factor: int) -> None:
        super().__init__()
        self.stretch = nn.ConvTranspose1d(inputs, inputs // 2, 2 * factor, factor, factor // 2)
        self.branches = nn.ModuleList(Residual(inputs // 2, side) for side in (3, 7, 11))

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.stretch(functional.leaky_relu(hidden, 0.1))
        total = self.branches[0](hidden)
        for branch in self.branches[1:]:
            total += branch(hidden)
        return total / len(self.branches)


class Speaker(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self) -> None:
        super().__init__()
        self.phonemes, self.voices = nn.Embedding(PHONEMES, WIDTH), nn.Embedding(VOICES, WIDTH)
        self.reader, self.durations = encoder(WIDTH, 6), nn.Linear(WIDTH, 1)
        self.spectrum = nn.Sequential(encoder(WIDTH, 8), nn.Linear(WIDTH, BANDS))
        stages = (Upsampling(1024 >> index, factor) for index, factor in enumerate([8, 8, 2, 2]))
        last = nn.Sequential(nn.LeakyReLU(), nn.Conv1d(64, 1, 7, padding=3), nn.Tanh())
        self.vocoder = nn.ModuleList([nn.Conv1d(BANDS, 1024, 7, padding=3), *stages, last])


def speak(job: Job, model: Speaker, worker: int, sentences: list[int]) -> Iterator[None]:
    """One batch of sentences of these lengths. It yields wherever the host turns to the next worker."""
    hidden = model.reader(model.phonemes(upload(len(sentences), max(sentences))))
    hidden = hidden + model.voices(upload(len(sentences), 1))
    ends = model.durations(hidden)[:, :, 0].float().exp().ceil().long().cumsum(1)
    yield
    ends[:, -1].cpu()
    job.waited(worker)
    frames = max(int(length * FRAMES_A_PHONEME * job.random.uniform(0.8, 1.2)) for length in sentences)
    sources = torch.searchsorted(ends, torch.arange(frames, device="cuda").repeat(len(sentences), 1), right=True)
    hidden = hidden.gather(1, sources.clamp_(max=max(sentences) - 1)[:, :, None].expand(-1, -1, WIDTH))
    hidden = model.spectrum(hidden).mT
    for stage in model.vocoder:
        yield
        hidden = stage(hidden)
    samples = (hidden.float() * 32767).short()
    yield
    samples.cpu()
    job.waited(worker)


def voices_serve(job: Job) -> None:
    """Text to speech at 24 kHz in fp16: transformers that predict durations and a spectrum, as FastSpeech's do, and a
    vocoder like HiFi-GAN. Three workers share the weights, with a stream each. An idle one takes up to 32 waiting
    sentences, padded to the longest, and that starts a step. It waits for its own stream to read the durations and
    the sound, and the `s` lines name that stream. One thread takes the workers in turn, a stage at a time, where a
    server might have three. Drawn by the script: arrivals, at a rate that drifts; each sentence's phonemes
    (log-normal, median 70, at most 300); and its pace.
    """
    model = for_serving(Speaker)
    streams = {worker: torch.cuda.Stream() for worker in range(1, WORKERS + 1)}
    running: dict[int, Iterator[None]] = {}
    waiting: deque[int] = deque()
    rate = 5.0
    for _ in range(360):
        rate = min(max(rate * job.random.lognormvariate(0, 0.15), 1), 12)
        waiting.extend(job.draw_length(70, 0.6, 8, 300) for _ in range(round(job.random.expovariate(1 / rate))))
        for worker, stream in streams.items():
            if waiting and worker not in running:
                job.step()
                sentences = [waiting.popleft() for _ in range(min(len(waiting), MOST_SENTENCES))]
                running[worker] = speak(job, model, worker, sentences)
            if worker in running:
                with torch.cuda.stream(stream):
                    try:
                        next(running[worker])
                    except StopIteration:
                        del running[worker]
