"""record_stream with one of PyTorch's own streams, which has a short way once a free has met the stream.

The stand-in stops the program if a tensor's memory is written while a recorded stream still reads it.
"""

from ctypes import c_uint64

import pytest
import torch
from support import FOREVER, GIB, MIB, ForeignGraph, block, in_pool, overlap, sim

SIZE = 48 * MIB


@pytest.fixture(autouse=True)
def slow_device(full):
    sim.set(latency=FOREVER, bytes=0)


def drop_under_reads(streams, size=SIZE):
    """Returns the address of a tensor that was dropped with a read pending on each stream."""
    tensor = block(size)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
        sim.read(tensor, stream.cuda_stream)
        tensor.record_stream(stream)
    return tensor.data_ptr()


def met(*streams):
    drop_under_reads(streams)
    torch.cuda.empty_cache()
    return streams


def is_active(address):
    """A large request that no free block fits exactly looks for finished tensors. This one is too large to take any."""
    block(4 * SIZE + 1)
    blocks = [entry for segment in torch.cuda.memory_snapshot() for entry in segment["blocks"]]
    return any(entry["address"] == address and entry["state"] == "active_pending_free" for entry in blocks)


@pytest.mark.parametrize("last", range(3))
def test_a_tensor_waits_for_each_of_its_streams(last):
    streams = met(torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream())
    with torch.cuda.stream(torch.cuda.Stream()):
        address = drop_under_reads(streams)
        for stream in streams[:last] + streams[last + 1 :]:
            stream.synchronize()
        assert is_active(address)
        sim.write(other := block(SIZE))
        assert not overlap(address, other)
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_stats()["active.all.current"]) == (SIZE, 2)
        streams[last].synchronize()
        assert not is_active(address) and torch.cuda.memory_stats()["active.all.current"] == 1


def test_any_number_of_streams_can_be_recorded():
    streams = met(*(torch.cuda.Stream(priority=priority) for priority in (0, -1, -2) for _ in range(32)))
    assert len({stream.cuda_stream for stream in streams}) == 96
    for last in (streams[0], streams[-1]):
        address = drop_under_reads(streams)
        for stream in set(streams) - {last}:
            stream.synchronize()
        assert is_active(address)
        last.synchronize()
        assert not is_active(address)


def test_a_free_costs_one_event_and_one_question_about_the_stream():
    [side] = met(torch.cuda.Stream())
    tensors = [block(SIZE) for _ in range(10)]
    before = sim.calls_by_function()
    for tensor in tensors:
        tensor.record_stream(side)
    del tensor
    tensors.clear()
    calls = sim.calls_by_function() - before
    assert (calls["cuEventRecord"], calls["cuStreamIsCapturing"], calls["cuStreamGetId"]) == (10, 10, 0)


def test_a_stream_that_another_library_captures_keeps_the_tensor_for_its_graph():
    [side] = met(torch.cuda.Stream())
    tensor = block(SIZE)
    address = tensor.data_ptr()
    with ForeignGraph(side.cuda_stream) as graph:
        sim.read(tensor, side.cuda_stream)
        tensor.record_stream(side)
        del tensor
        assert is_active(address)
    torch.cuda.empty_cache()
    graph.replay()
    sim.write(other := block(SIZE))
    assert not overlap(address, other)


def test_a_tensor_that_is_dropped_in_pytorchs_capture_comes_back_after_it():
    [side] = met(torch.cuda.Stream())
    tensor, graph = block(3 * GIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        block(MIB).zero_()
        tensor.record_stream(side)
        del tensor
    assert in_pool(block(3 * GIB))


def test_a_failed_event_does_not_let_the_tensor_go_early():
    [side] = met(torch.cuda.Stream())
    tensor = block(SIZE)
    address = tensor.data_ptr()
    sim.read(tensor, side.cuda_stream)
    tensor.record_stream(side)
    sim.driver.cudasim_fail(b"cuEventRecord", c_uint64(1), c_uint64(1), 999)
    del tensor
    assert is_active(address)
    side.synchronize()
    assert not is_active(address)
