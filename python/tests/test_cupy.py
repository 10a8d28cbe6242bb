"""Real CuPy arrays on the pool, on the stand-in driver.

CuPy's wheel has NVIDIA's runtime linked in, which cannot run on the stand-in. So the two calls that ask it for the
current device and stream are replaced, and no CuPy kernel runs.
"""

import gc
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from support import FOREVER, GIB, MIB, ForeignGraph, ForeignStream, kind_at, runtime, sim

import vmmpool


@pytest.fixture(autouse=True)
def current(monkeypatch):
    state = {"device": 0, "stream": cupy.cuda.Stream.null}
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: state["device"])
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: state["stream"])
    vmmpool.cupy.install()
    return state


def test_arrays_come_from_the_current_devices_pool(current):
    current["device"] = 1
    array = cupy.empty(1000, "float32")
    view = array[500:]
    del array
    assert vmmpool.owns(view.data.ptr) and view.device.id == 1
    assert vmmpool.stats(1)["requested_bytes"] == 4000
    del view
    assert vmmpool.stats(1)["requested_bytes"] == 0
    assert vmmpool.cupy.allocator(0).ptr == 0


def test_arrays_follow_a_heaps_kind():
    with vmmpool.Heap("kv", kind="network"):
        inside = cupy.empty(1000, "uint8")
    outside = cupy.empty(1000, "uint8")
    assert (kind_at(inside.data.ptr), kind_at(outside.data.ptr)) == ("network", "device")


def written(size):
    """A new array with a kernel pending on it, on the current stream."""
    array = cupy.empty(size, "uint8")
    assert sim.driver.cudasim_write(cupy.cuda.get_current_stream().ptr, array.data.ptr, size) == 0
    return array


@pytest.fixture
def reader(current):
    """A stream that never allocates. The current one is another, and no work finishes by itself."""
    sim.set(latency=FOREVER, bytes=0)
    current["stream"] = ForeignStream()
    return ForeignStream()


def drop_under_a_read(arrays, reader):
    while arrays:
        assert sim.driver.cudasim_read(reader.ptr, arrays[-1].data.ptr, arrays[-1].nbytes) == 0
        arrays.pop()


@pytest.mark.parametrize(("size", "fences"), [(200 * MIB, 0), (3 * GIB, 1)])
def test_a_third_stream_does_not_write_under_a_side_streams_read(current, reader, size, fences):
    drop_under_a_read([cupy.empty(size, "uint8")], reader)
    current["stream"] = ForeignStream()
    written(size)
    assert sim.fences() == fences


def test_a_trim_waits_for_a_side_streams_read(reader):
    drop_under_a_read([cupy.empty(200 * MIB, "uint8")], reader)
    vmmpool.trim()
    assert sim.held()[0] == 0


def test_pages_move_from_under_a_side_streams_read(current, reader):
    arrays = [cupy.empty(640 * MIB, "uint8") for _ in range(6)]
    dropped, _kept = arrays[::2], arrays[1::2]
    del arrays
    drop_under_a_read(dropped, reader)
    current["stream"] = ForeignStream()
    _larger = written(1700 * MIB)
    vmmpool.trim()
    assert vmmpool.stats()["moves"] > 0


def test_reuse_on_the_same_stream_gives_the_driver_no_work(reader):
    address = cupy.empty(48 * MIB, "uint8").data.ptr
    before = sim.calls_by_function()
    assert {cupy.empty(48 * MIB, "uint8").data.ptr for _ in range(100)} == {address}
    called = set(sim.calls_by_function() - before)
    assert called <= {"cuCtxGetCurrent", "cuCtxGetId", "cuStreamIsCapturing", "cuStreamGetId"}, called


def test_an_array_outlives_its_stream(current, reader):
    array = written(3 * GIB)
    assert current["stream"].destroy() == 0
    del array
    current["stream"] = ForeignStream()
    written(3 * GIB)
    assert vmmpool.stats()["live_allocations"] == 0


@pytest.mark.parametrize("size", [48 * MIB, 3 * GIB])
@pytest.mark.parametrize("worker_ends", [False, True])
def test_another_thread_frees_an_array_of_a_per_thread_stream(current, size, worker_ends):
    sim.set(latency=FOREVER, bytes=0)
    current["stream"], arrays = cupy.cuda.Stream.ptds, []

    def compute():
        assert runtime.cudaSetDevice(0) == 0
        arrays.append(written(size))

    with ThreadPoolExecutor(1) as worker:
        worker.submit(compute).result()
        if worker_ends:
            worker.shutdown()
        assert runtime.cudaSetDevice(0) == 0
        arrays.clear()
        compute()
    assert vmmpool.stats()["live_allocations"] == 1


@pytest.fixture
def capturable(monkeypatch, current, reader):
    """The current stream as one of CuPy's, whose two capture calls go to the stand-in."""
    graph, base = ForeignGraph(current["stream"].ptr), cupy.cuda.Stream.__base__
    monkeypatch.setattr(base, "begin_capture", lambda stream: graph.__enter__())
    monkeypatch.setattr(base, "end_capture", lambda stream: graph.__exit__() or graph)
    stream = base.__new__(base)
    stream.ptr, stream.device_id = current["stream"].ptr, 0
    return stream


