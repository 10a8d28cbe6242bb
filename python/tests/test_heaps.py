"""`vmmpool.Heap` by itself. test_cupy.py allocates from it."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint64
from pathlib import Path

import pytest
from support import GIB, python, runtime

import vmmpool
from vmmpool import Heap
from vmmpool._library import library


def thread_heap(device=0):
    """The handle that the library gives this thread's tensors."""
    function = library().pool_private_thread_heap
    function.restype = c_uint64
    return function(device)


def test_a_name_finds_one_heap_on_each_device():
    first = Heap("é" * 31 + "x", device=1)
    assert runtime.cudaSetDevice(1) == 0
    assert {first, Heap(first.name), pickle.loads(pickle.dumps(first))} == {first}
    assert first != Heap(first.name, 0)
    assert repr(Heap("cache")) == "Heap('cache', device=1)"


def test_each_graph_heap_is_new_and_no_name_finds_it():
    assert runtime.cudaSetDevice(1) == 0
    heap = Heap.for_graphs()
    assert len({heap, Heap.for_graphs(), Heap(heap.name)}) == 3
    assert (heap.device, Heap.for_graphs(0).device) == (1, 0)
    assert repr(heap) == f"<graph heap {heap.handle:#x} on device 1>"
    with pytest.raises(TypeError, match="no name finds"):
        pickle.dumps(heap)
    heap.release()
    with pytest.raises(vmmpool.Error, match=heap.name):
        heap.stats()


def test_a_heap_outlives_its_object():
    Heap("cache").set_limit(GIB)
    gc.collect()
    assert Heap("cache").stats().limit_bytes == GIB


def test_statistics_read_by_attribute_and_by_key():
    heap = Heap("cache")
    heap.set_limit(GIB)
    stats = heap.stats()
    assert stats.limit_bytes == stats["limit_bytes"] == GIB < vmmpool.stats()["limit_bytes"]
    assert list(stats) == list(vmmpool.stats()) and pickle.loads(pickle.dumps(stats)) == stats
    assert not hasattr(stats, "limit")
    heap.set_limit(None)
    assert heap.stats().limit_bytes == 2**64 - 1


def test_with_nests_for_one_thread_and_one_device():
    outer, inner, elsewhere = Heap("outer"), Heap("inner"), Heap("outer", 1)
    with outer as entered, ThreadPoolExecutor(1) as worker:
        with pytest.raises(KeyError), inner, elsewhere:
            assert (thread_heap(0), thread_heap(1)) == (inner._handle, elsewhere._handle)
            with outer:
                assert thread_heap() == outer._handle
            assert thread_heap() == inner._handle
            assert worker.submit(thread_heap).result() == 0
            raise KeyError
        assert (entered, thread_heap(0), thread_heap(1)) == (outer, outer._handle, 0)
    assert thread_heap() == 0


def test_generators_leave_their_blocks_in_any_order():
    def inside(name):
        with Heap(name):
            yield

    first, second = inside("first"), inside("second")
    next(first)
    next(second)
    first.close()
    assert thread_heap() == Heap("second")._handle
    second.close()
    assert thread_heap() == 0


def test_a_released_heap_is_refused_and_changes_nothing():
    stale, outer = Heap("stale"), Heap("outer")
    stale.release()
    with outer:
        for call in stale.stats, stale.release, stale.__enter__, lambda: stale.set_limit(GIB):
            with pytest.raises(vmmpool.Error, match="heap") as raised:
                call()
            assert (raised.value.status, thread_heap()) == (3, outer._handle)
    assert Heap("stale") != stale


def test_a_heap_may_be_released_inside_its_block():
    with Heap("outer") as outer:
        with Heap("inner"):
            outer.release()
        assert thread_heap() == outer._handle
    assert thread_heap() == 0


@pytest.mark.parametrize("name", ["", "x" * 64, "é" * 32, "a\nb", "a\0b", "\ud800"])
def test_a_bad_name(name):
    with pytest.raises(ValueError, match="name"):
        Heap(name)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: Heap(b"cache"), TypeError, "name must be a str"),
        (lambda: Heap(None), TypeError, "name must be a str"),
        (lambda: Heap("cache", 2), vmmpool.Error, "device"),
        (lambda: Heap("cache", -1), ValueError, "device"),
        (lambda: Heap("cache").set_limit(0.5), TypeError, "limit_bytes"),
        (lambda: Heap("cache").__exit__(), RuntimeError, "not entered"),
        (lambda: Heap("default").release(), vmmpool.Error, "default"),
    ],
)
def test_misuse(call, error, words):
    with pytest.raises(error, match=words):
        call()


WITH_AN_OLDER_LIBRARY = """
import ctypes, sys, vmmpool
ctypes.CDLL(sys.argv[1])
print(vmmpool.stats()["held_bytes"])
try:
    vmmpool.Heap("cache")
except vmmpool.Error as error:
    print(error)
"""


def test_a_library_without_heaps_still_serves(tmp_path):
    older = tmp_path / "libvmmpool.so.1"
    older.write_bytes(Path(vmmpool.library_path()).read_bytes().replace(b"pool_heap_", b"pool_gone_"))
    said = python("-c", WITH_AN_OLDER_LIBRARY, older).stdout
    assert said.startswith("0\n") and f"{older}, which is too old to have heaps" in said
