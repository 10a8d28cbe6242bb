"""Runs PyTorch's memory features under its default allocator and under vmmpool, and compares results bit for bit."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from torch import Tensor, nn

import vmmpool

MIB = 1 << 20


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).cuda()


def train(model: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, rows: list[int]) -> Tensor:
    losses = []
    for count in rows:
        loss = model(torch.randn(count, 512).cuda()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)


def training() -> Tensor:
    model = network()
    return train(model, torch.optim.AdamW(model.parameters()), [300, 20000, 1000, 30000, 70, 25000])


def holes_under_a_memory_fraction() -> Tensor:
    """The tensors that stay must keep their bytes while the pages between them go elsewhere."""
    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    try:
        kept = [torch.full((100 * MIB,), n, dtype=torch.uint8, device="cuda") for n in range(8)][::2]
        kept.append(torch.full((300 * MIB,), 9, dtype=torch.uint8, device="cuda"))
        try:
            torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return torch.stack([extreme for tensor in kept for extreme in tensor.aminmax()])
        raise AssertionError("the fraction did not hold")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def record_stream() -> Tensor:
    side, sums = torch.cuda.Stream(), []
    for n in range(20):
        block = torch.full((8 * MIB,), n, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(5_000_000)
            sums.append(block.sum())
        block.record_stream(side)
    side.synchronize()
    return torch.stack(sums)


def graph() -> Tensor:
    model = network()
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn(4096, 512).cuda(),))
    torch.cuda.empty_cache()
    return train(graphed, torch.optim.SGD(model.parameters(), lr=0.1), [4096] * 4)


def reduce_overhead() -> Tensor:
    # Elementwise only: a compiled reduction's bits depend on which configuration won its timing.
    compiled = torch.compile(lambda x: (x.sin() * 2).relu(), mode="reduce-overhead")
    return torch.stack([compiled(torch.randn(MIB).cuda()).cpu() for _ in range(4)])


def cudnn_search() -> Tensor:
    # Small whole numbers, so that every algorithm rounds to the same answer.
    image, weight = (torch.randint(2, shape).float().cuda() for shape in [(16, 8, 64, 64), (8, 8, 3, 3)])
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return nn.functional.conv2d(image, weight).round().int()


def answer(pipe: Connection) -> None:
    tensor = pipe.recv()
    copy = tensor.tolist()
    del tensor
    pipe.send(copy)


def sharing() -> Tensor:
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=answer, args=(theirs,))
    child.start()
    theirs.close()
    with vmmpool.torch.fixed():
        tensor = torch.arange(1000).cuda()
    ours.send(tensor)
    seen = ours.recv()
    child.join()
    assert seen == list(range(1000))
    return torch.tensor(seen)


def peer() -> Tensor:
    return (torch.arange(8 * MIB).cuda(0).cuda(1) + 1).cuda(0)


def run_all() -> dict[str, str]:
    checks = [holes_under_a_memory_fraction, training, record_stream, graph, reduce_overhead, cudnn_search, sharing]
    if torch.cuda.device_count() > 1:
        checks.append(peer)
    digests = {}
    for check in checks:
        torch.manual_seed(0)
        digests[check.__name__] = hashlib.sha256(check().cpu().numpy().tobytes()).hexdigest()[:16]
        torch.cuda.empty_cache()
    return digests


def in_process_of_its_own(allocator: str) -> dict[str, str]:
    settings = {"VMMPOOL": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    output = subprocess.check_output([sys.executable, __file__, allocator], env={**os.environ, **settings})
    return dict(json.loads(output.splitlines()[-1]))


def main() -> None:
    if len(sys.argv) > 1:
        if sys.argv[1] == "vmmpool":
            vmmpool.torch.install()
        print(json.dumps(run_all()))
        return
    default, pool = in_process_of_its_own("default"), in_process_of_its_own("vmmpool")
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    if torch.ones(1, device="cuda").item() != 1:
        print("Kernels compute nothing here, so there are no results to compare. These ran:", *pool)
        return
    for name, digest in default.items():
        print(f"{name:<32}{digest}  {pool[name]}  {'identical' if digest == pool[name] else 'DIFFERENT'}")
    if default != pool:
        raise SystemExit("the results differ")


if __name__ == "__main__":
    main()
