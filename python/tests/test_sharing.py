"""Tensors that cross processes."""

import contextlib
import ctypes
import gc
import os
import resource
import threading
import time
from pathlib import Path

import pytest
import torch
from peers import Peer, descriptors, kept, started
from support import FOREVER, GIB, MIB, block, filled, holds, in_pool, python, runtime, sim
from torch.multiprocessing.reductions import reduce_tensor

import vmmpool
from vmmpool.torch import Heap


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


@pytest.fixture(autouse=True)
def no_counter_files_left():
    """PyTorch removes a sender's file in an exit handler, which a forked or killed process does not run."""
    yield
    for process in os.getpid(), *started:
        for file in Path("/dev/shm").glob(f"torch_{process}_*"):
            file.unlink(missing_ok=True)


def inherit():
    """What `import torch` does in a child of a process that has called install()."""
    os.environ["_VMMPOOL_RECEIVE"] = "1"
    vmmpool.torch._autoload()


@pytest.fixture(params=[vmmpool.torch.install, inherit])
def peer(request):
    """A consumer on the pool, or one that has kept PyTorch's allocator. This process is on the pool."""
    consumer = Peer(request.param)
    request.getfixturevalue("full")
    return consumer


def keep(*tensors):
    kept.extend(tensors)


def drop():
    kept.clear()


def kept_hold(value):
    return [holds(tensor, value) for tensor in kept]


def overwrite(value):
    for tensor in kept:
        tensor.copy_(torch.full(tensor.shape, value, dtype=tensor.dtype))
    torch.cuda.synchronize()


def rebuild(function, arguments):
    keep(function(*arguments))


def held_after_collecting():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sim.held()[0]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_a_sleep_does_not_save_a_sent_tensor_that_both_sides_have_dropped(peer):
    def holds_nothing_asleep():
        vmmpool.sleep()
        return sim.held()[0] == 0

    peer(keep, block(64 * MIB))
    peer(drop)
    assert eventually(holds_nothing_asleep) and vmmpool.stats()["sleeping_bytes"] == 0


def made_in(scope, size):
    with scope:
        return block(size)


@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_tensors_from_anywhere_are_shared_in_place_and_come_back(peer, size):
    graph, pools = torch.cuda.CUDAGraph(), [torch.cuda.MemPool(), torch.cuda.MemPool(no_split=True)]
    scopes = [torch.cuda.graph(graph), contextlib.nullcontext(), Heap("weights"), Heap("kv", kind="network")]
    scopes += [torch.cuda.stream(torch.cuda.Stream()), *map(torch.cuda.use_mem_pool, pools), vmmpool.torch.fixed()]
    neighbour, tensors = filled(1000, 1), [made_in(scope, size) for scope in scopes]
    assert list(map(in_pool, tensors)) == [True] * 7 + [False]
    addresses = [tensor.data_ptr() for tensor in tensors]
    for value in range(8):
        tensors[value].copy_(torch.full((size,), value, dtype=torch.uint8))
    assert [peer(holds, tensors[value], value) for value in range(8)] == [True] * 8
    peer(keep, *tensors)
    peer(overwrite, 9)
    assert all(holds(tensor, 9) for tensor in tensors) and holds(neighbour, 1)
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    peer(drop)
    del graph, pools, scopes, neighbour, tensors
    gc.collect()
    assert held_after_collecting() == (0, 0, 0)


def describe(*tensors):
    return [(tensor.tolist(), tensor.device, tensor.untyped_storage().nbytes()) for tensor in tensors]


def storages(*tensors):
    return len({tensor.untyped_storage()._cdata for tensor in tensors})


def test_views_and_empty_tensors_arrive_as_they_are(peer):
    _first, whole = block(512), torch.arange(1000).cuda()
    tensors = whole[900:], whole[7:9], whole[5:5], block(0), torch.arange(3).cuda(1)
    assert peer(describe, *tensors) == describe(*tensors)
    assert peer(storages, *tensors[:3]) == 1
    del _first, whole, tensors
    assert held_after_collecting() == (0, 0, 0)


def keep_only_a_view():
    kept[0] = kept[0][MIB:]
    gc.collect()


def test_a_tensor_lasts_until_its_last_user_drops_it(peer):
    peer(keep, filled(30 * MIB, 5))
    peer(keep_only_a_view)
    assert held_after_collecting()[0] == 30 * MIB
    assert holds(filled(30 * MIB, 6), 6) and peer(kept_hold, 5) == [True]
    peer(drop)
    assert held_after_collecting() == (0, 0, 0)


def is_idle():
    return torch.cuda.current_stream().query()


def test_the_consumers_stream_waits_for_the_producers_work(peer):
    sim.set(latency=FOREVER)
    tensor = block(MIB)
    sim.write(tensor)
    peer(keep, tensor)
    assert not peer(is_idle)
    torch.cuda.synchronize()
    assert peer(is_idle)


