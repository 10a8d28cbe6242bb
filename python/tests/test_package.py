"""The wheel, and the package's own functions."""

import ctypes
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import GIB, MIB, ROOT, python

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
