"""PyTorch's rules for graph pools and MemPools. With `either_allocator`, a test runs on PyTorch's own too."""

import contextlib
import ctypes
import threading

import pytest
import torch
from support import GIB, MIB, ForeignGraph, ForeignStream, block, filled, holds, run, sim

import vmmpool

NO_POOL = (0, 0)
needs_exact_addresses = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_resize_with_addr_"), reason="this PyTorch cannot ask for an address"
)


@pytest.fixture(params=["native", "vmmpool"])
def either_allocator(request, devices):
    if request.param == "vmmpool":
        vmmpool.torch.install()
    torch.cuda.init()


@contextlib.contextmanager
def capturing(pool=None, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        graph.capture_begin(pool=pool)
        try:
            yield graph
        finally:
            graph.capture_end()


def touched(size):
    tensor = block(size)
    sim.write(tensor)
    return tensor


def segment_of(tensor):
    segments = torch.cuda.memory_snapshot()
    (found,) = (one for one in segments if 0 <= tensor.data_ptr() - one["address"] < one["total_size"])
    return found


def pool_of(tensor):
    return segment_of(tensor)["segment_pool_id"]


def reserved(pool):
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot(pool))


def on_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results.pop()


# Scopes.


def test_the_innermost_mem_pool_wins_and_only_on_its_thread(either_allocator):
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            tensors = [block(MIB), on_a_thread(lambda: block(MIB))]
        tensors.append(block(MIB))
    assert [pool_of(tensor) for tensor in tensors] == [inner.id, NO_POOL, outer.id]


def test_a_capture_inside_a_mem_pool_takes_its_own_stream_only(either_allocator):
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(MIB)  # PyTorch's allocator cannot grow beside a capture.
        with capturing() as graph:
            captured = touched(MIB)
            with torch.cuda.stream(torch.cuda.default_stream()):
                aside = block(MIB)
    assert (pool_of(captured), pool_of(aside)) == (graph.pool(), pool.id)


def test_a_mem_pool_inside_a_capture_wins_and_keeps_what_the_graph_uses(either_allocator):
    pool = torch.cuda.MemPool()
    with capturing() as graph, torch.cuda.use_mem_pool(pool):
        tensor = touched(100 * MIB)
    assert pool_of(tensor) == pool.id
    del tensor
    torch.cuda.empty_cache()
    assert reserved(pool.id) >= 100 * MIB
    graph.replay()


def test_a_freed_workspace_stays_in_its_mem_pool_for_another_pools_graph(either_allocator):
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        workspace = block(100 * MIB)
    with capturing() as graph:
        sim.read(workspace)
    del workspace
    torch.cuda.empty_cache()
    graph.replay()
    del graph, pool
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_pool_that_is_entered_twice_is_refused_and_stays_in_use(either_allocator):
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        with pytest.raises(RuntimeError, match="already recording"), torch.cuda.use_mem_pool(pool):
            pass
        inside = block(MIB)
    assert (pool_of(inside), pool_of(block(MIB))) == (pool.id, NO_POOL)


def test_a_pool_may_be_routed_to_an_inner_capture_and_back(full):
    """PyTorch's calls for a conditional node, whose body is a second capture on a stream that it then destroys."""
    pool, child = torch.cuda.graph_pool_handle(), ForeignStream()

    def route_to_current_stream():
        torch._C._cuda_endAllocateToPool(0, pool)
        torch._C._cuda_beginAllocateCurrentStreamToPool(0, pool)
        torch._C._cuda_releasePool(0, pool)

    with capturing(pool) as graph:
        tensors = [touched(50 * MIB)]
        with torch.cuda.stream(torch.cuda.ExternalStream(child.ptr)):
            route_to_current_stream()
            with ForeignGraph(child.ptr) as body:
                tensors.append(touched(60 * MIB))
        child.destroy()
        route_to_current_stream()
        tensors.append(touched(70 * MIB))
    assert [pool_of(tensor) for tensor in tensors] == [pool] * 3
    tensors.clear()
    torch.cuda.empty_cache()
    graph.replay()
    body.stream = None
    body.replay()
    del graph
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


# Failed captures.


