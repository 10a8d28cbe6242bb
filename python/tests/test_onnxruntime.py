"""The three functions, called as ONNX Runtime calls them. Its CUDA wheel is too large to install here."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_size_t, c_void_p

import pytest
from support import FOREVER, GIB, MIB, sim

import vmmpool


def functions(device: int) -> tuple[Callable[[int], int | None], Callable[[int | None], None], Callable[[], None]]:
    options = vmmpool.onnxruntime.provider_options(device)
    assert options["device_id"] == str(device)
    return (
        CFUNCTYPE(c_void_p, c_size_t)(int(options["gpu_external_alloc"])),
        CFUNCTYPE(None, c_void_p)(int(options["gpu_external_free"])),
        CFUNCTYPE(None)(int(options["gpu_external_empty_cache"])),
    )


def test_a_block_is_reused_in_the_legacy_streams_order_with_no_wait() -> None:
    sim.set(latency=FOREVER)
    alloc, free, empty_cache = functions(0)
    assert ctypes.CDLL("libcudart.so.13").cudaSetDevice(0) == 0
    for _ in range(10):
        block = alloc(64 * MIB)
        assert sim.driver.cudasim_write(None, block, 64 * MIB) == 0
        free(block)
    now = vmmpool.stats(0)
    assert now["total_frees"] == 10 and now["held_bytes"] < 128 * MIB and now["host_stalls"] == 0
    # The stand-in stops the program if the pages go before the writes have finished.
    empty_cache()
    assert vmmpool.stats(0)["held_bytes"] == 0


def test_each_device_has_its_own_functions_whichever_is_current() -> None:
    (alloc_0, free_0, _), (alloc_1, free_1, empty_cache_1) = functions(0), functions(1)
    assert ctypes.CDLL("libcudart.so.13").cudaSetDevice(0) == 0
    first, second = alloc_0(1000), alloc_1(2000)
    assert [vmmpool.stats(device)["requested_bytes"] for device in (0, 1)] == [1000, 2000]
    free_0(first)
    free_1(second)
    empty_cache_1()
    assert vmmpool.stats(0)["held_bytes"] > 0 and vmmpool.stats(1)["held_bytes"] == 0


def test_a_failure_is_null() -> None:
    alloc, _, _ = functions(0)
    assert alloc(5 * GIB) is None and vmmpool.stats(0)["failures"] == 1


def test_a_missing_device_is_refused_at_once() -> None:
    with pytest.raises(vmmpool.Error, match="device"):
        vmmpool.onnxruntime.provider_options(2)
