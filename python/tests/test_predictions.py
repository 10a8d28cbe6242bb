"""`vmmpool replay` against the truth: a job is recorded, and run on the pool just above and below the prediction."""

import importlib
import json
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from support import FOREVER, GIB, MIB, ROOT, block, run, sim
from test_workloads import fsdp1, fsdp2, graphs, training

import vmmpool

TOLERANCE = 0.02


def serving():
    """An engine's start: a profile run, a cache, and a graph for each batch size in one pool. Then a long prompt."""
    sys.path.insert(0, str(ROOT / "python/benchmark"))
    engine = importlib.import_module("serving_start")
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        model = engine.Decoder(engine.MODELS[engine.arguments([]).model], 1, 4096)
        model.step(4096, model.prefill, 256, engine.eagerly)
        torch.cuda.empty_cache()
        model.add_cache(256, 512 * MIB)
        pool, kept = torch.cuda.graph_pool_handle(), []
        for batch in (8, 64, 128, 192, 256):
            model.step(batch, model.decode, batch, engine.eagerly)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream()):
                kept.append((graph, model.step(batch, model.decode, batch, engine.eagerly)))
        model.step(4096, model.prefill, 256, engine.eagerly)
        yield


def pools():
    """A graph keeps its scratch until it is destroyed. A MemPool's idle memory serves others."""
    kept = [block(500 * MIB)]
    for size in (700, 300):
        kept.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(kept[-1]):
            block(size * MIB).zero_()
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(600 * MIB)
    block(800 * MIB)
    del kept[1]
    torch.cuda.empty_cache()
    block(1300 * MIB)
    yield


def in_a_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()


def start(capacity):
    sim.set(devices=1, capacity=capacity, bytes=0, latency=FOREVER)


def record_snapshot(job, path):
    start(80 * GIB)
    torch.cuda.memory._record_memory_history(context=None)
    for _ in job():
        snapshot = torch.cuda.memory._snapshot()
    path.write_bytes(pickle.dumps(snapshot))


def record_trace(job, path):
    os.environ["VMMPOOL_TRACE"] = str(path)
    assert fits(job, 80 * GIB)


def fits(job, capacity):
    start(int(capacity) // MIB * MIB)
    vmmpool.torch.install()
    try:
        list(job())
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("job", "record"),
    [
        *((job, record_snapshot) for job in (training, fsdp1, fsdp2, graphs, serving, pools)),
        *((job, record_trace) for job in (serving, pools)),
    ],
)
def test_the_smallest_device_is_predicted(job, record, tmp_path):
    in_a_fork(record, job, tmp_path / "job")
    replay = run(ROOT / "target/release/vmmpool", "replay", tmp_path / "job", "--json", LD_PRELOAD=None)
    predicted = json.loads(replay.stdout)["smallest_device_bytes"]
    assert in_a_fork(fits, job, predicted * (1 + TOLERANCE)), replay.stdout
    assert not in_a_fork(fits, job, predicted * (1 - TOLERANCE)), replay.stdout
