"""FSDP, and tensors that cross processes."""

import ctypes

import pytest
import torch
import torch.distributed as dist
from support import FOREVER, MIB, TouchingKernels, block, filled, holds, in_pool, python, runtime, sim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.multiprocessing.reductions import reduce_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import vmmpool


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_trains_with_no_race(full, version):
    sim.set(latency=FOREVER, bytes=0)
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    torch.cuda.memory._record_memory_history(context=None)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, device="cuda") for _ in range(6)))
    if version == 1:
        model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]), device_id=0)
    else:
        for module in [*model, model]:
            fully_shard(module)
    optimizer, kernels, allocated = torch.optim.AdamW(model.parameters()), TouchingKernels(), []
    for rows in (512, 4096, 100, 3000, 512):
        with kernels:
            model(torch.empty(rows, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        allocated.append(torch.cuda.memory_allocated())
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    assert kernels.touched > 500
    assert len({event["stream"] for event in events if event["action"] == "alloc"}) >= 3
    assert allocated[-1] == allocated[1] == vmmpool.stats()["used_bytes"]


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
