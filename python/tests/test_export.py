"""`vmmpool.export` and `vmmpool.Import`."""

import copy
import random

import pytest
import torch
from peers import Peer, descriptors, kept
from support import MIB, filled, holds

import vmmpool


@pytest.fixture
def exporter():
    return Peer(vmmpool.torch.install)


def exported(size, value):
    kept.append(filled(size, value))
    return vmmpool.export(kept[-1].data_ptr())


def last_holds(value):
    return holds(kept[-1], value)


def held_after_a_free():
    kept.clear()
    torch.cuda.empty_cache()
    return vmmpool.stats()["held_bytes"]


def test_an_import_is_the_same_bytes_until_it_is_closed(exporter):
    handle = exporter(exported, 3 * MIB + 1, 5)
    with vmmpool.Import(bytearray(handle)) as block:
        tensor = torch.as_tensor(block)
        assert (tensor.data_ptr(), tensor.shape, tensor.dtype) == (block.address, (3 * MIB + 1,), torch.uint8)
        assert block.size == 3 * MIB + 1 and holds(tensor, 5) and not vmmpool.owns(block.address)
        tensor.copy_(torch.full(tensor.shape, 6, dtype=torch.uint8))
        assert exporter(last_holds, 6)
        assert exporter(held_after_a_free) > 0 and holds(tensor, 6)
    assert block.closed and exporter(held_after_a_free) == 0
    with pytest.raises(ValueError, match="closed"):
        _ = block.__cuda_array_interface__
    with pytest.raises(vmmpool.Error, match="stale"):
        vmmpool.Import(handle)


def test_each_import_is_closed_once_and_an_array_keeps_its_own(exporter):
    handle = exporter(exported, MIB, 5)
    first, tensor = vmmpool.Import(handle), torch.as_tensor(vmmpool.Import(handle))
    with pytest.raises(TypeError, match="copy"):
        copy.copy(first)
    first.close()
    first.close()
    del first
    assert exporter(held_after_a_free) > 0 and holds(tensor, 5)
    del tensor
    assert exporter(held_after_a_free) == 0


def test_an_import_outlives_its_exporter(exporter):
    handle = exporter(exported, MIB, 5)
    block = vmmpool.Import(handle)
    exporter.kill()
    assert holds(torch.as_tensor(block), 5)
    before = descriptors()
    block.close()
    assert descriptors() == before - 1
    with pytest.raises(vmmpool.Error, match="has ended") as raised:
        vmmpool.Import(handle)
    assert raised.value.status == 12


def close_kept():
    kept[0].close()


def test_a_forked_child_closes_without_error_or_effect(exporter):
    block = vmmpool.Import(exporter(exported, MIB, 5))
    Peer(lambda: kept.append(block))(close_kept)
    assert exporter(held_after_a_free) > 0


def test_null_is_an_empty_block():
    with vmmpool.Import(vmmpool.export(0)) as block:
        assert (block.address, block.size, block.closed) == (0, 0, False)


def test_no_cut_or_garbled_handle_is_believed(exporter):
    handle, dice = exporter(exported, MIB, 5), random.Random(1)
    for at in range(len(handle)):
        garbled = bytearray(handle)
        garbled[at] ^= dice.randrange(1, 256)
        for bad in handle[:at], garbled, handle + handle[: at + 1]:
            with pytest.raises(vmmpool.Error, match="garbled") as raised:
                vmmpool.Import(bad)
            assert raised.value.status == 3


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: vmmpool.export(4096), vmmpool.Error, "block"),
        (lambda: vmmpool.export(2**64), ValueError, "address"),
        (lambda: vmmpool.export(torch.tensor(1)), TypeError, "data_ptr"),
        (lambda: vmmpool.Import(128), TypeError, "bytes"),
        (lambda: vmmpool.Import(vmmpool.export(0), -1), ValueError, "device"),
    ],
)
def test_misuse(call, error, words):
    with pytest.raises(error, match=words):
        call()
