"""Which tensors follow `with vmmpool.torch.Heap(...)`, and what a heap's limit does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import GIB, MIB, ForeignGraph, ForeignStream, block, in_pool, sim

import vmmpool
from vmmpool.torch import Heap


def requested(heap):
    return heap.stats().requested_bytes


def test_tensors_follow_the_innermost_with(either_route):
    weights, cache = Heap("weights"), Heap("cache")
    # The second round finds every block warm.
    for _ in range(2):
        with weights:
            kept = [block(64 * MIB)]
            with cache:
                kept.append(block(32 * MIB))
            kept.append(block(1000))
        kept.append(block(16 * MIB))
        assert [requested(heap) for heap in (weights, cache, Heap("default"))] == [64 * MIB + 1000, 32 * MIB, 16 * MIB]
        kept.clear()
        assert requested(weights) == requested(cache) == 0


def test_pytorchs_totals_and_empty_cache_cover_all_heaps(full):
    kept = [block(16 * MIB)]
    for name in ("weights", "cache"):
        with Heap(name):
            kept += [block(40 * MIB), block(512)]
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated() == 96 * MIB + 1024
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved() == sim.held()[0]
    kept.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == sim.held()[0] == 0


@pytest.mark.parametrize("device", [None, 1, "cuda", "cuda:1", torch.device("cuda"), torch.device("cuda", 1)])
def test_a_device_is_named_as_in_pytorch(either_route, device):
    torch.cuda.set_device(1)
    with Heap("cache", device) as heap:
        _kept = block(MIB), block(2 * MIB, "cuda:0")
    assert heap.device == 1 and requested(heap) == MIB


@pytest.mark.parametrize(
    ("device", "error"), [("cpu", ValueError), (-1, ValueError), (1.0, TypeError), ("cuda:7", vmmpool.Error)]
)
def test_a_bad_device_is_refused(full, device, error):
    with pytest.raises(error, match="device"):
        Heap("cache", device)


def test_a_with_is_refused_until_the_pool_is_pytorchs_allocator():
    heap = Heap("weights")
    with pytest.raises(vmmpool.Error, match=r"'weights'.*not PyTorch's allocator.*VMMPOOL=1"), heap:
        block(MIB)
    vmmpool.torch.install()
    outside = block(MIB)
    with heap:
        _inside = block(2 * MIB)
    assert in_pool(outside) and requested(heap) == 2 * MIB


def test_another_threads_tensors_do_not_follow(either_route):
    with Heap("cache") as heap, ThreadPoolExecutor(1) as thread:
        tensors = [thread.submit(block, MIB).result(), block(2 * MIB)]
        assert requested(heap) == 2 * MIB
        thread.submit(tensors.clear).result()
        assert requested(heap) == 0


@pytest.mark.parametrize("own_threads", [True, False])
def test_gradients_follow_only_if_autograd_runs_on_this_thread(either_route, own_threads):
    weight = torch.empty(MIB, device="cuda", requires_grad=True)
    loss = (weight * 2).sum()
    with Heap("gradients") as heap, torch.autograd.set_multithreading_enabled(own_threads):
        loss.backward()
    assert in_pool(weight.grad) and requested(heap) == (0 if own_threads else weight.grad.nbytes)


@pytest.mark.parametrize("foreign", [False, True])
def test_a_captures_tensors_do_not_follow(either_route, foreign):
    stream, heap = torch.cuda.Stream(), Heap("cache")
    with torch.cuda.stream(stream), heap:
        block(30 * MIB)
        with ForeignGraph(stream.cuda_stream) if foreign else torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
            sim.write(_result := block(30 * MIB))
        # PyTorch makes two small tensors for its generator just before a capture.
        assert requested(heap) < MIB
        _after = block(30 * MIB)
        assert requested(heap) >= 30 * MIB


@pytest.mark.parametrize(("route", "share"), [("full", 0), ("pluggable", 30 * MIB)])
def test_fixed_and_external_streams_follow_only_where_the_pool_serves_them(request, route, share):
    request.getfixturevalue(route)
    foreign = ForeignStream()
    with Heap("cache") as heap:
        with vmmpool.torch.fixed():
            _shared = block(30 * MIB)
        assert requested(heap) == share
        with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr)):
            _external = block(30 * MIB)
        assert requested(heap) == 2 * share


def test_a_mem_pool_wins_over_a_heap(full):
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()), Heap("cache") as heap:
        tensor = block(30 * MIB)
    assert pool.snapshot()[0]["allocated_size"] == tensor.nbytes and requested(heap) == 0


def test_a_heaps_limit_is_out_of_memory_and_names_the_heap(either_route):
    heap = Heap("kv cache")
    heap.set_limit(256 * MIB)
    with heap:
        with pytest.raises(RuntimeError, match=r"(?s)^CUDA out of memory\..*kv cache"):
            block(512 * MIB)
        assert in_pool(block(200 * MIB))
    assert in_pool(block(512 * MIB))


def test_a_heaps_limit_leaves_the_native_allocator_alone(full):
    with torch.cuda.use_mem_pool(_lender := torch.cuda.MemPool(use_on_oom=True)):
        block(GIB)
    with vmmpool.torch.fixed():
        block(GIB)
    heap = Heap("cache")
    heap.set_limit(256 * MIB)
    with heap, pytest.raises(torch.OutOfMemoryError, match="cache"):
        block(512 * MIB)
    stats = torch.cuda.memory_stats()
    assert (stats["num_ooms"], stats["num_alloc_retries"], sim.held()[0]) == (1, 0, 2 * GIB)


def test_a_heap_under_its_limit_still_has_the_native_cache_emptied(full):
    with vmmpool.torch.fixed():
        block(3 * GIB)
    heap = Heap("cache")
    heap.set_limit(3 * GIB)
    with heap:
        _kept = block(2 * GIB)
    assert requested(heap) == 2 * GIB


def test_cudnn_benchmark_searches_within_a_heaps_limit(full):
    torch.backends.cudnn.benchmark = True
    heap, convolution = Heap("scratch"), torch.nn.Conv2d(3, 8, 3).cuda()
    heap.set_limit(150 * MIB)
    with heap:
        convolution(torch.empty(2, 3, 32, 32, device="cuda"))
    # The stand-in's algorithms want multiples of 32 MiB, up to 224.
    assert heap.stats().peak_used_bytes >= 128 * MIB and torch.cuda.memory_stats()["num_ooms"] == 0


def test_tensors_outlive_their_heap(full):
    side = torch.cuda.Stream()
    with Heap("cache") as heap:
        tensors = [block(30 * MIB), block(30 * MIB)]
        tensors[0].record_stream(side)
        heap.release()
        with pytest.raises(RuntimeError, match=r"^vmmpool: .*released"):
            block(MIB)
    assert sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot()) == 60 * MIB
    tensors.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == torch.cuda.memory_reserved() == 0


def test_a_mempool_that_lends_on_oom_does_not_get_past_a_heaps_limit(full):
    sim.set(capacity=GIB)
    heap, lender = Heap("limited"), torch.cuda.MemPool(use_on_oom=True)
    heap.set_limit(600 * MIB)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=lender.id, stream=stream):
        block(900 * MIB).zero_()
    with torch.cuda.stream(stream):
        with heap, pytest.raises(torch.OutOfMemoryError, match="limited"):
            block(200 * MIB)
        block(200 * MIB)


def test_heaps_that_take_turns_for_long_hold_what_one_needs(either_route):
    sim.set(capacity=80 * GIB)
    heaps = [Heap(str(number)) for number in range(10)]
    for heap in heaps * 4:
        with heap:
            block(4 * GIB)
        torch.cuda.synchronize()
    assert vmmpool.stats()["peak_held_bytes"] < 1.02 * 4 * GIB
