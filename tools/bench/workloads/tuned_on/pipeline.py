"""One stage of pipeline-parallel training."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

import torch
import torch.distributed as dist
from job import Job, join_fake_group
from layers import allocate, encoder
from torch import Tensor

STAGES, STAGE = 8, 2
WIDTH, LAYERS = 6144, 4
MICRO_BATCHES, MOST_TOKENS = 12, 8192


class Neighbour:
    """The stage before or after this one, with a stream for each direction."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._sending, self._receiving = torch.cuda.Stream(), torch.cuda.Stream()
        self._expected: deque[tuple[int, int]] = deque()
        self._posted: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def send(self, tensor: Tensor) -> None:
        self._sending.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._sending):
            dist.isend(tensor, self._rank).wait()
        tensor.record_stream(self._sending)

    def expect(self, shapes: Iterable[tuple[int, int]]) -> None:
        self._expected.extend(shapes)
        self._post_next()

    def receive(self) -> Tensor:
        tensor, arrived = self._posted.popleft()
        self._post_next()
        torch.cuda.current_stream().wait_event(arrived)
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _post_next(self) -> None:
        if self._expected:
            with torch.cuda.stream(self._receiving):
                tensor = torch.empty(*self._expected.popleft(), WIDTH, dtype=torch.bfloat16, device="cuda")
                dist.irecv(tensor, self._rank).wait()
                self._posted.append((tensor, self._receiving.record_event()))


def pipeline_train(job: Job) -> None:
    """The third of 8 pipeline stages, on a fake process group: 1.8 billion weights of an encoder in bf16, with clipped
    gradients and fused AdamW. The schedule is written here, and is not torch.distributed.pipelining: a step is 12
    micro-batches, at most 6 in flight, with forward and backward passes taking turns. Each neighbour has a stream for
    sends and one for receives, which are posted one ahead. Drawn by the script: each micro-batch's length (256 to
    4,096), and its sequences, up to 8,192 tokens. Nothing is exchanged, and there are no buffers of NCCL's.
    """
    join_fake_group(STAGES, STAGE)
    model = allocate(lambda: encoder(WIDTH, LAYERS), torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    before, after = Neighbour(STAGE - 1), Neighbour(STAGE + 1)
    in_flight: deque[tuple[Tensor, Tensor]] = deque()

    def draw_shape() -> tuple[int, int]:
        length = 8 * job.random.randint(32, 512)
        most = MOST_TOKENS // length
        return job.random.randint((most + 1) // 2, most), length

    def forward() -> None:
        inputs = before.receive().requires_grad_()
        outputs = model(inputs).contiguous()
        after.send(outputs.detach())
        in_flight.append((inputs, outputs))

    def backward() -> None:
        inputs, outputs = in_flight.popleft()
        outputs.backward(after.receive())
        before.send(inputs.grad)

    for _ in range(8):
        job.step()
        shapes = [draw_shape() for _ in range(MICRO_BATCHES)]
        before.expect(shapes)
        after.expect(shapes)
        for _ in shapes:
            forward()
            if len(in_flight) == STAGES - STAGE:
                backward()
        while in_flight:
            backward()
        squared_norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).square()
        dist.all_reduce(squared_norm)
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squared_norm.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        squared_norm.item()
        job.waited()
