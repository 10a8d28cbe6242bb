"""Graph pools and MemPools in the pool. Every graph is replayed with operators that touch their tensors."""

import contextlib
import functools
import random

import pytest
import torch
from support import FOREVER, GIB, MIB, ForeignStream, block, filled, holds, in_pool, sim
from touching import TouchingKernels

import vmmpool


@pytest.fixture(autouse=True)
def touching(full):
    sim.set(latency=FOREVER)
    with TouchingKernels():
        yield


def capture(body, pool=None, stream=None):
    """Unlike torch.cuda.graph, it does not empty the cache first."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or shared_stream()):
        graph.capture_begin(pool=pool)
        try:
            graph.result = body()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def shared_stream():
    return torch.cuda.Stream()


def scratch(*sizes):
    """Blocks that are all live at once."""
    _blocks = [block(size).zero_() for size in sizes]


def replay(*graphs):
    for graph in graphs:
        graph.replay()
    torch.cuda.synchronize()


def reserved(pool):
    return sum(segment["total_size"] for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == pool)


@pytest.mark.parametrize("order", [sorted, reversed])
def test_graphs_that_share_a_pool_need_only_the_largest_ones_memory(order):
    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(lambda n=n: scratch(n * 9 * MIB, n * 31 * MIB), pool) for n in order(range(1, 31))]
    assert 1200 * MIB <= reserved(pool) <= 1220 * MIB
    torch.cuda.empty_cache()
    sim.write(block(2700 * MIB))
    replay(*graphs, *graphs[::-1])


def test_the_holes_between_earlier_outputs_serve_one_large_block():
    pool = torch.cuda.graph_pool_handle()
    first = capture(lambda: [block(200 * MIB).zero_() for _ in range(16)][::2], pool)
    second = capture(lambda: scratch(1500 * MIB), pool)
    assert reserved(pool) <= 3300 * MIB
    torch.cuda.empty_cache()
    replay(first, second, first)


def test_a_later_graph_leaves_the_outputs_that_are_kept_alone():
    pool, source = torch.cuda.graph_pool_handle(), filled(4 * MIB, 7)
    first = capture(lambda: source.clone().clone(), pool)
    other = filled(4 * MIB, 9)
    second = capture(lambda: other.clone().clone().clone(), pool)
    replay(first, second)
    assert holds(first.result, 7) and holds(second.result, 9)


def test_a_graph_replays_after_others_of_its_pool_are_gone():
    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(lambda n=n: scratch(n * 100 * MIB), pool) for n in (3, 5, 2, 4)]
    while graphs:
        torch.cuda.empty_cache()
        sim.write(block(3 * GIB))
        replay(*graphs)
        del graphs[len(graphs) // 2]
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_streams_that_fork_in_a_capture_share_no_memory():
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def forks():
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        scratch(100 * MIB)
        with torch.cuda.stream(side):
            scratch(100 * MIB)
        main.wait_stream(side)

    graphs = [capture(forks, pool) for _ in range(5)]
    assert reserved(pool) <= 220 * MIB
    replay(*graphs)


def test_a_recorded_tensor_is_reused_only_after_the_capture():
    pool, side = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def reads_aside():
        main, tensor = torch.cuda.current_stream(), block(100 * MIB).zero_()
        side.wait_stream(main)
        sim.read(tensor, side.cuda_stream)
        tensor.record_stream(side)
        del tensor
        scratch(100 * MIB)
        main.wait_stream(side)

    graphs = [capture(reads_aside, pool) for _ in range(4)]
    assert reserved(pool) <= 220 * MIB
    replay(*graphs)


def test_a_capture_on_an_external_stream_is_served_too():
    foreign, pool = ForeignStream(), torch.cuda.graph_pool_handle()
    stream = torch.cuda.ExternalStream(foreign.ptr)
    graphs = [capture(lambda n=n: (scratch(n * 50 * MIB), block(MIB).zero_())[1], pool, stream) for n in (1, 2, 3)]
    foreign.destroy()
    assert all(in_pool(graph.result) for graph in graphs) and reserved(pool) <= 160 * MIB
    torch.cuda.empty_cache()
    replay(*graphs)
    del graphs
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_tensor_that_was_live_in_the_pool_at_a_capture_stays_mapped():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        warmed_up = block(300 * MIB)
    graph = capture(lambda: sim.write(warmed_up), pool.id)
    warmed_up = None
    torch.cuda.empty_cache()
    sim.write(block(3 * GIB))
    replay(graph)


def test_what_no_graph_has_used_is_trimmed_and_the_rest_serves_again():
    pool = torch.cuda.MemPool()
    graph = capture(lambda: scratch(100 * MIB), pool.id)
    with torch.cuda.stream(shared_stream()), torch.cuda.use_mem_pool(pool):
        scratch(80 * MIB)
        assert reserved(pool.id) <= 104 * MIB
        scratch(GIB)
    torch.cuda.empty_cache()
    assert 100 * MIB <= reserved(pool.id) <= 104 * MIB
    replay(graph)


def test_weights_are_repacked_in_a_mem_pool_that_fills_the_device():
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        layers = [block(150 * MIB).zero_() for _ in range(23)]
        for index in range(len(layers)):
            layers[index] = torch.cat([layers[index], block(7 * MIB)])
    for layer in layers:
        sim.read(layer)


def test_a_mem_pool_that_lends_gives_even_what_its_graphs_have_captured():
    pool = torch.cuda.MemPool(use_on_oom=True)
    _graph = capture(lambda: scratch(3 * GIB), pool.id)
    with torch.cuda.stream(shared_stream()):
        assert in_pool(block(2 * GIB))


def grow_a_mem_pool():
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        scratch(GIB)
    return pool


def grow_a_heap():
    with vmmpool.torch.Heap("other"):
        scratch(GIB)


@pytest.mark.parametrize("then", [grow_a_mem_pool, grow_a_heap, lambda: capture(lambda: scratch(GIB))])
def test_a_workspace_that_is_freed_after_the_capture_stays_until_empty_cache(then):
    workspace = block(500 * MIB)
    graph = capture(lambda: sim.read(workspace))
    workspace = None
    _others = capture(lambda: scratch(MIB)), then(), capture(lambda: scratch(200 * MIB))
    replay(graph)
    torch.cuda.empty_cache()
    assert reserved((0, 0)) <= 2 * MIB


def test_idle_memory_that_graphs_might_read_still_gives_way_on_a_full_device():
    graph = capture(lambda: scratch(100 * MIB))
    scratch(3 * GIB)
    with torch.cuda.stream(shared_stream()):
        scratch(3 * GIB)
    replay(graph)


def test_a_freed_workspace_that_a_graph_writes_goes_to_no_other_stream():
    with torch.cuda.stream(shared_stream()):
        workspace = block(32 * MIB)
    graph = capture(lambda: sim.write(workspace))
    workspace = None
    _later = capture(lambda: scratch(512))
    tensors = [block(32 * MIB) for _ in range(8)]
    with torch.cuda.stream(shared_stream()):
        graph.replay()
    for tensor in tensors:
        sim.read(tensor)


def test_a_scalar_that_outlives_its_graph_keeps_no_large_page():
    losses = [capture(lambda: (scratch(512 * MIB), block(4).zero_())[1]).result for _ in range(5)]
    torch.cuda.empty_cache()
    assert sim.held()[0] <= (len(losses) + 1) * 2 * MIB


def test_a_mem_pools_tensor_that_lives_only_during_a_capture_stays_mapped():
    pool, side, graph = torch.cuda.MemPool(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        with torch.cuda.stream(side), torch.cuda.use_mem_pool(pool):
            tensor = block(64 * MIB)
        sim.write(tensor)
        del tensor
    torch.cuda.empty_cache()
    replay(graph)


def test_running_out_in_a_capture_raises_the_usual_error_and_harms_nothing():
    def runs_out():
        kept = block(GIB).zero_()
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            block(3500 * MIB)
        return kept

    replay(capture(runs_out))
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


@pytest.mark.parametrize("is_shared", [False, True])
def test_failed_captures_leak_nothing(is_shared):
    pool = torch.cuda.graph_pool_handle() if is_shared else None
    kept = capture(lambda: scratch(100 * MIB), pool)

    def fails():
        scratch(GIB)
        with contextlib.suppress(RuntimeError):
            torch.cuda.current_stream().synchronize()

    for _ in range(6):
        with pytest.raises(RuntimeError):
            capture(fails, pool)
    torch.cuda.empty_cache()
    replay(kept)
    del kept
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB


def test_a_memory_fraction_bounds_a_capture():
    torch.cuda.set_per_process_memory_fraction(0.25)
    with pytest.raises(torch.OutOfMemoryError):
        capture(lambda: scratch(600 * MIB, 600 * MIB))
    assert sim.held()[1] <= GIB


def test_a_checkpoint_brings_back_tensors_at_their_addresses_in_views_too():
    pool = torch.cuda.graph_pool_handle()
    first = capture(lambda: [block(100 * MIB).zero_() for _ in range(8)][::2], pool)
    second = capture(lambda: [block(size).zero_() for size in (350 * MIB, 1000)], pool)
    assert reserved(pool) < 850 * MIB
    addresses = {tensor.data_ptr() for tensor in first.result + second.result}
    allocated, state = torch.cuda.memory_allocated(), torch._C._cuda_getCheckpointState(0, pool)
    first.result = second.result = None
    third = capture(lambda: scratch(700 * MIB), pool)
    torch.cuda.empty_cache()
    assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)

    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, addresses)
    assert torch.cuda.memory_allocated() == allocated
    replay(first, second, third)
    for address in addresses:
        torch._C._cuda_cudaCachingAllocator_raw_delete(address)
    assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set())


@pytest.mark.parametrize("seed", range(4))
def test_random_captures_replay_on_a_tight_device(seed):
    sim.set(capacity=GIB, bytes=0)
    draw, pools, graphs, tensors = random.Random(seed), [torch.cuda.MemPool() for _ in range(2)], [], []

    def size():
        return int(2 ** draw.uniform(9, 27.5))

    def body():
        with contextlib.suppress(torch.OutOfMemoryError):
            scratch(*(size() for _ in range(draw.randint(1, 4))))
            return block(size() // 8 + 1).zero_()

    # PyTorch refuses a capture into a pool whose graphs are all gone.
    anchors, replays = [capture(lambda: scratch(1), pool.id) for pool in pools], 0
    for _ in range(300):
        action = draw.randrange(8)
        if action < 2:
            graphs.append(capture(body, draw.choice([None, *(pool.id for pool in pools)])))
        elif action < 4:
            scope = draw.choice([contextlib.nullcontext, lambda: torch.cuda.use_mem_pool(draw.choice(pools))])
            with scope(), contextlib.suppress(torch.OutOfMemoryError):
                tensors.append(block(size()).zero_())
        elif action < 6:
            for kept in (graphs, tensors):
                del kept[: draw.randint(0, len(kept) // 2)]
        elif action == 6:
            torch.cuda.empty_cache()
        else:
            replay(*graphs)
            replays += len(graphs)
    assert replays > 20
    for kept in (graphs, anchors, tensors, pools):
        kept.clear()
    torch.cuda.empty_cache()
    assert sim.held()[0] <= 2 * MIB
