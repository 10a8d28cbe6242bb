"""Tensors that cross processes."""

import ctypes

import pytest
import torch
from support import GIB, MIB, block, filled, holds, in_pool, python, runtime
from torch.multiprocessing.reductions import reduce_tensor

import vmmpool


def has_ipc_handle(tensor):
    return runtime.cudaIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_void_p(tensor.data_ptr())) == 0


def test_fixed_tensors_are_ordinary_memory(either_route):
    with vmmpool.torch.fixed():
        with vmmpool.torch.fixed():
            pass
        assert has_ipc_handle(block(30 * MIB))
    with pytest.raises(ZeroDivisionError), vmmpool.torch.fixed():
        _ = 1 / 0
    assert not has_ipc_handle(block(30 * MIB))


def test_fixed_overrides_expandable_segments(full):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True,max_split_size_mb:100")
    with vmmpool.torch.fixed():
        assert has_ipc_handle(block(30 * MIB))
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    assert settings["expandable_segments"] and settings["max_split_size"] == 100 * MIB


def test_sending_a_pool_tensor_raises_and_leaves_it_in_place(full):
    tensor = filled(MIB, 5)
    address = tensor.data_ptr()
    with pytest.raises(RuntimeError, match=r"with vmmpool\.torch\.fixed\(\):"):
        reduce_tensor(tensor)
    assert tensor.data_ptr() == address and in_pool(tensor) and holds(tensor, 5)


SENDER = """
import torch, torch.multiprocessing as mp, vmmpool

def child(pipe):
    tensor = pipe.recv()
    seen = tensor.tolist()
    tensor.copy_(torch.tensor([4, 5, 6]))
    del tensor
    own = torch.empty(1, device="cuda")
    pipe.send((seen, vmmpool.owns(own.data_ptr())))

if __name__ == "__main__":
    ours, theirs = mp.Pipe()
    process = mp.get_context("spawn").Process(target=child, args=(theirs,))
    process.start()
    theirs.close()
    pooled = torch.tensor([1, 2, 3]).cuda()
    with vmmpool.torch.fixed():
        shared = pooled.clone()
    ours.send(shared)
    print(vmmpool.owns(pooled.data_ptr()), *ours.recv(), shared.tolist())
    process.join()
"""


def test_a_fixed_tensor_reaches_a_spawned_child_that_has_the_pool_too(tmp_path):
    (tmp_path / "sender.py").write_text(SENDER)
    result = python(tmp_path / "sender.py", VMMPOOL=1, CUDASIM_BYTES=1)
    assert result.stdout == "True [1, 2, 3] True [4, 5, 6]\n"


def test_memory_that_waits_for_a_consumer_is_collected_before_running_out(full):
    """PyTorch frees a sent tensor that the producer dropped first only in its free-memory callback."""
    with vmmpool.torch.fixed():
        storage = block(3 * GIB).untyped_storage()
    counter_file, counter_offset = storage._share_cuda_()[4:6]
    del storage
    with pytest.raises(torch.OutOfMemoryError):
        block(3 * GIB)
    # What the consumer does as it drops the tensor.
    torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)
    assert in_pool(block(3 * GIB))
