"""The wheel, and the package's own functions."""

import ctypes
import importlib.metadata
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import GIB, MIB, ROOT, ForeignStream, python, sim

import vmmpool


def allocate(size):
    malloc = ctypes.CDLL(vmmpool.library_path()).pool_malloc
    malloc.argtypes, malloc.restype = (ctypes.c_size_t, ctypes.c_void_p), ctypes.c_void_p
    return malloc(size, None)


def free(address):
    assert ctypes.CDLL(vmmpool.library_path()).pool_free(ctypes.c_void_p(address), None) == 0


def test_the_wheel_is_manylinux_2_28():
    (wheel,) = (ROOT / "build/wheel").glob("vmmpool-*-py3-none-manylinux_2_28_*.whl")
    report = " ".join(python("-m", "auditwheel", "show", wheel).stdout.split())
    assert int(re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)', report)[1]) <= 28


def test_the_wheel_has_its_licences() -> None:
    package = importlib.metadata.distribution("vmmpool")
    assert package.metadata["License-Expression"] == "MIT OR Apache-2.0"
    assert all(package.read_text(f"licenses/LICENSE-{name}") for name in ("APACHE", "MIT"))


def test_a_library_that_is_already_loaded_is_the_one_used(tmp_path):
    other = shutil.copy(vmmpool.library_path(), tmp_path / "libvmmpool.so")
    program = f"import ctypes, vmmpool; ctypes.CDLL({str(other)!r}); print(vmmpool.library_path())"
    assert python("-c", program).stdout.strip() == str(other)


def test_the_library_stays_out_of_the_global_namespace():
    vmmpool.library_path()
    assert not hasattr(ctypes.CDLL(None), "pool_free")


def test_stats_has_the_headers_fields_in_order():
    header = (Path(vmmpool.__file__).parent / "_adapter/vmmpool.h").read_text()
    fields = re.findall(r"uint64_t (\w+);", re.search(r"struct pool_stats_t {.*?} pool_stats_t", header, re.S)[0])
    assert list(vmmpool.stats()) == fields


def test_owns_trim_and_limit():
    address = allocate(100 * MIB)
    assert vmmpool.owns(address) and vmmpool.owns(address + 100 * MIB - 1)
    assert not any(map(vmmpool.owns, [0, -1, address + 100 * MIB, address + 2**64, id(address)]))
    assert vmmpool.stats()["requested_bytes"] == 100 * MIB and vmmpool.stats(1)["held_bytes"] == 0
    free(address)
    assert not vmmpool.owns(address)
    vmmpool.trim(0, keep_bytes=50 * MIB)
    assert 0 < vmmpool.stats()["held_bytes"] <= 50 * MIB
    vmmpool.trim()
    assert vmmpool.stats()["held_bytes"] == 0
    vmmpool.set_limit(GIB)
    assert allocate(2 * GIB) is None
    vmmpool.set_limit(None)
    assert allocate(2 * GIB)


def test_query_peaks_and_version():
    address = allocate(1000)
    block = vmmpool.query(address + 999)
    header = (ROOT / "include/vmmpool.h").read_text()
    struct = re.search(r"struct pool_block_info_t {.*?} pool_block_info_t", header, re.S)[0]
    assert list(block) == re.findall(r"_t (\w+);", struct)
    default = vmmpool.Heap("default").handle
    expected = {"address": address, "requested_bytes": 1000, "device": 0, "kind": "device", "heap": default}
    assert expected.items() <= block.items()
    free(address)
    assert vmmpool.query(address) is None and vmmpool.stats().peak_used_bytes == 1024
    vmmpool.reset_peaks()
    assert vmmpool.stats().peak_used_bytes == 0
    assert f'\nversion = "{vmmpool.version()}"' in (ROOT / "Cargo.toml").read_text()


def test_an_enabled_peer_uses_a_block_and_a_registration_is_taken_back_once():
    address = allocate(MIB)
    vmmpool.enable_peer(0, 1)
    torch.cuda.set_device(1)
    stream = ForeignStream()
    assert sim.driver.cudasim_write(stream.ptr, address, MIB) == 0
    vmmpool.register_stream(stream.ptr)
    vmmpool.unregister_stream(stream.ptr)
    with pytest.raises(vmmpool.Error, match="not registered"):
        vmmpool.unregister_stream(stream.ptr)


def test_the_callback_makes_room_and_may_raise(either_route, capsys):
    vmmpool.set_limit(64 * MIB)
    spare, calls = [torch.empty(48 * MIB, dtype=torch.uint8, device="cuda")], []

    def spill(device, size):
        calls.append((device, size))
        return spare.pop() is not None

    vmmpool.set_oom_callback(spill)
    kept = torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
    assert allocate(32 * MIB) is None and "IndexError" in capsys.readouterr().err
    vmmpool.set_oom_callback(None)
    assert allocate(32 * MIB) is None and vmmpool.owns(kept.data_ptr())
    assert calls == [(0, 40 * MIB), (0, 32 * MIB)]


def test_a_snapshot_larger_than_the_first_buffer():
    addresses = [allocate(1000) for _ in range(3000)]
    text = json.dumps(vmmpool.snapshot())
    assert str(addresses[-1]) in text and str(addresses[-1]) not in json.dumps(vmmpool.snapshot(1))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: vmmpool.stats(2), vmmpool.Error, "device"),
        (lambda: vmmpool.stats(2**32), ValueError, "device"),
        (lambda: vmmpool.trim(-1), ValueError, "device"),
        (lambda: vmmpool.set_limit(-1), ValueError, "negative"),
        (lambda: vmmpool.set_limit(0.5), TypeError, "limit_bytes must be an integer"),
        (lambda: vmmpool.register_stream(-1), ValueError, "handle"),
        (lambda: vmmpool.set_oom_callback(1), TypeError, "callable"),
        (lambda: vmmpool.owns("0x10"), TypeError, "address must be an integer"),
        (lambda: vmmpool.owns(torch.tensor(1)), TypeError, "data_ptr"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_bad_setting_is_named():
    os.environ["VMMPOOL_LIMIT"] = "plenty"
    with pytest.raises(vmmpool.Error, match="VMMPOOL_LIMIT") as raised:
        vmmpool.stats()
    assert raised.value.status == 7
