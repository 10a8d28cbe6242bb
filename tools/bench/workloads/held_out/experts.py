"""Training a mixture of experts that are spread over ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from job import Job, join_fake_group
from layers import allocate, upload
from llama import Decoder, Perceptron
from torch import Tensor, nn

RANKS, LOCAL_EXPERTS, CHOICES = 8, 8, 6
VOCABULARY, WIDTH, INNER, LAYERS, KEY_HEADS = 102400, 2048, 1408, 10, 16
BATCH, LENGTH = 2, 4096


class Exchange(torch.autograd.Function):  # type: ignore[misc]  # mypy runs without torch
    """An all-to-all of rows. How they divide among the other ranks does not affect memory, so the parts are even."""

    @staticmethod
    def forward(context: Any, sent: Tensor, count: int) -> Tensor:
        def parts(rows: Tensor) -> list[int]:
            return [len(part) for part in rows.tensor_split(RANKS)]

        context.count = len(sent)
        received = sent.new_empty(count, WIDTH)
        dist.all_to_all_single(received, sent.contiguous(), parts(received), parts(sent))
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return Exchange.apply(gradient, context.count), None


class Mixture(nn.Module):  # type: ignore[misc]  # mypy runs without torch
    def __init__(self, job: Job, network: torch.cuda.Stream) -> None:
        super().__init__()
        self._job, self._network = job, network
        self._popularity = [job.random.lognormvariate(0, 0.3) for _ in range(LOCAL_EXPERTS)]
        self.router = nn.Linear(WIDTH, RANKS * LOCAL_EXPERTS, bias=False)
        self.experts = nn.ModuleList(Perceptron(WIDTH, INNER) for _ in range(LOCAL_EXPERTS))
        self.shared = Perceptron(WIDTH, 2 * INNER)

    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(1).topk(CHOICES)
        order = chosen.flatten().argsort(stable=True)
        loads = self._loads(chosen.flatten())
        received = self._exchange(tokens.index_select(0, order // CHOICES), sum(loads))
        shared = self.shared(tokens)
        torch.cuda.current_stream().wait_stream(self._network)
        answers = torch.cat([expert(rows) for expert, rows in zip(self.experts, received.split(loads), strict=True)])
        returned = self._exchange(answers, len(order))
        torch.cuda.current_stream().wait_stream(self._network)
        weighted = returned * weights.flatten()[order, None].to(returned.dtype)
        return shared.index_add(0, order // CHOICES, weighted).view_as(hidden)

    def _loads(self, chosen: Tensor) -> list[int]:
        """Waits for the rows that each local expert will get, and answers with drawn ones."""
        sent = chosen.new_zeros(RANKS * LOCAL_EXPERTS).index_add_(0, chosen, torch.ones_like(chosen))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        received.cpu()
        self._job.waited()
        mean = len(chosen) / LOCAL_EXPERTS
        return [int(mean * share * self._job.random.lognormvariate(0, 0.15)) for share in self._popularity]

    def _exchange(self, sent: Tensor, count: int) -> Tensor:
        self._network.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._network):
            received = Exchange.apply(sent, count)
        sent.record_stream(self._network)
        received.record_stream(torch.cuda.current_stream())
        return received


def experts_train(job: Job) -> None:
    """A mixture of experts as one of 8 expert-parallel ranks, on a fake process group, in bf16 with fused AdamW. Each
    of 10 layers has a shared expert and 64 routed ones, 8 of them here, and a token goes to 6. A step is 2 packed
    sequences of 4,096 tokens, and no token is dropped. The all-to-alls of tokens and the all-reduce of the dense
    gradients run on a second stream. Drawn by the script: the rows that each expert gets, log-normal around a
    popularity of its own. Nothing is exchanged, and there are no buffers of NCCL's.
    """
    join_fake_group(RANKS)
    network = torch.cuda.Stream()
    model = allocate(
        lambda: Decoder(VOCABULARY, WIDTH, LAYERS, KEY_HEADS, lambda: Mixture(job, network)), torch.bfloat16
    )
    dense = [weight for name, weight in model.named_parameters() if ".experts." not in name]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(12):
        job.step()
        loss = model.loss(upload(BATCH, LENGTH))
        loss.backward()
        network.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(network):
            for weight in dense:
                dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        torch.cuda.current_stream().wait_stream(network)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        job.waited()
