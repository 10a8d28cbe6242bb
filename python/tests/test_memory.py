"""Allocation, running out, the cache and the memory fraction."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import pytest
import torch
from support import FOREVER, GIB, MIB, block, filled, holds, in_pool, overlap, runtime, sim

import vmmpool


def test_tensors_come_from_the_pool_and_keep_their_bytes(either_route):
    small, large = filled(100, 1), filled(30 * MIB, 2, "cuda:1")
    assert in_pool(small) and in_pool(large)
    assert holds(small, 1) and holds(large, 2)
    assert [vmmpool.stats(device)["requested_bytes"] for device in (0, 1)] == [100, 30 * MIB]
    assert block(0).data_ptr() == 0
    del small, large
    assert vmmpool.stats(0)["live_allocations"] == vmmpool.stats(1)["live_allocations"] == 0


def test_the_packages_controls_default_to_the_current_device(either_route):
    torch.cuda.set_device(1)
    _kept = block(1000)
    vmmpool.set_limit(GIB)
    assert vmmpool.stats() == vmmpool.stats(1)
    assert vmmpool.stats()["limit_bytes"] == GIB < vmmpool.stats(0)["limit_bytes"]


def test_a_tensor_is_freed_on_any_thread_with_any_device_current(either_route):
    sim.set(latency=FOREVER)
    stream = torch.cuda.Stream(1)
    with torch.cuda.stream(stream):
        tensors = [block(48 * MIB)]
        sim.write(tensors[0])
    thread = threading.Thread(target=tensors.clear)
    thread.start()
    thread.join()
    assert vmmpool.stats(1)["live_allocations"] == 0
    with torch.cuda.device(1):
        sim.write(block(48 * MIB))


def test_holes_are_closed_and_no_tensor_moves(either_route):
    tensors = [block(321 * MIB) for _ in range(12)][::2]
    for number, tensor in enumerate(tensors):
        tensor[-MIB:].copy_(filled(MIB, number))
    addresses = [tensor.data_ptr() for tensor in tensors]
    assert in_pool(block(1600 * MIB))
    assert vmmpool.stats()["moves"] > 0
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert all(holds(tensor[-MIB:], number) for number, tensor in enumerate(tensors))


@pytest.mark.parametrize("size", [2 * GIB, 5 * GIB, 1 << 59, 1 << 62])
def test_out_of_memory_raises_and_the_program_goes_on(either_route, size):
    kept = block(3 * GIB)
    with pytest.raises(RuntimeError, match=r"^CUDA out of memory\.") as raised:
        block(size)
    assert raised.type is (
        RuntimeError if torch.cuda.get_allocator_backend() == "pluggable" else torch.OutOfMemoryError
    )
    del kept
    assert in_pool(block(2 * GIB))


def test_out_of_memory_is_counted_observed_and_explained(full):
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: seen.append(figures))
    _kept = block(3 * GIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"allocate 2\.00 GiB.* 3\.00 GiB is allocated by PyTorch"):
        block(2 * GIB)
    assert seen == [(0, 2 * GIB, 4 * GIB, torch.cuda.mem_get_info()[0])]
    assert torch.cuda.memory_stats()["num_ooms"] == 1


def test_a_passing_driver_failure_raises_nothing(either_route):
    block(1)
    sim.driver.cudasim_fail(b"cuMemCreate", c_size_t(1), c_size_t(1), 999)
    assert in_pool(block(GIB))


def test_a_sticky_driver_failure_is_not_called_out_of_memory(either_route):
    block(1)
    sim.driver.cudasim_fail(b"cuMemCreate", c_size_t(1), c_size_t(FOREVER), 700)
    with pytest.raises(RuntimeError, match=r"^vmmpool: .*cuMemCreate"):
        block(GIB)
    sim.driver.cudasim_clear_failures()
    assert in_pool(block(GIB))


def test_the_native_allocators_own_error_reaches_the_program_once(full):
    block(1)
    sim.driver.cudasim_fail(b"cuMemAlloc_v2", c_size_t(1), c_size_t(1), 999)
    with vmmpool.torch.fixed():
        with pytest.raises(torch.AcceleratorError, match=r"^CUDA error"):
            block(GIB)
        assert not in_pool(block(GIB))
    sim.driver.cudasim_fail(b"cuMemCreate", c_size_t(1), c_size_t(FOREVER), 700)
    with pytest.raises(RuntimeError, match=r"^vmmpool: .*cuMemCreate"):
        block(GIB)


def test_empty_cache_gives_memory_back_on_each_device(either_route):
    sim.set(latency=FOREVER)
    for device in (0, 1):
        with torch.cuda.device(device):
            sim.write(block(GIB))
    assert sim.held(-1)[0] >= 2 * GIB
    torch.cuda.empty_cache()
    assert sim.held(-1)[0] == 0


def test_memory_fraction(either_route):
    block(3 * GIB)
    torch.cuda.set_per_process_memory_fraction(0.25, 0)
    assert sim.held()[0] <= GIB
    block(GIB - 8 * MIB)
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        block(GIB + 1)
    block(2 * GIB, "cuda:1")
    torch.cuda.set_per_process_memory_fraction(1.0, 0)
    block(3 * GIB)


def test_a_fraction_never_raises_the_pools_own_limit(either_route):
    vmmpool.set_limit(GIB)
    for fraction, limit in [(0.5, GIB), (0.125, GIB // 2), (1.0, GIB)]:
        torch.cuda.set_per_process_memory_fraction(fraction)
        assert vmmpool.stats()["limit_bytes"] == limit


def test_a_fraction_is_one_budget_over_both_allocators(full):
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert torch.cuda.get_per_process_memory_fraction() == 0.5
    with vmmpool.torch.fixed():
        native = block(1200 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"2\.00 GiB allowed"):
        block(1200 * MIB)
    del native
    pooled = block(1200 * MIB)
    with vmmpool.torch.fixed():
        with pytest.raises(torch.OutOfMemoryError, match=r"2\.00 GiB allowed"):
            block(1200 * MIB)
        del pooled
        block(1200 * MIB)
    assert sim.held()[1] <= 2 * GIB


def test_each_allocator_gives_way_to_the_other(full):
    for _ in range(2):
        assert in_pool(block(3 * GIB))
        with vmmpool.torch.fixed():
            assert not in_pool(block(3 * GIB))
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@pytest.mark.parametrize("device", [0, 1])
def test_record_stream_delays_reuse(either_route, device):
    sim.set(latency=FOREVER)
    torch.cuda.set_device(device)
    side = torch.cuda.Stream()
    tensor = block(48 * MIB)
    address = tensor.data_ptr()
    with torch.cuda.stream(side):
        sim.read(tensor)
    tensor.record_stream(side)
    block(0).record_stream(side)
    del tensor
    second = block(48 * MIB)
    sim.write(second)
    assert not overlap(address, second)
    side.synchronize()
    assert overlap(address, block(48 * MIB))


@pytest.mark.parametrize(("route", "reachable"), [("full", 1), ("full", 0), ("pluggable", 1), ("pluggable", 0)])
def test_record_stream_with_another_devices_default_stream(request, route, reachable):
    sim.set(latency=FOREVER, peer=reachable)
    request.getfixturevalue(route)
    tensor, copy = block(48 * MIB), block(48 * MIB, "cuda:1")
    with torch.cuda.device(1):
        pointers = map(c_void_p, (copy.data_ptr(), tensor.data_ptr()))
        assert runtime.cudaMemcpyPeerAsync(next(pointers), 1, next(pointers), 0, c_size_t(48 * MIB), None) == 0
    tensor.record_stream(torch.cuda.default_stream(1))
    del tensor
    sim.write(block(48 * MIB))
    assert vmmpool.stats(0)["live_allocations"] == 0


def test_record_stream_reaches_the_native_allocator(full):
    sim.set(latency=FOREVER)
    side = torch.cuda.Stream()
    with vmmpool.torch.fixed():
        tensor = block(48 * MIB)
        address = tensor.data_ptr()
        with torch.cuda.stream(side):
            sim.read(tensor)
        tensor.record_stream(side)
        del tensor
        assert not overlap(address, block(48 * MIB))


def test_a_warm_loop_records_no_event_and_maps_nothing(full):
    def counts():
        return [sim.calls(name) for name in ("cuEventRecord", "cuStreamGetId", "cuMemMap")]

    block(MIB)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        block(MIB)
    block(MIB)
    before = counts()
    for _ in range(100):
        block(MIB)
    assert counts() == before
    del pool


def test_a_warm_stream_still_heeds_fixed_a_mem_pool_and_the_history(full):
    def warm():
        for _ in range(3):
            assert in_pool(block(MIB))

    warm()
    with vmmpool.torch.fixed():
        assert not in_pool(block(MIB))
    warm()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        inside = block(MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [inside.data_ptr()]
    warm()
    torch.cuda.memory._record_memory_history(context=None)
    block(MIB)
    actions = [event["action"] for event in torch.cuda.memory._snapshot()["device_traces"][0]]
    assert actions[:3] == ["alloc", "free_requested", "free_completed"]


def test_raw_allocations(full):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        block(1)
    address = torch.cuda.caching_allocator_alloc(1000, 0, side)
    assert vmmpool.owns(address) and torch.cuda.memory_allocated() == 1024
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)


def test_the_cache_can_be_switched_off_with_tensors_alive(full):
    pooled = block(MIB)
    torch.cuda.caching_allocator_enable(False)
    plain = block(MIB)
    assert not in_pool(plain)
    del pooled
    torch.cuda.caching_allocator_enable(True)
    del plain
    torch.cuda.empty_cache()
    assert sim.held()[0] == 0


@pytest.mark.parametrize("history", ["all", None])
def test_threads_on_their_own_streams(full, history):
    sim.set(latency=FOREVER)
    torch.cuda.memory._record_memory_history(history, stacks="python")

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream(seed % 2)):
            tensors = {}
            for step in range(300):
                tensors[step % 7] = tensor = block((step * 7919 + seed) % 97 * 300_000 + 1)
                sim.write(tensor)
                if step % 100 == seed:
                    torch.cuda.empty_cache()
                    torch.cuda.memory_snapshot()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated(1) == 0


def test_the_pluggable_route_serves_devices_that_are_not_peers(pluggable):
    sim.set(peer=0)
    assert holds(filled(MIB, 7).cpu().to("cuda:1"), 7)


@pytest.mark.parametrize(("route", "reachable"), [("full", 1), ("full", 0), ("pluggable", 1)])
def test_copies_between_devices(request, route, reachable):
    sim.set(peer=reachable)
    request.getfixturevalue(route)
    source = filled(30 * MIB, 7)
    assert holds(source.to("cuda:1").to("cuda:0"), 7)
    if reachable:
        later = block(GIB)
        with torch.cuda.device(1):
            sim.read(source)
            sim.read(later)


@pytest.mark.parametrize("first", [0, 1])
def test_an_extensions_kernel_reads_another_devices_tensor(either_route, first):
    """It enables peer access by itself, and PyTorch has copied nothing between the two."""
    tensors = {device: block(30 * MIB, f"cuda:{device}") for device in (first, 1 - first)}
    with torch.cuda.device(1):
        assert runtime.cudaDeviceEnablePeerAccess(0, 0) == 0
        sim.read(tensors[0])
        sim.read(block(GIB, "cuda:0"))
    assert in_pool(tensors[0])


def test_cudnn_benchmark_searches_within_the_budget(full):
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_per_process_memory_fraction(150 * MIB / (4 * GIB))
    convolution = torch.nn.Conv2d(3, 8, 3).cuda()
    convolution(torch.empty(2, 3, 32, 32, device="cuda", requires_grad=True)).sum().backward()
    # The stand-in's algorithms want multiples of 32 MiB, up to 224.
    assert 128 * MIB <= torch.cuda.max_memory_allocated() <= 150 * MIB
    assert in_pool(convolution.weight.grad)


def test_the_first_tensor_gives_its_thread_a_context_as_cuda_malloc_does(either_route):
    """Programs make a tensor to start CUDA, and then call the driver, which starts nothing by itself."""

    def device_of_context():
        block(1)
        device = c_int(-1)
        sim.driver.cuCtxGetDevice(byref(device))
        return device.value

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(device_of_context).result() == 0
    assert device_of_context() == 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_drops_tensors_while_another_thread_allocates(full):
    """As a DataLoader's worker does when it collects garbage."""
    tensors, done = [block(MIB), block(MIB)], threading.Event()
    tensors[0].record_stream(torch.cuda.default_stream(1))

    def churn():
        while not done.is_set():
            block(100 * MIB)
            torch.cuda.empty_cache()

    thread = threading.Thread(target=churn, daemon=True)
    thread.start()
    for _ in range(3):
        child = multiprocessing.get_context("fork").Process(target=tensors.clear, daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    done.set()
    thread.join()


def test_a_free_that_cannot_be_ordered_keeps_the_block_and_ends_nothing(full):
    # A device that has not been started has no work to wait for.
    tensor, _theirs = block(MIB), block(1, "cuda:1")
    address = tensor.data_ptr()
    tensor.record_stream(torch.cuda.default_stream(1))
    sim.driver.cudasim_fail(b"cuEventRecord", c_size_t(1), c_size_t(1), 999)
    del tensor
    assert vmmpool.owns(address)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_stats()["active_bytes.all.current"]) == (0, MIB)
    assert torch.cuda.memory_snapshot()[0]["blocks"][0]["state"] == "active_pending_free"
