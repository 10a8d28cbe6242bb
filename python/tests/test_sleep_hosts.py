"""The adapters for vLLM and torch_memory_saver, on small packages that have those projects' names and calls.

Neither double can free memory, so whatever the driver gets back is the adapter's doing.
"""

import importlib
import importlib.metadata
import sys
import threading

import pytest
import torch
from support import MIB, block, filled, holds, in_pool, kind_at, python, sim

import vmmpool

CUMEM = """
class CuMemAllocator:
    instance, default_tag = None, "default"
    get_instance = staticmethod(lambda: CuMemAllocator.instance or "their own")
    def sleep(self, offload_tags=None): ...
    def wake_up(self, tags=None): ...
"""

SAVER = """
import contextlib, types, torch
state = types.SimpleNamespace(is_on=False, calls=[])
library = types.SimpleNamespace(
    tms_get_interesting_region=lambda: state.is_on, tms_set_interesting_region=lambda on: setattr(state, "is_on", on)
)
class TorchMemorySaver:
    memory_margin_bytes = property(None, lambda self, size: state.calls.append(size))
class _TorchMemorySaverImpl:
    _binary_wrapper = types.SimpleNamespace(cdll=library)
    region = disable = _with_region_config = lambda self, **config: contextlib.nullcontext()
    cuda_graph = lambda self, cuda_graph, pool, **config: torch.cuda.graph(cuda_graph, pool)
    get_cpu_backup = lambda self, x, zero_copy: "their own"
    pause = resume = lambda self, tag: state.calls.append(tag)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def load(name, text, imports=True):
        path = tmp_path / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True)
        path.write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module(name) if imports else None

    return load


def load_plugins():
    for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
        plugin.load()()


def held():
    return sim.held()[0] // MIB


def allocator_of_vllm(load, more=""):
    load_plugins()
    return load("vllm.device_allocator.cumem", CUMEM + more).CuMemAllocator.get_instance()


def make(allocator, **tags):
    tensors = []
    for tag, size in tags.items():
        with allocator.use_memory_pool(tag):
            tensors.append(filled(size * MIB, size))
    return tensors


def test_vllm_saves_the_tags_that_it_names_and_wakes_them_one_by_one(full, load):
    allocator = allocator_of_vllm(load)
    assert isinstance(allocator, sys.modules["vllm.device_allocator.cumem"].CuMemAllocator)
    assert allocator.get_current_usage() == 0
    weights, cache = make(allocator, weights=4, kv_cache=40)
    assert in_pool(weights) and allocator.get_current_usage() == 44 * MIB
    allocator.sleep(offload_tags=("weights",))
    assert held() == 0 and sim.calls("cuMemHostAlloc") == 1
    allocator.wake_up(["weights"])
    assert holds(weights, 4) and held() < 40
    allocator.wake_up()
    assert not holds(cache, 40)
    allocator.discard("kv_cache")
    assert holds(weights, 4) and held() < 40


def test_vllm_wakes_every_tag_that_it_cannot_defer(full, load):
    allocator = allocator_of_vllm(load, "DEFERRABLE_TAGS = ('weights', 'kv_cache')")
    weights, runtime, _cache = make(allocator, weights=4, runtime=2, kv_cache=100)
    graph = torch.cuda.CUDAGraph()
    with allocator.cudagraph_pool() as pool, torch.cuda.graph(graph, pool):
        sim.read(weights)
        sim.write(block(30 * MIB))
    allocator.sleep(("weights", "runtime", "cudagraph"))
    assert held() <= 2
    allocator.wake_up(["weights"])
    graph.replay()
    assert holds(runtime, 2) and held() < 100


def test_vllm_discards_parameters_and_keeps_the_buffers_beside_them(full, load):
    allocator = allocator_of_vllm(load)
    with allocator.use_memory_pool("weights"):
        tensors = [filled(3 * MIB, value) for value in range(1, 6)]
    allocator.sleep("weights", {tensor.data_ptr() for tensor in tensors[::2]})
    assert held() == 0
    allocator.wake_up()
    assert [holds(tensor, value) for value, tensor in enumerate(tensors, 1)] == [False, True, False, True, False]


def test_vllms_cache_can_be_registered_before_and_after_a_sleep(full, load):
    allocator = allocator_of_vllm(load)
    tensors = make(allocator, weights=4, kv_cache=40)
    for _ in range(2):
        assert [kind_at(tensor.data_ptr()) for tensor in tensors] == ["device", "network"]
        allocator.sleep("weights")
        assert held() == 0
        allocator.wake_up()
        sim.write(tensors[1])


def test_vllm_keeps_its_own_allocator_where_the_pools_memory_is_all_fixed(load, monkeypatch):
    monkeypatch.setenv("VMMPOOL_FIXED", "1")
    vmmpool.torch.install()
    assert allocator_of_vllm(load) == "their own"


def test_vllm_hears_that_a_driver_without_pages_cannot_sleep(load):
    sim.set(vmm=0)
    vmmpool.torch.install()
    allocator = allocator_of_vllm(load)
    _tensors = make(allocator, weights=4, kv_cache=40)
    with pytest.raises(vmmpool.Error, match=r"44\.00 MiB .* no virtual memory calls"):
        allocator.sleep("weights")
    with pytest.raises(vmmpool.Error, match=r" 40\.00 MiB"):
        allocator.discard("kv_cache")


@pytest.mark.parametrize("more", ["    def hibernate(self): ...", "    def wake_up(self, tags, stream): ..."])
def test_an_unknown_vllm_keeps_its_own_allocator(full, load, more):
    with pytest.warns(RuntimeWarning, match="hibernate|stream"):
        assert allocator_of_vllm(load, more) == "their own"


def test_without_the_pool_nothing_is_adapted(load):
    finders = list(sys.meta_path)
    assert allocator_of_vllm(load) == "their own"
    module = load("torch_memory_saver.entrypoint", SAVER)
    assert module._TorchMemorySaverImpl.region.__module__ == module.__name__ and sys.meta_path == finders


@pytest.fixture
def saver(full, load):
    return load("torch_memory_saver.entrypoint", SAVER)._TorchMemorySaverImpl()


def region(saver, tag="default", backup=False):
    return saver.region(tag=tag, enable_cpu_backup=backup)


@pytest.mark.parametrize("tag", ["weights", "a tag that is far too long\n" * 5])
def test_a_pause_takes_one_tag_on_every_device_and_saves_what_was_asked(saver, tag):
    with region(saver, tag, backup=True):
        saved = filled(3 * MIB, 1), filled(3 * MIB, 1, "cuda:1")
    with region(saver, tag):
        lost = filled(3 * MIB, 2)
    saver.pause(tag=tag)
    assert sim.held(0)[0] == sim.held(1)[0] == 0
    with region(saver, "other"):
        other = filled(MIB, 3)
    saver.resume(tag=tag)
    saver.pause(tag=tag)
    assert holds(other, 3)
    saver.pause(tag=None)
    assert held() == 0
    saver.resume(tag=None)
    assert all(holds(tensor, 1) for tensor in saved) and not holds(lost, 2)
    assert sys.modules["torch_memory_saver.entrypoint"].state.calls == [tag, tag, tag, None, None]


def test_a_shared_graph_pool_is_saved_if_any_of_its_graphs_asks(saver):
    graphs, outputs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph, backup in zip(graphs, (True, False), strict=True):
        pool = None if backup else graphs[0].pool()
        with saver.cuda_graph(cuda_graph=graph, pool=pool, tag="graphs", enable_cpu_backup=backup):
            outputs.append(block(3 * MIB))
            sim.read(outputs[-1])
    outputs[0].copy_(torch.full((3 * MIB,), 6, dtype=torch.uint8))
    saver.pause(tag="graphs")
    assert held() <= 2
    saver.resume(tag="graphs")
    for graph in graphs:
        graph.replay()
    assert holds(outputs[0], 6)


@pytest.mark.parametrize("tag", [None, "default"])
def test_a_trainer_that_is_all_one_region_pauses_but_for_what_it_disables(saver, monkeypatch, tag):
    monkeypatch.setenv("TMS_INIT_ENABLE", "1")
    monkeypatch.setenv("TMS_INIT_ENABLE_CPU_BACKUP", "1")
    kept, graph = [filled(3 * MIB, 1)], torch.cuda.CUDAGraph()
    thread = threading.Thread(target=lambda: kept.append(filled(MIB, 1)))
    thread.start()
    thread.join()
    with torch.cuda.graph(graph):
        sim.write(block(30 * MIB))
    with saver.disable():
        sent = filled(20 * MIB, 2)
        block(100 * MIB)
        with region(saver):
            kept.append(block(50 * MIB))
    saver.pause(tag=tag)
    assert held() == 20 and holds(sent, 2) and sent.untyped_storage()._share_cuda_()
    saver.resume(tag=tag)
    graph.replay()
    assert holds(kept[0], 1) and holds(kept[1], 1) and in_pool(block(MIB))


def test_a_paused_tensors_backup_can_be_read(saver):
    values = torch.arange(3 * MIB, dtype=torch.int32).view(3, MIB)
    with region(saver, backup=True):
        _before, tensor = block(5 * MIB), values.cuda()
    with region(saver):
        discarded = block(MIB)
    assert saver.get_cpu_backup(tensor, zero_copy=True) is None
    saver.pause(tag=None)
    assert torch.equal(saver.get_cpu_backup(tensor, zero_copy=True), values)
    assert torch.equal(saver.get_cpu_backup(tensor[1, 7:], zero_copy=False), values[1, 7:])
    assert saver.get_cpu_backup(values, zero_copy=False) == "their own"
    with pytest.raises(vmmpool.Error, match="not all saved"):
        saver.get_cpu_backup(discarded)


def test_what_the_pool_does_otherwise_is_said(saver):
    with pytest.warns(RuntimeWarning, match="VMMPOOL_LIMIT"):
        sys.modules["torch_memory_saver.entrypoint"].TorchMemorySaver().memory_margin_bytes = MIB
    config = {"tag": "weights", "enable_cpu_backup": False, "enable_disk_backup": True}
    with pytest.warns(RuntimeWarning, match="not on disk"), saver.region(**config):
        tensor = filled(MIB, 1)
    saver.pause(tag=None)
    saver.resume(tag=None)
    assert holds(tensor, 1)


@pytest.mark.parametrize("cause", ["VMMPOOL_FIXED", "VMMPOOL_SANITIZE", "no virtual memory calls"])
def test_a_pause_that_could_give_nothing_back_is_refused(load, monkeypatch, cause):
    if cause.startswith("VMMPOOL"):
        monkeypatch.setenv(cause, "1")
    else:
        sim.set(vmm=0)
    vmmpool.torch.install()
    module = load("torch_memory_saver.entrypoint", SAVER)
    saver, graph = module._TorchMemorySaverImpl(), torch.cuda.CUDAGraph()
    with region(saver, "weights"):
        _kept = block(4 * MIB)
    with region(saver, "emptied"):
        block(8 * MIB)
    with saver.cuda_graph(cuda_graph=graph, pool=None, tag="graphs", enable_cpu_backup=False):
        sim.write(block(30 * MIB))
    for tag in "weights", "graphs", None:
        with pytest.raises(vmmpool.Error, match=cause):
            saver.pause(tag=tag)
    saver.pause(tag="emptied")
    assert module.state.calls == ["emptied"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_pause_is_refused_while_the_programs_own_pool_has_a_regions_tensors(saver, monkeypatch, order):
    pool, unrelated = torch.cuda.MemPool(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(unrelated):
        _outside = block(MIB)
    with region(saver, "cache"):
        beside = filled(MIB, 1)
    outer, inner = [region(saver, "cache"), torch.cuda.use_mem_pool(pool)][::order]
    with outer, inner:
        tensor = block(40 * MIB)
    saver.pause(tag="another")
    with pytest.raises(vmmpool.Error, match=r" 40\.00 MiB .* outside use_mem_pool"):
        saver.pause(tag="cache")
    assert holds(beside, 1)
    with monkeypatch.context() as patch:
        patch.setenv("TMS_INIT_ENABLE", "1")
        saver.pause(tag=None)
        assert held() == 0
        saver.resume(tag=None)
    del tensor
    saver.pause(tag="cache")


def test_an_unknown_saver_refuses_to_pause(full, load):
    module = load("torch_memory_saver.entrypoint", "class TorchMemorySaver:\n    def pause(self): ...")
    with pytest.raises(vmmpool.Error, match="does not know its version"):
        module.TorchMemorySaver().pause()


def test_a_saver_imported_before_the_pluggable_route_pauses_regions_and_refuses_graphs(load):
    saver = load("torch_memory_saver.entrypoint", SAVER)._TorchMemorySaverImpl()
    vmmpool.torch.install_pluggable()
    with region(saver):
        _kept = block(MIB)
    saver.pause(tag=None)
    assert held() == 0
    with pytest.raises(vmmpool.Error, match="VMMPOOL=1"):
        saver.cuda_graph(cuda_graph=None, pool=None, tag="graphs", enable_cpu_backup=False).__enter__()


def test_a_saver_whose_own_import_installs_the_pool_is_adapted(load, tmp_path):
    load("torch_memory_saver.entrypoint", SAVER, imports=False)
    program = "from torch_memory_saver.entrypoint import _TorchMemorySaverImpl as it; print(it.region.__module__)"
    assert python("-c", program, cwd=tmp_path, VMMPOOL=1).stdout.startswith("vmmpool.")
