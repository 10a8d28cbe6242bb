"""Speech recognition with beam search."""

from __future__ import annotations

import torch
from job import Job
from torch import Tensor, nn
from torch.nn import functional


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
