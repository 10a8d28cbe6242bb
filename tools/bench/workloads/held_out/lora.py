"""Fine-tuning a frozen decoder through adapters of low rank."""

from __future__ import annotations

import torch
from job import Job
from layers import allocate, autocast, upload
from llama import Decoder, Perceptron
from torch import Tensor, nn

VOCABULARY, WIDTH, INNER, LAYERS, KEY_HEADS = 152064, 3584, 18944, 28, 4
RANK, BATCH, ACCUMULATED = 16, 4, 2


class Adapted(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, RANK, bias=False, device="cuda")
        self.up = nn.Linear(RANK, frozen.out_features, bias=False, device="cuda")

    def forward(self, hidden: Tensor) -> Tensor:
        return self.frozen(hidden).add(self.up(self.down(hidden)), alpha=2)


def lora_finetune(job: Job) -> None:
    """LoRA on a frozen decoder of 7.6 billion weights in bf16, with 152,064 words, on one stream: fp32 adapters of
    rank 16 on queries and values, autocast, checkpointed layers, logits in fp32, clipped gradients and fused AdamW.
    A step adds up two batches of 4 examples, each batch padded to its longest. After the fourth step, two batches of
    8 are evaluated. Drawn by the script: each example's length (log-normal, median 600, from 32 to 2,048).
    Autocast's cache of weights is off.
    """
    model = allocate(
        lambda: Decoder(VOCABULARY, WIDTH, LAYERS, KEY_HEADS, lambda: Perceptron(WIDTH, INNER)), torch.bfloat16
    )
    model.requires_grad_(False).checkpointed = True
    for layer in model.layers:
        layer.attention.query, layer.attention.value = Adapted(layer.attention.query), Adapted(layer.attention.value)
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(adapters, fused=True)

    def loss_of(examples: int) -> Tensor:
        longest = max(job.draw_length(600, 0.7, 32, 2048) for _ in range(examples))
        with autocast():
            return model.loss(upload(examples, longest))

    for step in range(1, 7):
        job.step()
        total = torch.zeros((), device="cuda")
        for _ in range(ACCUMULATED):
            loss = loss_of(BATCH) / ACCUMULATED
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(adapters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total.item()
        job.waited()
        if step == 4:
            model.eval()
            with torch.no_grad():
                torch.stack([loss_of(2 * BATCH) for _ in range(2)]).mean().item()
            job.waited()
            model.train()
