"""PyTorch's rule about streams: a tensor may be dropped while another stream still reads it, with no record_stream.

The stand-in stops the program if its memory is then written by a third stream, or unmapped.
"""

import pytest
import torch
from support import FOREVER, GIB, MIB, ForeignStream, block, in_pool, overlap, sim

import vmmpool


@pytest.fixture(params=["pytorch", "foreign"])
def reader(request, either_route):
    """A stream that never allocates, so that the allocator never hears of it."""
    sim.set(latency=FOREVER, bytes=0)
    if request.param == "pytorch":
        yield torch.cuda.Stream()
    else:
        foreign = ForeignStream()
        yield torch.cuda.ExternalStream(foreign.ptr)


def drop_under_a_read(tensors, reader):
    """Returns the addresses. Nothing is pending on the tensors' own stream when they go."""
    reader.wait_stream(torch.cuda.current_stream())
    addresses = [tensor.data_ptr() for tensor in tensors]
    while tensors:
        sim.read(tensors.pop(), reader.cuda_stream)
    return addresses


def test_a_third_stream_grows_while_there_is_room(reader):
    [address] = drop_under_a_read([block(200 * MIB)], reader)
    with torch.cuda.stream(torch.cuda.Stream()):
        sim.write(other := block(200 * MIB))
    assert not overlap(address, other) and sim.fences() == 0


def test_a_third_stream_gets_the_memory_of_a_full_device_after_the_read(reader):
    drop_under_a_read([block(3 * GIB)], reader)
    with torch.cuda.stream(torch.cuda.Stream()):
        sim.write(other := block(3 * GIB))
    assert in_pool(other) and sim.fences() == 1


def test_empty_cache_waits_for_the_read(reader):
    drop_under_a_read([block(200 * MIB)], reader)
    torch.cuda.empty_cache()
    assert sim.held()[0] == 0 and reader.query()


def test_a_lowered_limit_waits_for_the_read(reader):
    drop_under_a_read([block(200 * MIB)], reader)
    vmmpool.set_limit(0)
    assert sim.held()[0] == 0


@pytest.mark.parametrize("taker", ["own", "third"])
def test_pages_move_from_under_the_read(reader, taker):
    tensors = [block(640 * MIB) for _ in range(6)]
    dropped, _kept = tensors[::2], tensors[1::2]
    del tensors
    drop_under_a_read(dropped, reader)
    if taker == "own":
        torch.cuda.current_stream().wait_stream(reader)
    with torch.cuda.stream(torch.cuda.current_stream() if taker == "own" else torch.cuda.Stream()):
        sim.write(larger := block(1700 * MIB))
        sim.write(block(100 * MIB))
    assert in_pool(larger) and vmmpool.stats()["moves"] > 0
    torch.cuda.empty_cache()
    assert vmmpool.stats()["retiring_bytes"] == 0


def test_the_read_may_be_on_a_peer(either_route):
    sim.set(latency=FOREVER, bytes=0)
    tensor, _theirs = block(200 * MIB), block(1, "cuda:1")
    with torch.cuda.device(1):
        sim.read(tensor)
    del tensor
    torch.cuda.empty_cache()
    assert sim.held()[0] == 0


@pytest.mark.parametrize(
    ("route", "stream", "questions"),
    [
        ("full", torch.cuda.Stream, set()),
        ("full", torch.cuda.default_stream, {"cuCtxGetCurrent"}),
        # This route is not told which streams live for ever, so it asks which one a handle is.
        ("pluggable", torch.cuda.Stream, {"cuCtxGetCurrent", "cuStreamIsCapturing", "cuStreamGetId"}),
        ("pluggable", torch.cuda.default_stream, {"cuCtxGetCurrent", "cuCtxGetId"}),
    ],
)
def test_reuse_on_the_same_stream_gives_the_driver_no_work(request, route, stream, questions):
    def calls_for(size):
        before = sim.calls_by_function()
        assert len({block(size).data_ptr() for _ in range(100)}) == 1
        return sim.calls_by_function() - before

    request.getfixturevalue(route)
    with torch.cuda.stream(stream()):
        block(48 * MIB)
        # An empty tensor takes the calls that are PyTorch's own.
        assert set(calls_for(48 * MIB) - calls_for(0)) <= questions


def test_one_stream_costs_no_fence_and_no_memory(either_route):
    sim.set(latency=FOREVER, bytes=0)
    tensors = {}
    for step in range(400):
        tensors.pop(step * 5 % 11, None)
        tensors[step * 5 % 11] = tensor = block((step * 7919 % 251 + 1) * MIB)
        sim.write(tensor)
        del tensor
    stats = vmmpool.stats()
    assert sim.fences() == stats["host_stalls"] == 0
    # Expandable segments hold 1.28 x here, and the page policy's target is at most 0.06 more.
    assert stats["peak_held_bytes"] < 1.34 * stats["peak_used_bytes"]


def test_a_tensor_outlives_its_external_stream(either_route):
    sim.set(latency=FOREVER, bytes=0)
    foreign = ForeignStream()
    with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr)):
        sim.write(tensor := block(3 * GIB))
    assert foreign.destroy() == 0
    del tensor
    sim.write(tensor := block(3 * GIB))
    assert in_pool(tensor)


def test_a_new_stream_with_a_destroyed_ones_handle_does_not_inherit_its_memory(pluggable):
    sim.set(latency=FOREVER, bytes=0)
    handles = set()
    for _ in range(2):
        foreign = ForeignStream()
        with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr)):
            sim.write(block(200 * MIB))
        handles.add(foreign.ptr)
        foreign.destroy()
    assert len(handles) == 1