def fail_a_capture(stream=None, pool=None):
    with pytest.raises(RuntimeError), capturing(pool, stream):
        touched(GIB)
        torch.cuda.current_stream().synchronize()


def test_a_capture_that_failed_on_another_thread_leaks_nothing(full):
    on_a_thread(fail_a_capture)
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_capture_that_failed_on_an_external_stream_leaks_nothing(full):
    foreign = ForeignStream()
    fail_a_capture(torch.cuda.ExternalStream(foreign.ptr))
    foreign.destroy()
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_failed_capture_does_not_keep_a_mem_pool(full):
    pool = torch.cuda.MemPool()
    fail_a_capture(pool=pool.id)
    assert pool.use_count() == 1
    del pool
    assert sim.held()[0] <= 2 * MIB


@pytest.mark.parametrize("is_dropped_first", [False, True])
def test_an_abandoned_capture_leaks_nothing_once_its_stream_has_stopped_capturing(full, is_dropped_first):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        touched(GIB)
    if is_dropped_first:
        graph = None
    raw = ctypes.c_void_p()
    assert sim.driver.cuStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(raw)) == 0
    assert sim.driver.cuGraphDestroy(raw) == 0
    torch.cuda.empty_cache()
    del graph
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_capture_goes_on_after_an_end_on_the_wrong_stream(either_allocator):
    with capturing() as graph:
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="same stream"):
            graph.capture_end()
        tensor = touched(MIB)
    assert pool_of(tensor) == graph.pool()


# Statistics, snapshots and history.


def test_a_segment_has_the_stream_of_its_tensors(either_allocator):
    stream = torch.cuda.Stream()
    with capturing(stream=stream) as _graph:
        captured = touched(40 * MIB)
    assert [segment_of(tensor)["stream"] for tensor in (captured, block(40 * MIB))] == [stream.cuda_stream, 0]


def test_a_pool_keeps_its_id_while_a_tensor_outlives_its_graph(either_allocator):
    with capturing() as graph:
        kept, _dropped = touched(100 * MIB), touched(400 * MIB)
    pool = graph.pool()
    del graph, _dropped
    torch.cuda.empty_cache()
    assert pool_of(kept) == pool and 100 * MIB <= reserved(pool) < 200 * MIB
    del kept
    torch.cuda.empty_cache()
    assert reserved(pool) == 0


def test_a_graphs_scratch_is_reserved_but_not_allocated(either_allocator):
    with capturing() as graph:
        _kept = touched(100 * MIB)
        touched(300 * MIB)
    graph.replay()
    torch.cuda.empty_cache()
    names = ("allocated_bytes", "active_bytes", "requested_bytes")
    large = torch.cuda.memory_stats_as_nested_dict()
    assert [large[name]["large_pool"]["current"] for name in names] == [100 * MIB] * 3
    assert [large[name]["large_pool"]["peak"] for name in names] == [400 * MIB] * 3
    assert 400 * MIB <= reserved(graph.pool()) <= torch.cuda.memory_reserved() == sim.held()[0]


def test_reserved_bytes_are_counted_for_each_pool(either_allocator):
    def counts():
        return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]

    if "reserved_bytes_by_private_pools" not in torch.cuda.memory_stats_as_nested_dict():
        pytest.skip("this PyTorch has no such statistic")
    pool, _outside = torch.cuda.MemPool(), block(50 * MIB)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(100 * MIB), block(1)]
    key, most = pool.id, reserved(pool.id)
    assert counts().keys() == {key}
    assert [counts()[key][size]["current"] for size in ("small_pool", "large_pool")] == [2 * MIB, most - 2 * MIB]
    del tensors, pool
    assert counts()[key]["all"] == {"current": 0, "peak": most, "allocated": most, "freed": most}
    torch.cuda.reset_peak_memory_stats()
    assert counts()[key]["all"] == {"current": 0, "peak": 0, "allocated": most, "freed": most}
    torch.cuda.reset_accumulated_memory_stats()
    assert not any(counts().get(key, {"all": {}})["all"].values())