def test_a_capture_has_the_memory_of_its_warm_up_on_a_device_that_holds_it_once(capturable):
    def step():
        temporaries = [written(1400 * MIB), written(1400 * MIB)]
        del temporaries

    step()
    capturable.begin_capture()
    step()
    graph = capturable.end_capture()
    graph.replay()
    written(200 * MIB)
    graph.replay()
    assert vmmpool.stats()["failures"] == 0


def test_a_capture_survives_a_trim_before_its_first_allocation(capturable):
    array = written(GIB)
    capturable.begin_capture()
    del array
    vmmpool.trim()
    capturable.end_capture().replay()
    vmmpool.trim()
    assert sim.held()[0] == 0


def test_garbage_is_collected_before_running_out():
    gc.disable()
    cycle = [cupy.empty(3 * GIB, "uint8")]
    cycle.append(cycle)
    del cycle
    _kept = cupy.empty(3 * GIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="allocating 2,147,483,648 bytes"):
        cupy.empty(2 * GIB, "uint8")


@pytest.mark.parametrize("limit", [str(GIB), "25%", " 25 % "])
def test_cupys_own_limit_holds_for_its_arrays_alone(monkeypatch, limit):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", limit)
    array = cupy.empty(GIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 1,073,741,824"):
        cupy.empty(1, "uint8")
    del array
    array = cupy.empty(GIB, "uint8")
    assert vmmpool.owns(array.data.ptr)
    assert vmmpool.stats()["limit_bytes"] > 4 * GIB


@pytest.mark.parametrize("limit", ["1G", "-1", "nan%"])
def test_a_limit_that_cupy_does_not_read_is_named(monkeypatch, limit):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", limit)
    with pytest.raises(vmmpool.Error, match="CUPY_GPU_MEMORY_LIMIT"):
        cupy.empty(1, "uint8")


def test_arrays_follow_the_innermost_heap_of_their_thread_and_device(current):
    outer, inner = vmmpool.Heap("outer"), vmmpool.Heap("inner")
    with outer, ThreadPoolExecutor(1) as worker:
        with inner:
            arrays = [cupy.empty(1, "uint8")]
        arrays += [cupy.empty(2, "uint8"), worker.submit(cupy.empty, 4, "uint8").result()]
        current["device"] = 1
        arrays.append(cupy.empty(8, "uint8"))
    heaps = inner, outer, vmmpool.Heap("default", 0), vmmpool.Heap("default", 1)
    assert [heap.stats().requested_bytes for heap in heaps] == [1, 2, 4, 8]


def test_a_captures_arrays_do_not_follow_the_heap(capturable):
    with vmmpool.Heap("cache") as heap:
        arrays = [written(MIB)]
        capturable.begin_capture()
        arrays.append(written(2 * MIB))
        capturable.end_capture().replay()
    assert heap.stats().requested_bytes == MIB


def test_captures_follow_a_graph_heap_and_share_its_memory(capturable):
    graphs, outputs = [], []
    with vmmpool.Heap.for_graphs() as heap:
        written(GIB)
        for _ in range(6):
            capturable.begin_capture()
            written(GIB)
            written(GIB)
            outputs.append(written(MIB))
            graphs.append(capturable.end_capture())
    assert heap.stats().requested_bytes == 6 * MIB
    vmmpool.trim()
    assert GIB <= heap.stats().held_bytes < 1.1 * GIB
    heap.release()
    outputs.clear()
    vmmpool.trim()
    written(2 * GIB)
    for graph in graphs:
        graph.replay()


def test_an_array_of_a_graph_heap_is_freed_after_its_own_streams_work(capturable, current):
    with vmmpool.Heap.for_graphs():
        array = written(3 * GIB)
    current["stream"] = cupy.cuda.Stream.null
    del array
    written(3 * GIB)


def test_a_graph_heap_refuses_the_per_thread_stream(current):
    current["stream"] = cupy.cuda.Stream.ptds
    with vmmpool.Heap.for_graphs(), pytest.raises(vmmpool.Error, match="per-thread"):
        cupy.empty(MIB, "uint8")


def test_a_heaps_limit_is_cupys_out_of_memory():
    with vmmpool.Heap("cache") as heap:
        heap.set_limit(GIB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 1,073,741,824") as raised:
            cupy.empty(2 * GIB, "uint8")
    assert "cache" in str(raised.value.__cause__)
    assert cupy.empty(2 * GIB, "uint8").data.ptr


def test_an_array_outlives_its_heap_which_serves_no_more():
    with vmmpool.Heap("cache") as heap:
        array = cupy.empty(MIB, "uint8")
        heap.release()
        with pytest.raises(vmmpool.Error, match="heap"):
            cupy.empty(MIB, "uint8")
    assert vmmpool.owns(array.data.ptr)
