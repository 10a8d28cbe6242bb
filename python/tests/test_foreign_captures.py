"""Captures that the allocator is not told of, or in which it has had no call. A device fence would invalidate them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import FOREVER, GIB, MIB, ForeignGraph, ForeignStream, block, in_pool, sim

import vmmpool


@pytest.fixture(autouse=True)
def slow_work(devices):
    sim.set(latency=FOREVER, bytes=0)


def leave_idle(size):
    """Memory that another stream can have only after a device fence."""
    with torch.cuda.stream(torch.cuda.Stream()):
        sim.write(block(size))


def run_out():
    """Whether or not it fits, the capture must go on."""
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            sim.write(block(3 * GIB))
    except RuntimeError as error:
        assert str(error).startswith("CUDA out of memory")


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(function).result()


DISTURBANCES = {
    "a full device": run_out,
    "empty_cache": torch.cuda.empty_cache,
    "empty_cache on another thread": lambda: on_another_thread(torch.cuda.empty_cache),
}
each_disturbance = pytest.mark.parametrize("disturb", DISTURBANCES.values(), ids=DISTURBANCES)


@pytest.mark.parametrize("warm_up", [MIB, 100 * MIB, GIB])
def test_tensors_come_and_go_in_another_librarys_capture(either_route, warm_up):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        earlier = [block(20 * MIB), block(warm_up)]
        sim.write(earlier.pop())
        stream.synchronize()
        with ForeignGraph(stream.cuda_stream) as graph:
            sim.read(earlier.pop())
            for size in (100, 20 * MIB, 100 * MIB, 1200 * MIB, 20 * MIB):
                sim.write(block(size))
            sim.write(result := block(MIB))
        for _ in range(2):
            graph.replay()
            sim.write(block(300 * MIB))
            sim.read(result)
    assert in_pool(result)


@each_disturbance
def test_a_capture_that_has_allocated_survives(either_route, disturb):
    leave_idle(3 * GIB)
    stream = torch.cuda.Stream()
    with ForeignGraph(stream.cuda_stream) as graph:
        with torch.cuda.stream(stream):
            sim.write(result := block(MIB))
        disturb()
    graph.replay()
    assert in_pool(result) and in_pool(block(3 * GIB))


@each_disturbance
@pytest.mark.parametrize("priority", [0, -1, -100])
def test_a_capture_of_a_pytorch_stream_that_never_allocated_survives(full, priority, disturb):
    weights = block(MIB)
    leave_idle(3 * GIB)
    stream = [torch.cuda.Stream(priority=priority) for _ in range(20)][-1]
    with ForeignGraph(stream.cuda_stream) as graph:
        sim.read(weights, stream.cuda_stream)
        disturb()
    graph.replay()
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_capture_of_a_foreign_stream_survives_while_there_is_room(either_route):
    weights, foreign = block(MIB), ForeignStream()
    leave_idle(300 * MIB)
    with ForeignGraph(foreign.ptr) as graph:
        sim.read(weights, foreign.ptr)
        for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
            with torch.cuda.stream(stream):
                for size in (100, 200 * MIB, 300 * MIB, 50 * MIB):
                    sim.write(block(size))
    graph.replay()
    assert sim.fences() == 0


@each_disturbance
@pytest.mark.parametrize("external", [False, True])
def test_pytorchs_own_capture_survives_before_its_first_allocation(either_route, external, disturb):
    weights, foreign, graph = block(MIB), ForeignStream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr) if external else torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="relaxed")
        sim.read(weights)
        leave_idle(3 * GIB)
        disturb()
        graph.capture_end()
    graph.replay()
    torch.cuda.empty_cache()
    assert vmmpool.stats()["held_bytes"] <= 4 * MIB


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("allocates", [False, True])
def test_memory_goes_back_after_a_failed_capture(either_route, external, allocates):
    foreign, graph = ForeignStream(), torch.cuda.CUDAGraph()
    stream = torch.cuda.ExternalStream(foreign.ptr) if external else torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        if allocates:
            sim.write(block(MIB))
        for call in (stream.synchronize, graph.capture_end):
            with pytest.raises(RuntimeError):
                call()
    leave_idle(3 * GIB)
    assert in_pool(block(3 * GIB))


def test_another_librarys_graph_keeps_its_temporary_while_other_streams_grow(either_route):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        sim.write(block(300 * MIB))
        stream.synchronize()
        with ForeignGraph(stream.cuda_stream) as graph:
            sim.write(block(300 * MIB))
    for _ in range(10):
        torch.cuda.synchronize()
        leave_idle(300 * MIB)
        graph.replay()
        assert vmmpool.stats()["held_bytes"] < 4 * GIB


def test_another_librarys_capture_has_its_warm_ups_memory_on_a_device_that_holds_it_once(either_route):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        sim.write(block(3 * GIB))
        stream.synchronize()
        with ForeignGraph(stream.cuda_stream) as graph:
            sim.write(result := block(3 * GIB))
    graph.replay()
    assert in_pool(result)


def test_one_graphs_output_that_is_dropped_in_the_next_capture_outlives_the_first(either_route):
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        sim.write(output := block(100 * MIB))
    with torch.cuda.graph(second, pool=first.pool()):
        sim.read(output)
        del output
    del first
    torch.cuda.empty_cache()
    second.replay()
    assert sim.held()[0] >= 100 * MIB


def test_a_capture_on_another_device_keeps_no_memory_away(either_route):
    dead = torch.cuda.CUDAGraph()
    with torch.cuda.graph(dead):
        sim.write(block(3 * GIB))
    del dead

    def take_turns():
        for _ in range(3):
            leave_idle(3 * GIB)

    with torch.cuda.device(1), torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        sim.write(block(MIB))
        on_another_thread(take_turns)
        graph.capture_end()
    vmmpool._library.library().pool_private_hold_fences(1, 1)
    take_turns()
