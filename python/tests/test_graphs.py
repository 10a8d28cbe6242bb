"""CUDA graphs, MemPool and torch.compile."""

import threading
from ctypes import byref, c_void_p

import pytest
import torch
from support import FOREVER, GIB, MIB, block, filled, holds, in_pool, runtime, sim

import vmmpool


def test_a_graph_replays_after_the_pool_has_churned(either_route):
    source, graph = filled(MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source.clone().clone()
    for value in (2, 3):
        others = [filled(MIB, 9) for _ in range(4)]
        block(3 * GIB)
        torch.cuda.empty_cache()
        source.copy_(filled(MIB, value))
        graph.replay()
        assert holds(result, value)
        assert all(holds(other, 9) for other in others)


def test_a_graphs_memory_is_counted_and_goes_with_it(full):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = block(100 * MIB).zero_()
    assert in_pool(result)
    assert torch.cuda.memory_allocated() >= 100 * MIB
    assert torch.cuda.memory_reserved() == sim.held()[0]
    del graph, result
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == sim.held()[0] <= 2 * MIB


def test_a_block_freed_during_a_capture_comes_back_after_it(full):
    sim.set(latency=FOREVER)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        warm_up = block(GIB)
        sim.write(warm_up)
        address = warm_up.data_ptr()
        graph.capture_begin()
        _result = block(MIB).zero_()
        del warm_up
        assert torch.cuda.memory_allocated() < 2 * MIB
        graph.capture_end()
    assert not vmmpool.owns(address)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 10 * MIB
    graph.replay()


def test_the_pool_gives_way_during_a_capture(full):
    sim.set(latency=FOREVER)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        sim.write(block(3 * GIB))
        graph.capture_begin()
        result = block(2 * GIB)
        sim.write(result)
        with pytest.raises(torch.OutOfMemoryError):
            block(3 * GIB)
        graph.capture_end()
    graph.replay()


def test_another_stream_uses_the_pool_during_a_capture(full):
    other, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with vmmpool.torch.fixed():
        cached = block(100 * MIB)
    with torch.cuda.graph(graph):
        del cached
        _result = block(MIB).zero_()
        with torch.cuda.stream(other):
            assert in_pool(block(GIB))
            with pytest.raises(torch.OutOfMemoryError):
                block(5 * GIB)
    graph.replay()


def test_memory_is_reused_after_a_failed_capture(full):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        with pytest.raises(RuntimeError):
            stream.synchronize()
        with pytest.raises(RuntimeError):
            graph.capture_end()
        for _ in range(3):
            assert in_pool(block(3 * GIB))
    torch.cuda.empty_cache()
    assert vmmpool.stats()["held_bytes"] <= 2 * MIB


def test_graphed_callables_train(full):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda()
    graphed = torch.cuda.make_graphed_callables(model, (torch.empty(8, 64, device="cuda"),))
    graphed(torch.empty(8, 64, device="cuda")).sum().backward()
    assert sim.calls("cuGraphLaunch") == 2
    assert in_pool(model[0].weight)


def test_mem_pool(full):
    pool, earlier = torch.cuda.MemPool(), block(3 * GIB)
    with torch.cuda.use_mem_pool(pool):
        del earlier
        inside = block(2 * GIB)
        assert pool.use_count() == 2
    assert in_pool(inside) and in_pool(block(MIB))
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    reserved = torch.cuda.memory_reserved()
    del inside, pool
    assert torch.cuda.memory_reserved() == sim.held()[0] <= reserved - 2 * GIB


def test_compile_reduce_overhead(full):
    from torch._dynamo.utils import counters
    from torch._inductor import config, cudagraph_trees

    config.compile_threads = 1
    config.triton.slow_path_cudagraph_asserts = True

    @torch.compile(mode="reduce-overhead")
    def step(x, weight, branch):
        hidden = (x @ weight).relu()
        torch._dynamo.graph_break()
        return hidden.relu() @ weight if branch else hidden @ weight

    weight = torch.empty(256, 256, device="cuda", requires_grad=True)
    # Taking the other branch after a replay makes Inductor restore a checkpoint of the graphs' memory.
    for branch in [True] * 3 + [False] * 3:
        torch.compiler.cudagraph_mark_step_begin()
        step(torch.empty(64, 256, device="cuda"), weight, branch).sum().backward()
        weight.grad = None
    assert counters["inductor"]["cudagraph_skips"] == 0
    assert cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    assert sim.calls("cuGraphLaunch") >= 12
    assert in_pool(weight)
    assert torch.cuda.memory_reserved() == sim.held()[0]


@pytest.mark.parametrize("stream", [torch.cuda.Stream, torch.cuda.default_stream])
def test_another_stream_reuses_its_memory_during_a_capture(full, stream):
    sim.set(latency=FOREVER)
    other, graph = stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _result = block(MIB).zero_()
        with torch.cuda.stream(other):
            for _ in range(10):
                sim.write(block(GIB))
    graph.replay()


def test_a_block_recorded_on_a_capturing_stream_comes_back_after_the_capture(full):
    tensor, graph = block(3 * GIB), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _result = block(MIB).zero_()
        tensor.record_stream(torch.cuda.current_stream())
        del tensor
    assert in_pool(block(3 * GIB))


def test_a_free_on_a_new_thread_during_a_capture_starts_no_other_device(full):
    torch.cuda.set_device(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors, graph = [block(MIB)], torch.cuda.CUDAGraph()
        graph.capture_begin()
        _result = block(MIB).zero_()
        thread = threading.Thread(target=tensors.clear)
        thread.start()
        thread.join()
        graph.capture_end()
    assert not torch._C._cuda_hasPrimaryContext(0)


def test_running_out_does_not_break_a_capture_on_an_external_stream(full):
    handle = c_void_p()
    assert runtime.cudaStreamCreateWithFlags(byref(handle), 1) == 0
    other, dead, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(dead):
        block(100 * MIB).zero_()
    del dead
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        graph.capture_begin()
        _result = block(MIB).zero_()
        with torch.cuda.stream(other), pytest.raises(torch.OutOfMemoryError):
            block(5 * GIB)
        graph.capture_end()
    graph.replay()
