"""The touching mode can fail: it makes the stand-in stop programs that have a race."""

import pytest
import torch
import torch.distributed as dist
from support import FOREVER, objection, sim
from torch.distributed.tensor import DeviceMesh, DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from touching import TouchingKernels


def optimizer_step(**options):
    def step(tensor):
        parameter = torch.nn.Parameter(tensor)
        parameter.grad = torch.zeros_like(tensor)
        torch.optim.AdamW([parameter], **options).step()

    return step


def through_dtensor(tensor):
    mesh = DeviceMesh("cuda", [0, 1])
    torch._foreach_mul_([DTensor.from_local(tensor, mesh, [Shard(0)], run_check=False)], 2)


WRITES = {
    "in place": lambda tensor: tensor.mul_(2),
    "through a view": lambda tensor: tensor[5:9].zero_(),
    "out": lambda tensor: torch.add(torch.ones_like(tensor), 1, out=tensor),
    "foreach": lambda tensor: torch._foreach_add_([torch.ones_like(tensor), tensor], 1),
    "foreach optimizer": optimizer_step(foreach=True),
    "fused optimizer": optimizer_step(fused=True),
    "DTensor": through_dtensor,
    "collective": lambda tensor: dist.all_gather_into_tensor(tensor, torch.ones(512, device="cuda")),
}


def verdict(beside, *, waits):
    """A side stream reads a tensor, and then the main one does something with it."""

    def program():
        sim.set(latency=FOREVER)
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        tensor, side = torch.empty(1024, device="cuda"), torch.cuda.Stream()
        with TouchingKernels():
            with torch.cuda.stream(side):
                _sum = tensor.sum()
            if waits:
                torch.cuda.current_stream().wait_stream(side)
            beside(tensor)

    return objection(program)


@pytest.mark.parametrize("kind", WRITES)
def test_a_write_under_another_streams_read_is_stopped(kind):
    assert "race" in verdict(WRITES[kind], waits=False)
    assert verdict(WRITES[kind], waits=True) is None


def test_reads_and_views_are_no_race():
    assert verdict(lambda tensor: (tensor + 1, tensor.view(2, -1).t_(), tensor.cpu()), waits=False) is None


def test_the_backward_pass_reads_what_was_saved():
    def program():
        sim.set(latency=FOREVER)
        weight, side = torch.empty(1024, device="cuda", requires_grad=True), torch.cuda.Stream()
        with TouchingKernels():
            loss = weight.sin().sum()
            torch.cuda.synchronize()
            sim.write(weight, side.cuda_stream)
            loss.backward()

    assert "race" in objection(program)
