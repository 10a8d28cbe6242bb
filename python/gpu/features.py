"""Runs PyTorch's memory features under its default allocator and under vmmpool, and compares results bit for bit.

Each allocator has a process of its own. A row is printed as soon as it is known, and a process that crashes or hangs is
replaced, so one bad feature costs no other's result.
"""

from __future__ import annotations

import contextlib
import faulthandler
import hashlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import torch
from torch import Tensor, nn

import vmmpool

MIB = 1 << 20
ALLOCATORS = ("default", "vmmpool")
# On the stand-in driver kernels compute nothing, so there are no results to compare.
NOT_COMPUTED = "not computed"

Feature = Callable[[], Tensor]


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


@contextlib.contextmanager
def room_for(size: int) -> Iterator[None]:
    """A memory fraction that allows this many bytes more than are reserved now."""
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def filled(size: int, value: int) -> Tensor:
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def extremes(tensor: Tensor) -> Tensor:
    return torch.stack(tensor.aminmax())


def holes_under_a_memory_fraction() -> Tensor:
    """The tensors that stay must keep their bytes while the pages between them go elsewhere."""
    with room_for(1000 * MIB):
        kept = [filled(100 * MIB, n) for n in range(8)][::2]
        kept.append(filled(300 * MIB, 9))
        try:
            torch.empty(600 * MIB, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return torch.cat([extremes(tensor) for tensor in kept])
        raise AssertionError("the fraction did not hold")


def side_stream(meanwhile: Callable[[torch.cuda.Stream], object]) -> Tensor:
    """A tensor is dropped with no `record_stream` while a side stream has yet to read it.

    There is room for only one large tensor. `meanwhile` runs before the tensor's own stream has waited.
    """
    home, side, results = torch.cuda.current_stream(), torch.cuda.Stream(), []
    with room_for(600 * MIB):
        # More than once, since a kernel's first launch may wait for the device.
        for n in range(1, 4):
            dropped, neighbour = filled(360 * MIB, n), filled(48 * MIB, 10 + n)
            side.wait_stream(home)
            # With its own stream idle, the tensor looks unused to an allocator that watches only that one.
            home.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(300_000_000)
                results.append(extremes(dropped))
            del dropped
            meanwhile(side)
            home.wait_stream(side)
            results.append(extremes(neighbour))
            del neighbour
            # So that the next round's tensors lie side by side again.
            torch.cuda.empty_cache()
    return torch.cat(results)


def side_stream_and_a_third() -> Tensor:
    def overwrite_on_a_third(_: torch.cuda.Stream) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            filled(360 * MIB, 255)

    return side_stream(overwrite_on_a_third)


def side_stream_and_empty_cache() -> Tensor:
    return side_stream(lambda _: torch.cuda.empty_cache())


def side_stream_and_a_larger_tensor() -> Tensor:
    def need_its_pages(side: torch.cuda.Stream) -> None:
        larger = torch.empty(456 * MIB, dtype=torch.uint8, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        larger.fill_(255)

    return side_stream(need_its_pages)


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


def shared_graph_pool() -> Tensor:
    """Graphs of growing sizes in one pool, replayed after a trim and after other memory has come and gone."""
    model, pool, captured = network().requires_grad_(False), torch.cuda.graph_pool_handle(), []
    for rows in (64, 1000, 4096, 9000, 20000):
        source, replayable = torch.randn(rows, 512).cuda(), torch.cuda.CUDAGraph()
        model(source)
        with torch.cuda.graph(replayable, pool=pool):
            captured.append((replayable, source, model(source)))
    results = []
    for replayable, source, output in captured + captured[::-1]:
        torch.cuda.empty_cache()
        torch.ones(200 * MIB, dtype=torch.uint8, device="cuda")
        source.copy_(torch.randn(source.shape))
        replayable.replay()
        results.append(output.cpu())
    return torch.cat(results)


def whole_process_sleep() -> Tensor:
    """Training and a graph go on after each wake, though other memory was written meanwhile."""
    model = network()
    optimizer, source = torch.optim.AdamW(model.parameters()), torch.randn(4096, 512).cuda()
    replayable, results = torch.cuda.CUDAGraph(), []
    with torch.no_grad():
        model(source)
        with torch.cuda.graph(replayable):
            output = model(source)
    for _ in range(3):
        results.append(train(model, optimizer, [1000]))
        vmmpool.sleep()
        assert vmmpool.stats()["held_bytes"] == 0
        filled(200 * MIB, 255)
        vmmpool.wake()
        replayable.replay()
        results.append(output.cpu().double().flatten())
    return torch.cat(results)


def reduce_overhead() -> Tensor:
    # Elementwise only: a compiled reduction's bits depend on which configuration won its timing.
    compiled = torch.compile(lambda x: (x.sin() * 2).relu(), mode="reduce-overhead")
    return torch.stack([compiled(torch.randn(MIB).cuda()).cpu() for _ in range(4)])


def cudnn_search() -> Tensor:
    # Small whole numbers, so that every algorithm rounds to the same answer.
    image, weight = (torch.randint(2, shape).float().cuda() for shape in [(16, 8, 64, 64), (8, 8, 3, 3)])
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return nn.functional.conv2d(image, weight).round().int()


def double(pipe: Connection, installs: bool) -> None:
    """Doubles what it is sent in place, and answers with a tensor of its own."""
    if installs:
        vmmpool.torch.install()
    tensors = pipe.recv()
    if isinstance(tensors[-1], bytes):
        tensors[-1] = torch.as_tensor(vmmpool.Import(tensors[-1]), device="cuda")
    seen = torch.cat([tensor[-1000:].cpu() for tensor in tensors]).cuda()
    torch._foreach_mul_(tensors, 2)
    torch.cuda.synchronize()
    del tensors
    pipe.send(seen)
    pipe.recv()


def share(installs: bool) -> Tensor:
    """Sends small, large, network and fixed memory while their kernels are pending, and a block by its plain handle."""
    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=double, args=(theirs, installs))
    child.start()
    theirs.close()
    on_pool = torch.cuda.get_allocator_backend() == "vmmpool"

    def numbers(size: int) -> Tensor:
        return torch.randint(50, (size,), dtype=torch.uint8).cuda()

    tensors = [numbers(1000), numbers(70 * MIB)]
    with vmmpool.torch.Heap("network", kind="network") if on_pool else contextlib.nullcontext():
        tensors.append(numbers(5 * MIB))
    with vmmpool.torch.fixed():
        tensors.append(numbers(MIB))
    tensors.append(numbers(3 * MIB))
    torch.cuda._sleep(300_000_000)
    torch._foreach_add_(tensors, 1)
    ours.send([*tensors[:-1], vmmpool.export(tensors[-1].data_ptr()) if on_pool else tensors[-1]])
    seen = ours.recv().cpu()
    ours.send(None)
    child.join()
    assert child.exitcode == 0 and seen.any()
    return torch.cat([seen, *(tensor.cpu() for tensor in tensors)])


def sharing() -> Tensor:
    return share(installs=torch.cuda.get_allocator_backend() == "vmmpool")


def sharing_with_a_plain_child() -> Tensor:
    return share(installs=False)


def peer() -> Tensor:
    return (torch.arange(8 * MIB).cuda(0).cuda(1) + 1).cuda(0)


def features() -> list[Feature]:
    """The slowest is last, where it may use all the time that is left."""
    return [
        holes_under_a_memory_fraction,
        side_stream_and_a_third,
        side_stream_and_empty_cache,
        side_stream_and_a_larger_tensor,
        training,
        record_stream,
        graph,
        shared_graph_pool,
        whole_process_sleep,
        cudnn_search,
        *([peer] if torch.cuda.device_count() > 1 else []),
        sharing,
        sharing_with_a_plain_child,
        reduce_overhead,
    ]


def serve(allocator: str, pipe: Connection) -> None:
    """Says that it has started, then answers each feature with a digest. An exception ends the process."""
    faulthandler.enable()
    if allocator == "vmmpool":
        vmmpool.torch.install()
    computes = torch.ones(1, device="cuda").item() == 1
    pipe.send(torch.cuda.get_device_name())
    while feature := pipe.recv():
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        digest = hashlib.sha256(feature().cpu().numpy().tobytes()).hexdigest()[:16]
        pipe.send(digest if computes else NOT_COMPUTED)


class Ended(Exception):
    """A worker's process is gone. The text says how it went."""


class Worker:
    """The process of one allocator."""

    def __init__(self, allocator: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(allocator, theirs))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> str:
        with contextlib.suppress(EOFError, ConnectionError):
            if self.pipe.poll(max(deadline - time.monotonic(), 0)):
                return str(self.pipe.recv())
        raise Ended(self._end(deadline) or "exit status 0")

    def send(self, feature: Feature | None) -> None:
        # If the process has gone, what comes next finds out how.
        with contextlib.suppress(ConnectionError):
            self.pipe.send(feature)

    def close(self, deadline: float) -> str | None:
        """Gives how the process ended, unless it ended well."""
        self.send(None)
        return self._end(deadline)

    def _end(self, deadline: float) -> str | None:
        self.process.join(max(deadline - time.monotonic(), 0))
        status = self.process.exitcode
        if status is None:
            # Aborted first, so that faulthandler shows where it hangs.
            assert self.process.pid
            os.kill(self.process.pid, signal.SIGABRT)
            self.process.join(1)
            self.process.kill()
            return "hung"
        if status < 0:
            return signal.Signals(-status).name
        return f"exit status {status}" if status else None


def start_missing(workers: dict[str, Worker], deadline: float) -> str:
    """Gives the device's name if it started any."""
    started = {allocator: Worker(allocator) for allocator in ALLOCATORS if allocator not in workers}
    workers.update(started)
    device = ""
    for allocator, worker in started.items():
        try:
            device = worker.receive(deadline)
        except Ended as ended:
            del workers[allocator]
            raise SystemExit(f"the process of the {allocator} allocator did not start: {ended}") from None
    return device


def compare(feature: Feature, workers: dict[str, Worker], deadline: float) -> bool:
    """Prints the feature's row, and says whether it passed. A worker that ends is removed."""
    results, is_complete = [], True
    for allocator in ALLOCATORS:
        try:
            workers[allocator].send(feature)
            results.append(workers[allocator].receive(deadline))
        except Ended as ended:
            del workers[allocator]
            results.append(str(ended))
            is_complete = False
            # The default allocator may have used up the time, and has left nothing to compare with.
            break
    default, pool = (*results, "not run")[:2]
    if not is_complete:
        verdict = "FAILED"
    elif default != pool:
        verdict = "DIFFERENT"
    else:
        verdict = "ran" if default == NOT_COMPUTED else "identical"
    print(f"{feature.__name__:<34}{default:<18}{pool:<18}{verdict}", flush=True)
    return verdict in ("ran", "identical")


def main(features: Sequence[Feature], seconds: float, patience: float = 0.5) -> None:
    """`patience` is the share of the time left after which a feature, other than the last, is taken to hang."""
    deadline = time.monotonic() + seconds
    os.environ.update(VMMPOOL="0", CUBLAS_WORKSPACE_CONFIG=":4096:8", TORCHINDUCTOR_COMPILE_THREADS="1")
    workers: dict[str, Worker] = {}
    passed = True
    try:
        print(f"PyTorch {torch.__version__} on {start_missing(workers, deadline)}")
        print(f"{'':<34}{'default':<18}vmmpool", flush=True)
        for feature in features:
            start_missing(workers, deadline)
            now, share = time.monotonic(), 1 if feature is features[-1] else patience
            passed &= compare(feature, workers, now + share * (deadline - now))
    finally:
        for allocator, worker in workers.items():
            if failure := worker.close(max(deadline, time.monotonic() + 2)):
                print(f"the process of the {allocator} allocator FAILED at its exit: {failure}", flush=True)
                passed = False
    if not passed:
        raise SystemExit("some features failed")


if __name__ == "__main__":
    # Less the time that it took to get here, so that the last row is printed before the bundle kills the check.
    main(features(), float(os.environ.get("BUNDLE_SECONDS", 600)) - 10)