def test_the_history_has_a_captures_tensors_and_a_replay_adds_nothing(either_allocator):
    torch.cuda.memory._record_memory_history(stacks="python")
    stream = torch.cuda.Stream()
    with capturing(stream=stream) as graph:
        address = touched(40 * MIB).data_ptr()
    graph.replay()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    events = [event for event in trace if event.get("addr") == address and not event["action"].startswith("segment")]
    assert [event["action"] for event in events] == ["alloc", "free_requested", "free_completed"]
    assert {(event["size"], event["stream"]) for event in events} == {(40 * MIB, stream.cuda_stream)}
    assert events[0]["frames"] and events[0].get("pool_id", graph.pool()) == graph.pool()


def test_a_memory_fraction_covers_pools_and_the_cache_gives_way_to_them(full):
    torch.cuda.set_per_process_memory_fraction(0.25)
    block(700 * MIB)
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        _kept = block(700 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(700 * MIB)
    assert sim.held()[1] <= GIB


# Kinds of MemPool.


def test_each_tensor_of_a_no_split_pool_has_a_segment_in_a_capture_too(either_allocator):
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(4 * MIB), block(4 * MIB)]
    with capturing(pool.id) as graph:
        tensors += [touched(4 * MIB), touched(4 * MIB)]
    starts = [segment_of(tensor)["address"] for tensor in tensors]
    assert starts == [tensor.data_ptr() for tensor in tensors]
    tensors.clear()
    torch.cuda.empty_cache()
    graph.replay()


USERS_ALLOCATOR = """
#include <cstddef>
extern "C" {
int cudaMalloc(void**, size_t), cudaFree(void*);
long held_bytes;
void* take(size_t size, int, void*) {
  void* memory = nullptr;
  if (cudaMalloc(&memory, size) == 0) held_bytes += size;
  return memory;
}
void give(void* memory, size_t size, int, void*) {
  if (cudaFree(memory) == 0) held_bytes -= size;
}
}
"""


@pytest.fixture
def users(tmp_path):
    """An allocator, and the count of its bytes."""
    (tmp_path / "users.cpp").write_text(USERS_ALLOCATOR)
    run("c++", "-shared", "-fPIC", "users.cpp", "-ousers.so", cwd=tmp_path)
    path = str(tmp_path / "users.so")
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "take", "give")
    return allocator.allocator(), ctypes.c_long.in_dll(ctypes.CDLL(path), "held_bytes")


