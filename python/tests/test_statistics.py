"""Statistics, history and snapshots."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor, wait
from ctypes import byref, c_uint64, c_void_p

import pytest
import torch
from support import FOREVER, GIB, MIB, block, runtime, sim
from torch.cuda import _gpu_trace, _memory_viz

import vmmpool

pytestmark = pytest.mark.usefixtures("full")


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator])
def test_statistics_and_peaks(api):
    small, large = block(1000), block(100 * MIB)
    assert api.memory_allocated() == 100 * MIB + 1024
    assert api.memory_reserved() == sim.held()[0]
    assert api.memory_allocated(1) == 0
    stats = api.memory_stats()
    assert stats["requested_bytes.small_pool.current"] == 1000
    assert stats["reserved_bytes.small_pool.current"] == 2 * MIB
    assert stats["allocation.large_pool.current"] == 1
    del large
    api.empty_cache()
    assert (api.memory_allocated(), api.max_memory_allocated()) == (1024, 100 * MIB + 1024)
    assert (api.memory_reserved(), api.max_memory_reserved()) == sim.held()
    api.reset_peak_memory_stats()
    assert (api.max_memory_allocated(), api.max_memory_reserved()) == (1024, 2 * MIB)
    assert api.memory_stats()["allocated_bytes.all.freed"] == 100 * MIB
    api.reset_accumulated_memory_stats()
    assert api.memory_stats()["allocated_bytes.all.freed"] == 0
    assert "Allocated memory" in torch.cuda.memory_summary()
    del small


def test_a_peak_is_that_of_the_sum_of_both_allocators():
    with vmmpool.torch.fixed():
        block(200 * MIB)
    kept = block(300 * MIB)
    assert torch.cuda.max_memory_allocated() == 300 * MIB
    with vmmpool.torch.fixed():
        block(200 * MIB)
    del kept
    assert torch.cuda.max_memory_allocated() == 500 * MIB
    assert torch.cuda.max_memory_reserved() == sim.held()[1]


def test_a_recorded_block_is_active_until_its_stream_is_done():
    sim.set(latency=FOREVER)
    side, tensor = torch.cuda.Stream(), block(48 * MIB)
    with torch.cuda.stream(side):
        sim.read(tensor)
    tensor.record_stream(side)
    del tensor
    assert torch.cuda.memory_allocated() == 0
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 48 * MIB
    assert torch.cuda.memory_snapshot()[0]["blocks"][0]["state"] == "active_pending_free"
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == 0


def test_recorded_blocks_complete_in_the_order_of_their_streams():
    sim.set(latency=FOREVER)
    torch.cuda.memory._record_memory_history(context=None)
    addresses, streams = [], [torch.cuda.Stream(), torch.cuda.Stream()]
    tensors = [block(48 * MIB) for _ in streams]
    for stream in streams:
        tensor = tensors.pop()
        sim.read(tensor, stream.cuda_stream)
        tensor.record_stream(stream)
        addresses.append(tensor.data_ptr())
        del tensor
    streams[1].synchronize()
    # A large request looks for finished blocks, and this one is too large to take either.
    _kept = block(200 * MIB)
    snapshot = torch.cuda.memory._snapshot()
    blocks = [entry for segment in snapshot["segments"] for entry in segment["blocks"]]
    assert [entry["address"] for entry in blocks if entry["state"] == "active_pending_free"] == addresses[:1]
    events = snapshot["device_traces"][0]
    assert [event["addr"] for event in events if event["action"] == "free_completed"] == addresses[1:]


def test_a_recorded_block_whose_stream_is_idle_completes_once():
    tensor = block(48 * MIB)
    tensor.record_stream(torch.cuda.Stream())
    del tensor
    _kept = block(48 * MIB)
    stats = torch.cuda.memory_stats()
    assert (stats["active.all.current"], stats["active.all.freed"]) == (1, 1)


def test_another_librarys_block_is_no_tensor():
    library, pointer = vmmpool._library.library(), c_void_p()
    _kept = block(30 * MIB)
    assert library.pool_malloc_ex(byref(pointer), 10 * MIB, None, None, 0) == 0
    assert sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot()) == 30 * MIB
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(pointer.value)
    assert vmmpool.owns(pointer.value) and torch.cuda.memory_allocated() == 30 * MIB


def test_the_gpu_sanitizer_hears_of_a_free_before_the_address_is_reused():
    events = []
    torch._C._activate_gpu_trace()
    _gpu_trace.register_callback_for_memory_allocation(lambda at: events.append(("alloc", at, vmmpool.owns(at))))
    _gpu_trace.register_callback_for_memory_deallocation(lambda at: events.append(("free", at, vmmpool.owns(at))))
    addresses = [block(MIB).data_ptr() for _ in range(2)]
    assert events == [(action, address, True) for address in addresses for action in ("alloc", "free")]


def test_the_profiler_sees_allocations():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        _kept = block(8 * MIB)
    assert max(event.device_memory_usage for event in profile.key_averages()) == 8 * MIB


def make_weights():
    return block(40 * MIB)


def make_shared():
    with vmmpool.torch.fixed():
        return block(30 * MIB)


def functions(entry):
    return [frame["name"] for frame in entry["frames"]]


def test_a_snapshot_has_python_frames_and_suits_the_viewer(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    torch.cuda.memory._set_memory_metadata("phase one")
    weights, shared = make_weights(), make_shared()
    block(1000)
    with pytest.raises(torch.OutOfMemoryError):
        block(5 * GIB)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    blocks = {entry["address"]: entry for segment in snapshot["segments"] for entry in segment["blocks"]}
    assert "make_weights" in functions(blocks[weights.data_ptr()])
    assert "make_shared" in functions(blocks[shared.data_ptr()])
    events = [event for event in snapshot["device_traces"][0] if not event["action"].startswith(("segment", "snap"))]
    assert [(event["action"], event["size"]) for event in events] == [
        ("alloc", 40 * MIB),
        ("alloc", 30 * MIB),
        ("alloc", 1000),
        ("free_requested", 1000),
        ("free_completed", 1000),
        ("oom", 5 * GIB),
    ]
    assert "make_weights" in functions(events[0]) and events[0]["user_metadata"] == "phase one"
    assert "cudaMalloc" in _memory_viz.trace(snapshot)
    assert "total_allocated: 70.0MiB" in _memory_viz.segsum(snapshot)
    assert "local_files" in _memory_viz.trace_plot(snapshot)


def test_frames_outlast_the_history_but_not_their_block():
    def frames():
        return functions(torch.cuda.memory_snapshot()[0]["blocks"][0])

    torch.cuda.memory._record_memory_history(stacks="python")
    weights = make_weights()
    address = weights.data_ptr()
    torch.cuda.memory._record_memory_history(None)
    assert "make_weights" in frames()
    del weights
    later = block(40 * MIB)
    assert later.data_ptr() == address and frames() == []


def test_history_options():
    def actions():
        return [event["action"] for event in torch.cuda.memory._snapshot()["device_traces"][0]]

    block(1)
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=4, skip_actions=["free_requested"])
    for _ in range(10):
        block(1)
    assert len(actions()) == 4 and "free_requested" not in actions() and "alloc" in actions()
    torch.cuda.memory._record_memory_history(None)
    block(1)
    assert actions() == []


def churn(seed, tensors):
    choose, streams = random.Random(seed), [torch.cuda.Stream() for _ in range(3)]
    for step in range(600):
        with torch.cuda.stream(choose.choice(streams)), vmmpool.torch.Heap("even" if seed % 2 == 0 else "default"):
            tensors[choose.randrange(16)] = tensor = block(choose.choice([1000, MIB, 30 * MIB, 170 * MIB]) + step)
            sim.write(tensor)
        if step % 5 == 0:
            tensor.record_stream(choose.choice(streams))
        if step % 40 == 0:
            torch.cuda.synchronize()
        if step % 250 == 0:
            torch.cuda.empty_cache()


@pytest.mark.parametrize("threads", [1, 3])
def test_history_replays_to_the_final_state(threads):
    """What the viewer relies on: every block lies in mapped memory, and the events explain the segments."""
    sim.set(latency=FOREVER)
    torch.cuda.memory._record_memory_history(context=None)
    tensors = {}
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda seed: churn(seed, tensors), range(1, threads + 1)))
    assert vmmpool.stats()["moves"] > 0
    snapshot = torch.cuda.memory._snapshot()

    # The addresses at which mapped memory starts or ends.
    edges, active = set(), {}

    def is_all(mapped, address, size):
        below = sum(edge <= address for edge in edges)
        return below % 2 == mapped and not any(address < edge < address + size for edge in edges)

    for event in snapshot["device_traces"][0]:
        action, address, size = event["action"], event["addr"], event["size"]
        if action in ("segment_map", "segment_unmap", "alloc"):
            assert is_all(action != "segment_map", address, size)
            assert not any(at < address + size and address < at + length for at, length in active.items())
        if action in ("segment_map", "segment_unmap"):
            edges ^= {address, address + size}
        elif action == "alloc":
            active[address] = size
        elif action == "free_completed":
            assert active.pop(address) == size

    segments = snapshot["segments"]
    blocks = [entry for segment in segments for entry in segment["blocks"]]
    for segment in segments:
        edges ^= {segment["address"], segment["address"] + segment["total_size"]}
    assert not edges
    assert active == {entry["address"]: entry["requested_size"] for entry in blocks if entry["state"] != "inactive"}
    assert all(sum(entry["size"] for entry in segment["blocks"]) == segment["total_size"] for segment in segments)
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved() == sim.held()[0]
    assert sum(segment["allocated_size"] for segment in segments) == torch.cuda.memory_allocated()


def test_a_trim_behind_pytorchs_back_makes_no_false_peak():
    block(2 * GIB)
    vmmpool.trim()
    with vmmpool.torch.fixed():
        block(GIB)
    assert torch.cuda.max_memory_reserved() == sim.held()[1]


def test_warm_allocations_are_counted_like_the_first():
    def once():
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.reset_accumulated_memory_stats()
        tensors = [block(size) for size in (1, 1000, MIB, MIB + 1, 30 * MIB)]
        del tensors[::2]
        return {name: value for name, value in torch.cuda.memory_stats().items() if name.startswith(("a", "req"))}

    with vmmpool.torch.fixed():
        _native = block(5 * MIB)
    cold, misses = once(), vmmpool.stats()["misses"]
    assert once() == cold and vmmpool.stats()["misses"] == misses
    assert (cold["allocation.all.peak"], cold["active.all.current"], cold["allocation.small_pool.freed"]) == (6, 3, 2)


def test_a_free_is_counted_before_another_thread_counts_a_new_tensor(full):
    # A free in a released heap calls the driver once the heap has the block back. It is held there.
    block(30 * MIB)
    with vmmpool.torch.Heap("released") as heap:
        freed = [block(1000)]
    heap.release()
    torch.cuda.reset_peak_memory_stats()
    sim.driver.cudasim_hold(b"cuCtxGetId", c_uint64(1))
    with ThreadPoolExecutor(2) as threads:
        threads.submit(freed.clear)
        assert sim.driver.cudasim_wait_held(b"cuCtxGetId", c_uint64(20_000))
        made = threads.submit(block, 30 * MIB)
        wait([made], timeout=0.2)
        sim.driver.cudasim_release(b"cuCtxGetId")
    assert torch.cuda.max_memory_allocated() == 30 * MIB


def test_tensors_that_a_device_reset_takes_are_counted_no_more(full):
    lost = [block(100 * MIB), block(1000)]
    assert runtime.cudaDeviceReset() == runtime.cudaSetDevice(0) == runtime.cudaFree(None) == 0
    _kept = block(50 * MIB)
    lost.clear()
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.current"] == stats["active_bytes.all.current"] == 50 * MIB
