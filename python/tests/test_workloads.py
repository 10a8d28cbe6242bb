"""Whole programs that are correct on PyTorch's own allocator, with operators that touch their tensors.

No work finishes until the host waits for it, so the stand-in stops a program whose memory is reused or unmapped early.
"""

import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from support import FOREVER, GIB, MIB, objection, sim
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.testing._internal.distributed.fake_pg import FakeStore
from touching import TouchingKernels

import vmmpool

WIDTH = 4096
ROWS = (600, 3000, 150, 7000, 1300, 10000, 400, 9000)


def network(layers=4):
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(WIDTH, WIDTH, device="cuda"), nn.GELU())))


def log_on_a_third_stream(rows):
    with torch.cuda.stream(torch.cuda.Stream()):
        batch(rows).mean()


def batch(rows):
    return torch.randn(rows, WIDTH, device="cuda")


def steps_of(model):
    """The wait for the loss finishes the other streams' work, so only the optimizer's is pending at the end."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for rows in ROWS:
        loss = model(batch(rows)).square().mean()
        loss.backward()
        loss.item()
        optimizer.step()
        optimizer.zero_grad()
        yield


def training():
    """The activations of one layer are kept for inspection, which leaves holes between them."""
    model, kept = network(), []
    model[3].register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))
    yield from steps_of(model)


def fsdp1():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    policy = ModuleWrapPolicy([nn.Linear])
    yield from steps_of(FullyShardedDataParallel(network(), auto_wrap_policy=policy, device_id=0))


def fsdp2():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    model = network()
    for module in [*model[::2], model]:
        fully_shard(module)
    yield from steps_of(model)


def graphs():
    """A training step is captured after a warm-up on a side stream. Its replays alternate with eager evaluation."""
    model, inputs, graph = network(2), batch(256), torch.cuda.CUDAGraph()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()

    def step():
        model(inputs).square().mean().backward()
        optimizer.step()

    side.wait_stream(main)
    with torch.cuda.stream(side):
        step()
    main.wait_stream(side)
    optimizer.zero_grad()
    with torch.cuda.graph(graph):
        step()
    for number, rows in enumerate(ROWS):
        inputs.copy_(batch(256))
        graph.replay()
        evaluator = side if number % 2 else main
        evaluator.wait_stream(main)
        with torch.cuda.stream(evaluator), torch.no_grad():
            model(batch(2 * rows))
        main.wait_stream(evaluator)
        yield
    assert sim.calls("cuGraphLaunch") == len(ROWS)


def offloaded_cache():
    """Each layer's growing cache lives in pinned memory, and a side stream fetches the next. No record_stream."""
    main, fetcher = torch.cuda.current_stream(), torch.cuda.Stream()
    layers = network(3)[::2].requires_grad_(False)
    pinned = [torch.empty(sum(ROWS) // 4, WIDTH, pin_memory=True) for _ in layers]
    length = 0

    def fetch(index, length):
        # The main stream has read what this one freed, and has written the pinned copy.
        fetcher.wait_stream(main)
        with torch.cuda.stream(fetcher):
            return pinned[index][:length].to("cuda", non_blocking=True)

    fetched = fetch(0, 0)
    for rows in ROWS:
        hidden = batch(rows)
        for index, layer in enumerate(layers):
            main.wait_stream(fetcher)
            following = (index + 1) % len(layers)
            cache, fetched = fetched, fetch(following, length if following else length + rows // 4)
            # This drops the fetched tensor, which is the fetcher's, while the main stream reads it.
            cache = torch.cat([cache, layer(hidden)[: rows // 4]])
            log_on_a_third_stream(rows // 4)
            hidden = hidden + cache.mean(0)
            pinned[index][: len(cache)].copy_(cache, non_blocking=True)
        length += rows // 4
        yield


def offloaded_activations():
    """A side stream saves each activation to pinned memory, and the main one waits only after it has dropped it."""
    main, copier = torch.cuda.current_stream(), torch.cuda.Stream()
    layers = network(3)[::2].requires_grad_(False)
    pinned = [torch.empty(max(ROWS), WIDTH, pin_memory=True) for _ in layers]
    for rows in ROWS:
        hidden = batch(rows)
        for layer, saved in zip(layers, pinned, strict=True):
            copier.wait_stream(main)
            with torch.cuda.stream(copier):
                saved[:rows].copy_(hidden, non_blocking=True)
            hidden = layer(hidden)
            log_on_a_third_stream(rows)
            main.wait_stream(copier)
        for layer, saved in zip(layers, pinned, strict=True):
            copier.wait_stream(main)
            with torch.cuda.stream(copier):
                restored = saved[:rows].to("cuda", non_blocking=True)
            main.wait_stream(copier)
            hidden = layer(hidden) * restored
            del restored
        yield


each_workload = pytest.mark.parametrize(
    "workload", [training, fsdp1, fsdp2, graphs, offloaded_cache, offloaded_activations]
)
each_route = pytest.mark.parametrize("install", [vmmpool.torch.install, vmmpool.torch.install_pluggable])


def run(workload, *, capacity, empties):
    """The pool's statistics, and in `reclaims` the fences that allocations made to get another stream's memory."""
    sim.set(latency=FOREVER, bytes=0, capacity=capacity)
    reclaims = fences = 0
    with TouchingKernels() as kernels:
        for step, _ in enumerate(workload()):
            # The first step may begin a capture, which makes a fence on any device.
            reclaims += sim.fences() - fences if step else 0
            if empties and step % 3 == 2:
                held = sim.held()[0]
                torch.cuda.empty_cache()
                assert sim.held()[0] < held
            fences = sim.fences()
    assert "addmm" in kernels.writers
    return vmmpool.stats() | {"reclaims": reclaims}


@each_workload
def test_the_program_is_correct_on_pytorchs_own_allocator(workload):
    assert run(workload, capacity=80 * GIB, empties=True)["total_allocations"] == 0


@each_workload
def test_on_a_roomy_device_that_is_emptied_now_and_then(either_route, workload):
    assert run(workload, capacity=80 * GIB, empties=True)["total_frees"] > 50


def run_in_a_fork(workload, **options):
    """Also gives the most that the device held, in `device_bytes`."""
    ours, theirs = multiprocessing.Pipe()
    assert objection(lambda: theirs.send(run(workload, **options) | {"device_bytes": sim.held()[1]})) is None
    return ours.recv()


@pytest.mark.parametrize("empties", [False, True])
@each_route
@each_workload
def test_on_a_tight_device(install, workload, empties):
    """What is tight depends on PyTorch's version, so the device shrinks until memory has moved and changed streams."""
    install()
    stats = run_in_a_fork(workload, capacity=80 * GIB, empties=empties)
    capacity = int(min(1.1 * stats["device_bytes"], 1.35 * stats["peak_used_bytes"]))
    while True:
        stats = run_in_a_fork(workload, capacity=capacity // MIB * MIB, empties=empties)
        if (stats["moves"] or empties) and (stats["reclaims"] or workload is training):
            break
        capacity = min(int(0.98 * capacity), stats["device_bytes"] - 2 * MIB)
    assert stats["failures"] == 0


@each_route
@each_workload
def test_when_memory_moves_and_changes_streams_at_every_chance(install, workload):
    os.environ.update(VMMPOOL_REMAP="always", VMMPOOL_STREAM_WAITS="always")
    install()
    stats = run(workload, capacity=80 * GIB, empties=True)
    assert stats["moves" if workload is training else "reclaims"] > 0


@pytest.mark.parametrize("workload", [fsdp1, fsdp2])
def test_fsdp_uses_several_streams_and_leaks_nothing(full, workload):
    sim.set(bytes=0)
    torch.cuda.memory._record_memory_history(context=None)
    allocated = [(torch.cuda.memory_allocated(), vmmpool.stats()["used_bytes"]) for _ in workload()]
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    assert len({event["stream"] for event in events if event["action"] == "alloc"}) >= 3
    assert {*allocated[1], *allocated[-1]} == {allocated[1][0]}