def test_a_mem_pool_with_the_users_allocator_gets_its_memory_there(either_allocator, users):
    allocator, held = users
    block(3 * GIB)
    if torch.cuda.get_allocator_backend() == "native":
        torch.cuda.empty_cache()  # In PyTorch 2.11 its cache does not give way to a MemPool.
    pool = torch.cuda.MemPool(allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = block(2 * GIB)
    with capturing(pool.id) as graph:
        touched(100 * MIB)
    torch.cuda.empty_cache()
    graph.replay()
    assert pool_of(tensor) == pool.id and held.value >= 2 * GIB + 100 * MIB
    assert held.value == reserved(pool.id) and torch.cuda.memory_reserved() == sim.held()[0]
    del tensor, graph, pool
    assert held.value == 0


def test_a_mem_pool_with_the_users_allocator_lends_only_if_told_to(either_allocator, users):
    lender, keeper = (torch.cuda.MemPool(users[0], use_on_oom=lends) for lends in (True, False))
    for pool in (keeper, lender):
        with torch.cuda.use_mem_pool(pool):
            block(1500 * MIB)
    borrowed = block(1400 * MIB)
    assert pool_of(borrowed) == lender.id
    with pytest.raises(torch.OutOfMemoryError):
        block(1400 * MIB)


def test_a_lender_that_is_gone_opens_no_way_past_the_pools_limit(full):
    torch.cuda.MemPool(use_on_oom=True)
    vmmpool.set_limit(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(200 * MIB)


# Exact addresses.


def take_at(address, size):
    tensor = block(0)
    tensor.untyped_storage()._resize_with_addr_(size, address)
    return tensor.set_(tensor.untyped_storage())


@needs_exact_addresses
@pytest.mark.parametrize("size", [1000, 30 * MIB])
def test_a_later_capture_takes_an_output_again_at_its_address(either_allocator, size):
    pool, stream, source = torch.cuda.graph_pool_handle(), torch.cuda.Stream(), filled(size, 7)
    with capturing(pool, stream) as first:
        address = [source.clone() for _ in range(3)][1].data_ptr()
    with capturing(pool, stream) as second:
        output = take_at(address, size)
        with pytest.raises(RuntimeError):
            take_at(address, size)
        copy = output.clone()
    assert output.data_ptr() == address and torch._C._cuda_checkPoolLiveAllocations(0, pool, {address, copy.data_ptr()})
    first.replay()
    second.replay()
    assert holds(copy, 7)


@needs_exact_addresses
def test_an_address_is_refused_outside_its_pool_and_off_the_alignment(either_allocator):
    pool, other, stream = torch.cuda.MemPool(), torch.cuda.MemPool(), torch.cuda.Stream()
    with capturing(pool.id, stream) as _graph:
        address = touched(30 * MIB).data_ptr()
    with torch.cuda.stream(stream):
        for scope, start, size in [(None, 0, 4 * MIB), (other, 0, 4 * MIB), (pool, 8, 4 * MIB), (pool, 0, GIB)]:
            with torch.cuda.use_mem_pool(scope) if scope else contextlib.nullcontext(), pytest.raises(RuntimeError):
                take_at(address + start, size)
        with torch.cuda.use_mem_pool(pool):
            assert take_at(address + 2 * MIB, 4 * MIB).data_ptr() == address + 2 * MIB


@needs_exact_addresses
def test_an_address_that_no_graph_has_used_is_refused_with_the_reason(full):
    address = block(30 * MIB).data_ptr()
    with pytest.raises(RuntimeError, match="captured"):
        take_at(address, 30 * MIB)


@needs_exact_addresses
def test_a_no_split_pool_gives_only_the_start_of_a_segment(full):
    pool, stream = torch.cuda.MemPool(no_split=True), torch.cuda.Stream()
    with capturing(pool.id, stream) as _graph:
        address = touched(30 * MIB).data_ptr()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        with pytest.raises(RuntimeError):
            take_at(address + 2 * MIB, 4 * MIB)
        assert take_at(address, 30 * MIB).data_ptr() == address


@pytest.mark.skipif(not hasattr(torch.cuda.memory, "_restore_expandable_segments"), reason="new in a later PyTorch")
def test_segments_that_pytorchs_allocator_saved_are_restored(either_allocator):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    foreign = ForeignStream()
    with torch.cuda.stream(torch.cuda.ExternalStream(foreign.ptr)):
        saved = segment_of(block(40 * MIB))
    torch.cuda.empty_cache()
    pool = torch.cuda.MemPool()
    torch.cuda.memory._restore_expandable_segments([saved], pool.id)
    with torch.cuda.use_mem_pool(pool):
        tensor = take_at(saved["address"], 40 * MIB)
    assert pool_of(tensor) == pool.id and torch.cuda.memory_allocated() == 40 * MIB
    assert torch.cuda.memory_reserved() == sim.held()[0]


# Inductor.


def test_inductors_checks_hold_as_it_records_again_for_new_sizes_and_weights(full):
    from torch._dynamo.utils import counters
    from torch._inductor import config, cudagraph_trees

    config.compile_threads = 1
    config.triton.slow_path_cudagraph_asserts = config.triton.fast_path_cudagraph_asserts = True
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(2))).cuda()
    step, replaced = torch.compile(model, mode="reduce-overhead", dynamic=True), []

    def train(rows):
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            step(torch.empty(rows, 1024, device="cuda")).sum().backward()
            model.zero_grad()
            torch.cuda.empty_cache()
        return sim.calls("cuStreamBeginCapture_v2")

    small, large, small_again = train(300), train(9000), train(300)
    replaced.append(model[0].weight)
    model[0].weight = torch.nn.Parameter(torch.empty(1024, 1024, device="cuda"))
    assert 0 < small < large == small_again < train(300)
    assert counters["inductor"]["cudagraph_skips"] == 0
    pool = cudagraph_trees.get_manager(0).cuda_graphs_thread_pool
    assert reserved(pool) > 0 and torch.cuda.memory_reserved() == sim.held()[0]
    torch._dynamo.reset()
    torch.cuda.empty_cache()
    assert reserved(pool) == 0