def read_late_and_drop():
    """The stand-in stops a process that unmaps memory under its work."""
    sim.set(latency=FOREVER)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        sim.read(kept[0])
    was_pending = not side.query()
    drop()
    return was_pending, side.query()


def test_a_drop_waits_for_the_consumers_work_on_any_stream(peer):
    peer(keep, filled(MIB, 1))
    assert peer(read_late_and_drop) == (True, True)


def drop_one_beside_other_work():
    sim.set(latency=FOREVER)
    side, other = torch.cuda.Stream(), block(MIB)
    sim.write(other, side.cuda_stream)
    kept.pop()
    return side.query()


def test_a_drop_that_unmaps_nothing_waits_for_no_other_stream(request):
    consumer = Peer(vmmpool.torch.install)
    request.getfixturevalue("full")
    consumer(keep, filled(100, 1), filled(100, 2))
    assert not consumer(drop_one_beside_other_work)
    assert consumer(kept_hold, 1) == [True]


def drop_on_another_thread_in_a_capture():
    graph, scratch = torch.cuda.CUDAGraph(), block(MIB)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        dropping = threading.Thread(target=drop)
        dropping.start()
        dropping.join()
        sim.write(scratch)
    graph.replay()
    torch.cuda.synchronize()


def test_a_drop_spares_another_threads_capture(peer):
    peer(keep, filled(MIB, 1))
    peer(drop_on_another_thread_in_a_capture)


def test_a_sent_tensor_that_both_sides_have_dropped_serves_before_the_pool_grows(peer):
    heap = Heap("bucket")
    heap.set_limit(GIB)
    for _ in range(3):
        peer(keep, made_in(heap, 600 * MIB))
        peer(drop)
    assert torch.cuda.max_memory_reserved() < 700 * MIB


def read_from_the_other_device():
    with torch.cuda.device(1):
        block(1)
        sim.read(kept[0])
        torch.cuda.synchronize()


def test_another_device_of_the_consumer_can_read_it(peer):
    peer(keep, filled(MIB, 1))
    peer(read_from_the_other_device)


def drop_in_a_fork():
    """Whether the child ends well is up to PyTorch, whose destructor calls CUDA."""
    if (child := os.fork()) == 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        drop()
        os._exit(0)
    os.waitpid(child, 0)


def test_a_forked_child_of_the_consumer_releases_nothing(peer):
    peer(keep, filled(30 * MIB, 5))
    peer(drop_in_a_fork)
    assert held_after_collecting()[0] == 30 * MIB and peer(kept_hold, 5) == [True]


def test_pytorchs_own_handles_open_under_the_pool(request):
    producer = Peer()
    request.getfixturevalue("full")
    assert holds(producer(filled, MIB, 4), 4)


def test_a_consumer_without_the_pool_refuses_the_handle(request):
    consumer = Peer(vmmpool.torch._autoload)
    request.getfixturevalue("full")
    with pytest.raises(RuntimeError, match="future version"):
        consumer(keep, filled(MIB, 1))


@pytest.mark.parametrize(
    "damage",
    [lambda handle: handle[:64], lambda handle: handle + b"\0", lambda handle: handle[:50] + b"x" + handle[51:]],
)
def test_a_damaged_handle_is_refused_with_its_cause(peer, damage):
    tensor = filled(MIB, 1)
    function, arguments = reduce_tensor(tensor)
    with pytest.raises(RuntimeError, match="cut short or garbled"):
        peer(rebuild, function, (*arguments[:7], damage(arguments[7]), *arguments[8:]))
    peer(rebuild, function, arguments)
    assert peer(kept_hold, 1) == [True]


def test_slabs_are_shared_too(request):
    consumer = Peer(vmmpool.torch.install)
    sim.set(vmm=0)
    request.getfixturevalue("full")
    first, second = filled(1000, 1), filled(1000, 2)
    assert in_pool(second) and sim.calls("cuMemMap") == 0
    consumer(keep, first, second)
    assert consumer(kept_hold, 2) == [False, True]


def test_a_driver_without_descriptors_names_the_way_out(request):
    sim.set(posix_fd=0)
    request.getfixturevalue("full")
    with pytest.raises(RuntimeError, match=r"vmmpool\.torch\.fixed\(\)"):
        reduce_tensor(block(MIB))


def test_a_killed_consumer_leaves_nothing_but_pytorchs_count(peer):
    tensor = filled(30 * MIB, 5)
    function, arguments = reduce_tensor(tensor)
    peer(holds, tensor, 5)
    peer(rebuild, function, arguments)
    before = descriptors()
    peer.kill()
    assert eventually(lambda: descriptors() < before) and holds(tensor, 5)
    del tensor
    # PyTorch never hears of the death, under any allocator.
    assert held_after_collecting()[0] == 30 * MIB
    torch.UntypedStorage._release_ipc_counter_cuda(*arguments[11:13])
    assert held_after_collecting() == (0, 0, 0)


