"""Heaps of the kind that network cards register."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import MIB, block, kind_at, sim

import vmmpool
from vmmpool.torch import Heap


def new_kind(size=MIB, device="cuda"):
    tensor = block(size, device)
    return kind_at(tensor.data_ptr())


def test_the_kind_follows_the_innermost_with(either_route):
    cache = Heap("kv", kind="network")
    # The second round finds every block warm.
    for _ in range(2):
        with cache, ThreadPoolExecutor(1) as worker:
            with Heap("weights"):
                assert new_kind() == "device"
            assert new_kind(100) == new_kind(50 * MIB) == "network"
            assert new_kind(device="cuda:1") == worker.submit(new_kind).result() == "device"
        assert new_kind() == "device"


def test_a_capture_does_not_follow_it(either_route):
    graph = torch.cuda.CUDAGraph()
    with Heap("kv", kind="network"), torch.cuda.graph(graph):
        assert new_kind() == "device"


def test_fixed_wins_on_the_pluggable_route(pluggable):
    with Heap("kv", kind="network"), vmmpool.torch.fixed():
        assert new_kind() == "fixed"


def test_statistics_and_snapshots_are_true(full):
    torch.cuda.memory._record_memory_history()
    with Heap("kv", kind="network") as cache:
        tensors = [block(100), block(5 * MIB), block(64 * MIB)]
    assert torch.cuda.memory_allocated() == 512 + 69 * MIB
    assert torch.cuda.memory_reserved() == cache.stats().held_bytes == sim.held()[0] == 72 * MIB
    segments = {segment["address"]: segment for segment in torch.cuda.memory_snapshot()}
    shown = [(segments[t.data_ptr()]["total_size"], segments[t.data_ptr()]["requested_size"]) for t in tensors]
    assert shown == [(2 * MIB, 100), (6 * MIB, 5 * MIB), (64 * MIB, 64 * MIB)] and len(segments) == 3
    tensors.clear()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 72 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == sim.held()[0] == 0
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    for action in "segment_map", "segment_unmap":
        assert sum(event["size"] for event in events if event["action"] == action) == 72 * MIB


def test_a_limit_holds_and_cached_blocks_give_way(full):
    with Heap("kv", kind="network") as cache:
        cache.set_limit(100 * MIB)
        block(60 * MIB)
        _kept = block(90 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="kv"):
            block(20 * MIB)


def test_a_heap_keeps_its_kind_until_it_is_released():
    early = Heap("kv")
    cache = Heap("kv", kind="network")
    assert early.kind == Heap("kv").kind == "network" and Heap("kv", 1).kind == "device"
    assert repr(cache) == "Heap('kv', device=0, kind='network')"
    with pytest.raises(ValueError, match="cannot become"):
        Heap("kv", kind="device")
    pickled = pickle.dumps(cache)
    cache.release()
    assert Heap("kv").kind == "device" and pickle.loads(pickled).kind == "network"


@pytest.mark.parametrize(("name", "kind"), [("kv", "rdma"), ("kv", 3), ("kv", []), ("default", "network")])
def test_a_bad_kind_is_refused(name, kind):
    with pytest.raises(ValueError, match="kind"):
        Heap(name, kind=kind)
