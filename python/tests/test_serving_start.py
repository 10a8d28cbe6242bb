"""Bounds on a small version of python/benchmark/serving_start.py, and on the policy that it depends on."""

import importlib

import pytest
import torch
from support import GIB, MIB, ROOT, block, sim


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python/benchmark")
    sim.set(capacity=16 * GIB, bytes=0)
    return importlib.import_module("serving_start")


@pytest.mark.parametrize("order", ["rising", "falling"])
@pytest.mark.parametrize("outputs", ["logits", "dropped"])
def test_an_engines_graphs_reserve_little_more_than_is_live(benchmark, outputs, order):
    args = benchmark.arguments(["--layers=2", "--batch=256", f"--outputs={outputs}"])
    ours, theirs = (benchmark.measure(allocator, args, order) for allocator in ("vmmpool", "expandable"))
    assert ours.pool_live == theirs.pool_live
    assert ours.pool_live <= ours.pool_reserved <= min(theirs.pool_reserved, 1.1 * ours.pool_live)
    # The default heap's pages are larger than PyTorch's, and a few are partly used.
    assert ours.live <= ours.reserved <= 1.01 * theirs.reserved


def test_the_benchmark_compares_three_allocators(benchmark, capsys):
    benchmark.compare(benchmark.arguments(["--layers=1", "--batch=32", "--orders=rising"]))
    table = capsys.readouterr().out
    rows = [line.split() for line in table.splitlines() if line.startswith("rising ")]
    in_pool = {row[1]: int(row[6]) for row in rows}
    assert in_pool["vmmpool"] < min(in_pool["default"], in_pool["expandable"]), table
    assert in_pool["default"] != in_pool["expandable"], table


def growth_of_capture(pool, *sizes):
    """The bytes that are newly reserved for blocks that are all live at once, and the graph, which is replayed."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        before = torch.cuda.memory_reserved()
        for tensor in [block(size) for size in sizes]:
            sim.write(tensor)
    torch.cuda.empty_cache()
    graph.replay()
    torch.cuda.synchronize()
    return torch.cuda.memory_reserved() - before, graph


def test_a_captures_middle_block_extends_the_free_end_of_a_large_page(full):
    pool = torch.cuda.graph_pool_handle()
    _, _first = growth_of_capture(pool, 40 * MIB)
    assert growth_of_capture(pool, 32 * MIB, 12 * MIB)[0] <= 4 * MIB