def reduced(size, value):
    return reduce_tensor(filled(size, value))


@pytest.mark.parametrize("start", [vmmpool.torch.install, inherit])
def test_a_tensor_outlives_its_killed_producer(start):
    producer = Peer(vmmpool.torch.install)
    start()
    tensor, late = producer(filled, 30 * MIB, 5), producer(reduced, MIB, 6)
    torch.cuda.synchronize()
    producer.kill()
    assert holds(tensor, 5)
    with pytest.raises(RuntimeError):
        rebuild(*late)
    before = descriptors()
    del tensor
    assert descriptors() == before - 1


def limit_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


def footprint():
    return descriptors(), sim.held()[0], sim.calls("cuMemMap") - sim.calls("cuMemUnmap")


def replace_oldest(tensor, value):
    kept[:] = [*kept[-2:], tensor]
    return holds(tensor[-16:], value)


def test_many_tensors_in_turn_keep_memory_and_descriptors_flat(peer):
    limit_files()
    peer(limit_files)
    sizes, seen = [512, 40_000, MIB, 3 * MIB, 9000], []
    for number in range(int(os.environ.get("TENSORS_IN_TURN", 500))):
        tensor = block(sizes[number % 5])
        tensor[-16:].copy_(torch.full((16,), number % 251, dtype=torch.uint8))
        assert peer(replace_oldest, tensor, number % 251)
        if number % 100 == 99:
            seen.append((descriptors(), sim.held()[0], torch.cuda.memory_allocated(), *peer(footprint)))
    assert len(seen) > 1 and set(seen) == {seen[0]}
    peer(drop)
    del tensor
    assert held_after_collecting() == (0, 0, 0)


def test_memory_that_waits_for_a_consumer_is_collected_before_running_out(request):
    """PyTorch frees a sent tensor that the producer dropped first only in its free-memory callback."""
    sim.set(bytes=0)
    consumer = Peer(vmmpool.torch.install)
    request.getfixturevalue("full")
    for scope in contextlib.nullcontext(), vmmpool.torch.fixed():
        consumer(keep, made_in(scope, 3 * GIB))
        with pytest.raises(torch.OutOfMemoryError):
            block(3 * GIB)
        consumer(drop)
        assert in_pool(block(3 * GIB))


PROGRAM = """
import torch, torch.multiprocessing as mp, vmmpool

def child(model, inbox, outbox):
    tensor = inbox.get()
    seen = model.bias.tolist(), tensor.tolist()
    model.bias.detach().copy_(torch.tensor([8.0, 9.0]))
    outbox.put((torch.cuda.get_allocator_backend(), seen, torch.tensor([7]).cuda()))
    inbox.get()

class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.arange(6).view(3, 2).cuda()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.rows[index].cpu().cuda()

if __name__ == "__main__":
    vmmpool.torch.install()
    spawn = mp.get_context("spawn")
    model, inbox, outbox = torch.nn.Linear(2, 2), spawn.Queue(), spawn.Queue()
    model.bias.data = torch.tensor([1.0, 2.0])
    process = spawn.Process(target=child, args=(model.cuda().share_memory(), inbox, outbox), daemon=True)
    process.start()
    inbox.put(torch.arange(3).cuda())
    backend, seen, theirs = outbox.get(timeout=200)
    print(backend, *seen, theirs.tolist(), model.bias.tolist())
    del theirs
    inbox.put(None)
    process.join()
    assert process.exitcode == 0
    loader = torch.utils.data.DataLoader(
        Samples(), batch_size=None, num_workers=1, multiprocessing_context=spawn, persistent_workers=True, timeout=200
    )
    print([sample.tolist() for sample in loader])
"""


@pytest.mark.parametrize(("setting", "backend"), [(1, "vmmpool"), (None, "native")])
def test_spawned_children_share_whether_or_not_they_have_the_pool(tmp_path, setting, backend):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = python(tmp_path / "program.py", VMMPOOL=setting, CUDASIM_BYTES=1)
    assert result.stdout.splitlines() == [
        f"{backend} [1.0, 2.0] [0, 1, 2] [7] [8.0, 9.0]",
        "[[0, 1], [2, 3], [4, 5]]",
    ]
    assert "vmmpool" not in result.stderr.replace(str(tmp_path), "")


def resend():
    reduce_tensor(kept[0])


@pytest.mark.parametrize(
    ("install", "words"),
    [(vmmpool.torch.install, "received from another process"), (vmmpool.torch.install_pluggable, "not yet support")],
)
def test_a_child_may_still_install_either_route(request, install, words):
    consumer = Peer(lambda: (inherit(), install()))
    request.getfixturevalue("full")
    consumer(keep, filled(MIB, 3))
    assert consumer(kept_hold, 3) == [True]
    with pytest.raises(RuntimeError, match=words):
        consumer(resend)
