"""Sleep and wake under PyTorch. The stand-in stops a program that touches a sleeping tensor."""

import pickle
import re
import runpy
import warnings

import pytest
import torch
from support import FOREVER, GIB, MIB, ROOT, ForeignGraph, block, filled, holds, objection, sim
from touching import TouchingKernels

import vmmpool
from vmmpool.torch import Heap, fixed

NOT_NOW = 13


def capture(*tensors, scratch=40 * MIB, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        for tensor in tensors:
            sim.read(tensor)
        sim.write(block(scratch))
    return graph


def leave_in_pytorchs_cache(size):
    with fixed():
        block(size)


def test_a_heap_sleeps_alone_and_wakes_with_its_bytes(either_route):
    awake = filled(3 * MIB, 9)
    before = sim.held()[0]
    with Heap("weights") as weights:
        layers = [filled(size, size % 251) for size in (1000, 5 * MIB)]
    weights.sleep()
    assert sim.held()[0] == before and holds(awake, 9)
    assert weights.stats().sleeping_bytes == weights.stats().used_bytes > 5 * MIB
    weights.wake()
    assert all(holds(layer, len(layer) % 251) for layer in layers)


def test_touching_a_sleeping_tensor_is_caught():
    def program():
        vmmpool.torch.install()
        tensor = block(MIB)
        vmmpool.sleep()
        sim.read(tensor)
        torch.cuda.synchronize()

    assert objection(program)


def test_the_whole_process_sleeps_with_no_heap_named(either_route):
    sim.set(latency=FOREVER)
    with TouchingKernels():
        model = torch.nn.Linear(256, 256).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        source, kept = torch.ones(64, 256, device="cuda"), [filled(3 * MIB, 7, f"cuda:{n}") for n in (0, 1)]
        graph = capture(source, model.weight)
        for _ in range(2):
            model(source).sum().backward()
            optimizer.step()
            graph.replay()
            vmmpool.sleep()
            assert sim.held(0)[0] == sim.held(1)[0] == 0
            vmmpool.wake()
        graph.replay()
    assert all(holds(tensor, 7) for tensor in kept)


def test_one_device_sleeps_alone(full):
    kept = filled(MIB, 1), filled(MIB, 2, "cuda:1")
    vmmpool.sleep(1)
    assert sim.held(1)[0] == 0 and holds(kept[0], 1)
    vmmpool.wake(0)
    assert sim.held(1)[0] == 0
    vmmpool.wake(1)
    assert holds(kept[1], 2)


def test_discarding_pins_nothing_and_a_kept_buffer_is_pinned_once(full):
    with Heap("cache") as cache:
        _kept = block(8 * MIB)
    for options, pins in [({"discard": True}, 0), ({}, 2), ({"keep_buffer": True}, 1)]:
        before = sim.calls("cuMemHostAlloc")
        for _ in range(2):
            cache.sleep(**options)
            cache.wake()
        assert sim.calls("cuMemHostAlloc") - before == pins


def test_a_graphs_pool_sleeps_with_the_heap_that_it_was_captured_in(full):
    outside = capture(scratch=100 * MIB)
    with Heap("engine") as engine:
        inside = capture(scratch=300 * MIB)
    engine.sleep(discard=True)
    assert 100 * MIB <= sim.held()[0] < 200 * MIB
    outside.replay()
    engine.wake()
    Heap("default").sleep()
    assert 300 * MIB <= sim.held()[0] < 400 * MIB
    Heap("default").wake()
    inside.replay()
    torch.cuda.synchronize()


def test_a_sleeping_pool_wakes_with_its_old_heap_after_a_capture_in_another(full):
    with Heap("old") as old:
        first = capture()
    old.sleep()
    with Heap("new") as new:
        second = capture(pool=first.pool())
    old.sleep(discard=True)
    second.replay()
    old.wake()
    first.replay()
    new.sleep()
    old.wake()
    assert sim.held()[0] <= 2 * MIB


def test_graphs_are_captured_beside_a_sleeping_pool_and_in_it_after_each_wake(full):
    sim.set(latency=FOREVER)
    with Heap("engine") as engine:
        weights = filled(5 * MIB, 3)
        graphs = [capture(weights)]
    for scratch in 70 * MIB, 100 * MIB:
        engine.sleep()
        batch = block(MIB)
        capture(batch).replay()
        torch.cuda.empty_cache()
        engine.wake()
        with engine:
            graphs.append(capture(weights, scratch=scratch, pool=graphs[0].pool()))
        for graph in graphs:
            graph.replay()
        assert holds(weights, 3)


def test_a_sleep_warns_only_of_memory_that_should_have_slept(monkeypatch):
    monkeypatch.setenv("VMMPOOL_FIXED", "1")
    vmmpool.torch.install()
    with Heap("cache", kind="network") as cache:
        _asleep = block(4 * MIB)
    with Heap("weights") as weights:
        _awake = block(6 * MIB)
        block(20 * MIB)
    warnings.simplefilter("error", RuntimeWarning)
    cache.sleep()
    for sleep in weights.sleep, vmmpool.sleep:
        with pytest.warns(RuntimeWarning, match=r"6\.00 MiB .* VMMPOOL_FIXED") as warned:
            sleep()
        assert warned[0].filename == __file__


def test_a_pool_that_never_splits_stays_awake_with_no_warning(full):
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(4 * MIB, 1)
    warnings.simplefilter("error", RuntimeWarning)
    vmmpool.sleep()
    assert holds(tensor, 1)


def test_the_random_generators_graph_state_is_in_no_named_heap(either_route):
    with Heap("engine") as engine:
        _first = capture()
    assert engine.stats().requested_bytes == 0


def test_statistics_and_snapshots_stay_true(full):
    torch.cuda.memory._record_memory_history(context=None)
    awake = block(30 * MIB)
    with Heap("weights") as weights:
        kept, graph = [block(1000), block(200 * MIB), block(50 * MIB)], capture()
        block(300 * MIB)
    allocated, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved()
    weights.sleep(discard=True)
    del kept[-1]

    stats, snapshot = torch.cuda.memory_stats(), torch.cuda.memory._snapshot()
    assert stats["allocated_bytes.all.current"] == allocated - 50 * MIB > sim.held()[0]
    assert stats["reserved_bytes.all.current"] == sim.held()[0] and stats["reserved_bytes.all.peak"] == peak
    assert stats["reserved_bytes.large_pool.current"] >= awake.nbytes
    assert min(stats.values()) >= -1
    assert not any(size for name, size in stats.items() if re.search("private_pools.*current", name))
    assert sum(segment["allocated_size"] for segment in snapshot["segments"]) == allocated - 50 * MIB
    signs = {"segment_map": 1, "segment_unmap": -1}
    mapped = sum(signs.get(event["action"], 0) * event["size"] for event in snapshot["device_traces"][0])
    assert mapped == sum(segment["total_size"] for segment in snapshot["segments"])

    torch.cuda.reset_peak_memory_stats()
    weights.wake()
    graph.replay()
    held = sim.held()[0]
    weights.sleep(discard=True)
    assert torch.cuda.max_memory_reserved() == held


def test_the_out_of_memory_text_sets_sleeping_tensors_apart(full):
    _asleep = block(GIB)
    vmmpool.sleep(discard=True)
    _awake = block(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        block(4 * GIB)
    pattern = r"100\.00 MiB is allocated by PyTorch, and \S+ (bytes|MiB) is reserved .* Another 1024\.00 MiB is asleep"
    assert re.search(pattern, str(raised.value)), raised.value


def test_only_a_whole_sleep_empties_pytorchs_cache_and_fixed_tensors_stay_awake(full):
    with fixed():
        shared = filled(20 * MIB, 3)
    leave_in_pytorchs_cache(100 * MIB)
    Heap("default").sleep()
    assert sim.held()[0] == 120 * MIB
    vmmpool.sleep()
    assert sim.held()[0] == torch.cuda.memory_reserved() == 20 * MIB and holds(shared, 3)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_a_wake_takes_pytorchs_cache(full, fraction):
    torch.cuda.set_per_process_memory_fraction(fraction)
    size = int(3 * GIB * fraction)
    with Heap("cache") as cache:
        kept = block(size)
    cache.sleep(discard=True)
    leave_in_pytorchs_cache(size)
    cache.wake()
    sim.write(kept)
    assert sim.held()[0] == torch.cuda.memory_reserved() <= 4 * GIB * fraction


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_a_wake_that_does_not_fit_raises_pytorchs_error_and_can_be_repeated(either_route, fraction):
    torch.cuda.set_per_process_memory_fraction(fraction)
    size = int(3 * GIB * fraction)
    with Heap("engine") as engine:
        weights = filled(MIB, 5)
        engine.sleep()
        _cache = block(size)
        engine.sleep(discard=True)
    other = block(size)
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. .*wake again") as raised:
        engine.wake()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, vmmpool.Error) and copy.status == 1
    del other
    engine.wake()
    assert holds(weights, 5)


def test_a_free_that_was_held_back_for_a_capture_is_not_saved(full):
    stream = torch.cuda.Stream()
    dropped, graph = block(64 * MIB), torch.cuda.CUDAGraph()
    dropped.record_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        del dropped
        sim.write(block(MIB))
    vmmpool.sleep()
    assert vmmpool.stats()["sleeping_bytes"] < MIB
    vmmpool.wake()
    graph.replay()
    assert sim.held()[0] < 64 * MIB


def test_a_tensor_that_waits_for_a_recorded_stream_is_gone_after_a_sleep(full):
    sim.set(latency=FOREVER)
    stream, tensor = torch.cuda.Stream(), block(64 * MIB)
    sim.read(tensor, stream.cuda_stream)
    tensor.record_stream(stream)
    del tensor
    vmmpool.sleep()
    vmmpool.wake()
    assert sim.held()[0] == torch.cuda.memory_stats()["active_bytes.all.current"] == 0


@pytest.mark.parametrize("is_foreign", [False, True])
def test_a_sleep_in_a_capture_is_refused_and_the_capture_goes_on(full, is_foreign):
    tensor, stream = block(MIB), torch.cuda.Stream()
    graph = ForeignGraph(stream.cuda_stream) if is_foreign else torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        leave_in_pytorchs_cache(20 * MIB)
        with graph if is_foreign else torch.cuda.graph(graph):
            with pytest.raises(vmmpool.Error, match="capture") as raised:
                vmmpool.sleep()
            sim.write(tensor)
    assert raised.value.status == NOT_NOW
    graph.replay()
    torch.cuda.synchronize()


def test_sleeping_before_cuda_has_started_does_nothing():
    vmmpool.torch.install()
    vmmpool.sleep()
    Heap("weights").sleep()
    vmmpool.wake()
    assert not torch.cuda.is_initialized()


def test_bad_arguments_are_refused(full):
    tensor, released = filled(MIB, 4), Heap("released")
    released.release()
    for call, error in [
        (lambda: Heap("default").sleep("weights"), TypeError),
        (lambda: vmmpool.sleep(True), TypeError),
        (lambda: vmmpool.sleep(-1), ValueError),
        (lambda: vmmpool.sleep(7), vmmpool.Error),
        (lambda: vmmpool.wake(7), vmmpool.Error),
        (released.sleep, vmmpool.Error),
        (released.wake, vmmpool.Error),
    ]:
        with pytest.raises(error):
            call()
    assert holds(tensor, 4)


def test_the_example_fits_only_by_taking_turns_and_touches_nothing_asleep():
    sim.set(bytes=0, latency=FOREVER)
    example = runpy.run_path(str(ROOT / "python/examples/take_turns.py"))
    with TouchingKernels():
        run = example["take_turns"](rounds=2, sleeps=True)
    assert sim.held()[1] == run["reserved"] <= example["ROOM"] < run["allocated"]
