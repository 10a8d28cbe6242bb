"""Starts a serving engine once under each allocator, and prints the memory that its CUDA graphs then reserve.

The engine loads a decoder, runs it on the most tokens that a step may have, fills the device with a cache of keys and
values, and then warms up and captures a graph for each batch size, all in one pool.

"Live" is the peak of the bytes that tensors asked for, and "reserved" the allocator's peak, both from the first warm-up
on. The graph pool's are the peak of its own tensors, and its segments after the last capture. The target is to reserve
no more than expandable segments do, and at most 1.1 x live.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import vmmpool

ALLOCATORS = ("default", "expandable", "vmmpool")
ORDERS = ("rising", "falling", "shuffled")
MIB = 1 << 20
MOST_OVER_LIVE = 1.1

Tensors = tuple[Tensor, ...]
Piece = Callable[[], Tensors]
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    inner: int
    heads: int
    cached_heads: int
    vocabulary: int


MODELS = {
    "llama-8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "qwen-1.5b": Shape(28, 1536, 8960, 12, 2, 151936),
    "mistral-12b": Shape(40, 5120, 14336, 40, 8, 131072),
}


@dataclass(frozen=True)
class Result:
    device: str
    graphs: int
    live: int
    reserved: int
    pool_live: int
    pool_reserved: int
    seconds: float
    # Only the stand-in driver counts these.
    driver_ms: float | None
    mappings: int | None


def empty(*sizes: int) -> Tensor:
    return torch.empty(sizes, dtype=torch.bfloat16, device="cuda")


def weight(rows: int, columns: int) -> Tensor:
    return empty(rows, columns).normal_(std=0.02)


def normalized(hidden: Tensor) -> Tensor:
    exact = hidden.float()
    return (exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + 1e-5)).to(hidden.dtype)


class Decoder:
    """A Llama-like model, without rotary positions: engines apply those in place."""

    def __init__(self, shape: Shape, layers: int, most_tokens: int) -> None:
        self.shape, self.head_width = shape, shape.width // shape.heads
        self.splits = [heads * self.head_width for heads in (shape.heads, shape.cached_heads, shape.cached_heads)]
        self.embedding, self.head = weight(shape.vocabulary, shape.width), weight(shape.vocabulary, shape.width)
        self.layers = [
            {
                "qkv": weight(sum(self.splits), shape.width),
                "out": weight(shape.width, shape.width),
                "gate_up": weight(2 * shape.inner, shape.width),
                "down": weight(shape.width, shape.inner),
            }
            for _ in range(layers)
        ]
        self.tokens = torch.zeros(most_tokens, dtype=torch.long, device="cuda")
        self.attended = empty(most_tokens, shape.width)
        self.cache: list[Tensor] = []

    def add_cache(self, slots: int, size: int) -> None:
        position = len(self.layers) * slots * sum(self.splits[1:]) * self.head.element_size()
        if size < position:
            raise SystemExit("the weights leave no room for a cache: try fewer --layers")
        sizes = (2, slots, self.shape.cached_heads, size // position, self.head_width)
        self.cache = [empty(*sizes).zero_() for _ in self.layers]

    def prefill(self, _layer: int, *qkv: Tensor) -> Tensor:
        query, key, value = (part.unflatten(1, (-1, self.head_width)).transpose(0, 1)[None] for part in qkv)
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)[0].transpose(0, 1).flatten(1)

    def decode(self, layer: int, *qkv: Tensor) -> Tensor:
        query, key, value = (part.unflatten(1, (self.shape.cached_heads, -1, self.head_width)) for part in qkv)
        keys, values = self.cache[layer][:, : len(query), :, :256]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return functional.scaled_dot_product_attention(query, keys, values).flatten(1)

    def before_attention(self, layer: int, hidden: Tensor) -> Tensors:
        return hidden, *functional.linear(normalized(hidden), self.layers[layer]["qkv"]).split(self.splits, 1)

    def after_attention(self, layer: int, hidden: Tensor) -> Tensor:
        weights = self.layers[layer]
        hidden = hidden + functional.linear(self.attended[: len(hidden)], weights["out"])
        gate, up = functional.linear(normalized(hidden), weights["gate_up"]).chunk(2, 1)
        return hidden + functional.linear(functional.silu(gate) * up, weights["down"])

    def step(self, tokens: int, attention: Attention, sampled: int, run: Callable[[Piece], Tensors]) -> Tensors:
        """The logits of `sampled` tokens, or with none the hidden states. `run` runs what lies between attentions."""

        def first() -> Tensors:
            return self.before_attention(0, functional.embedding(self.tokens[:tokens], self.embedding))

        def following(layer: int, hidden: Tensor) -> Tensors:
            hidden = self.after_attention(layer, hidden)
            if layer + 1 < len(self.layers):
                return self.before_attention(layer + 1, hidden)
            hidden = normalized(hidden)
            return (functional.linear(hidden[:sampled], self.head).float() if sampled else hidden,)

        state = run(first)
        for layer in range(len(self.layers)):
            self.attended[:tokens] = attention(layer, *state[1:])
            state = run(partial(following, layer, state[0]))
        return state


def eagerly(piece: Piece) -> Tensors:
    return piece()


def requested(which: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{which}"])


class Graphs:
    """Captures graphs in one pool, and follows the peaks of that pool and of the device."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.live = self.reserved = self.pool_live = 0
        torch.cuda.reset_peak_memory_stats()

    def segments(self) -> list[dict[str, Any]]:
        return [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == tuple(self.pool)]

    def take_peaks(self) -> int:
        live = requested("peak")
        self.live, self.reserved = max(self.live, live), max(self.reserved, torch.cuda.max_memory_reserved())
        torch.cuda.reset_peak_memory_stats()
        return live

    def capture(self, piece: Piece) -> Tensors:
        self.take_peaks()
        self.graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(self.graphs[-1], pool=self.pool, stream=torch.cuda.current_stream()):
            outputs = piece()
        outside_pool = requested("current") - sum(each["requested_size"] for each in self.segments())
        self.pool_live = max(self.pool_live, self.take_peaks() - outside_pool)
        return outputs


class StandInCounts(ctypes.Structure):
    """`cudasim_counts_t`."""

    _fields_ = (("counts", ctypes.c_uint64 * 16), ("memory_us", ctypes.c_double), ("event_us", ctypes.c_double))


def stand_in_counts() -> tuple[float, int] | None:
    """The modelled milliseconds of memory calls so far, and the mappings that exist. None on a GPU."""
    driver, counts = ctypes.CDLL("libcuda.so.1"), StandInCounts()
    if not hasattr(driver, "cudasim_counts"):
        return None
    driver.cudasim_counts(torch.cuda.current_device(), ctypes.byref(counts))
    return counts.memory_us / 1000, counts.counts[3]


def batch_sizes(largest: int, order: str) -> list[int]:
    """vLLM's: 51 of them up to 512."""
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, largest, 16)) if size < largest] + [largest]
    if order == "shuffled":
        random.Random(0).shuffle(sizes)
    return sizes[::-1] if order == "falling" else sizes


def start(args: argparse.Namespace, order: str) -> Result:
    shape, most_tokens = MODELS[args.model], max(args.tokens, args.batch)
    model = Decoder(shape, args.layers or shape.layers, most_tokens)
    weights = requested("current")
    model.step(most_tokens, model.prefill, args.batch, eagerly)
    torch.cuda.empty_cache()
    model.add_cache(args.batch, int(args.share * torch.cuda.mem_get_info()[1]) - weights)

    graphs, outputs, before, began = Graphs(), [], stand_in_counts(), time.perf_counter()
    for batch in batch_sizes(args.batch, order):
        step = partial(model.step, batch, model.decode, 0 if args.outputs == "hidden" else batch)
        step(eagerly)
        outputs.append(step(graphs.capture) if args.piecewise else graphs.capture(partial(step, eagerly)))
        if args.outputs == "dropped":
            outputs.clear()
    seconds, after = time.perf_counter() - began, stand_in_counts()
    for graph in graphs.graphs:
        graph.replay()
    torch.cuda.synchronize()
    return Result(
        device=torch.cuda.get_device_name(),
        graphs=len(graphs.graphs),
        live=graphs.live,
        reserved=graphs.reserved,
        pool_live=graphs.pool_live,
        pool_reserved=sum(each["total_size"] for each in graphs.segments()),
        seconds=seconds,
        driver_ms=after[0] - before[0] if before and after else None,
        mappings=after[1] - before[1] if before and after else None,
    )


def start_under(allocator: str, args: argparse.Namespace, order: str) -> Result:
    if allocator == "vmmpool":
        vmmpool.torch.install()
    else:
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{allocator == 'expandable'}")
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. `make bench-graphs` runs this on the stand-in driver.")
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        return start(args, order)


def measure(allocator: str, args: argparse.Namespace, order: str) -> Result:
    """In a fork, since a process has one allocator. So this process must not start CUDA."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(start_under, allocator, args, order).result()


def print_heading(model: str, run: Result) -> None:
    is_gpu = run.driver_ms is None
    where = f"a GPU, {run.device}" if is_gpu else "the stand-in driver, not a GPU"
    print(f"{model}, {run.graphs} graphs, PyTorch {torch.__version__} on {where}. Sizes are in MiB.")
    print(f"{'':<22}{'in all':>26}{'graph pool':>26}{'warm-ups and captures':>28}")
    sizes = f"{'live':>9}{'reserved':>10}{'ratio':>7}"
    cost = f"{'seconds':>28}" if is_gpu else f"{'modelled ms':>14}{'new mappings':>14}"
    print(f"{'order':<10}{'allocator':<12}{sizes}{sizes}{cost}")


def print_row(order: str, allocator: str, run: Result) -> None:
    def sizes(live: int, reserved: int) -> str:
        return f"{live / MIB:>9.0f}{reserved / MIB:>10.0f}{reserved / live:>7.3f}"

    cost = f"{run.seconds:>28.2f}" if run.driver_ms is None else f"{run.driver_ms:>14.1f}{run.mappings:>14}"
    both = sizes(run.live, run.reserved) + sizes(run.pool_live, run.pool_reserved)
    print(f"{order:<10}{allocator:<12}{both}{cost}", flush=True)


def verdict(live: int, reserved: int, expandable: int) -> str:
    bounds = {"expandable": expandable, f"{MOST_OVER_LIVE} x live": MOST_OVER_LIVE * live}
    over = [f"{(reserved - most) / MIB:.0f} MiB over {name}" for name, most in bounds.items() if reserved > most]
    return f"MISSED ({', '.join(over)})" if over else "met"


def compare(args: argparse.Namespace) -> None:
    runs: dict[tuple[str, str], Result] = {}
    for order in args.orders:
        for allocator in ALLOCATORS:
            run = measure(allocator, args, order)
            if not runs:
                print_heading(args.model, run)
            runs[order, allocator] = run
            print_row(order, allocator, run)
    print(f"Target: at most expandable's, and at most {MOST_OVER_LIVE} x live.")
    for order in args.orders:
        ours, theirs = runs[order, "vmmpool"], runs[order, "expandable"]
        in_all = verdict(ours.live, ours.reserved, theirs.reserved)
        in_pool = verdict(ours.pool_live, ours.pool_reserved, theirs.pool_reserved)
        print(f"{order}: {in_all} in all, {in_pool} in the graph pool")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise ValueError
    return float(text)


def arguments(given: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="llama-8b", help="whose sizes the decoder has")
    parser.add_argument("--layers", type=positive, help="in place of the model's own number")
    parser.add_argument("--tokens", type=positive, default=8192, help="in the profile run")
    parser.add_argument("--batch", type=positive, default=512, help="the largest batch size")
    parser.add_argument("--share", type=share, default=0.8, help="of the device, for weights and cache together")
    parser.add_argument("--orders", choices=ORDERS, nargs="+", default=ORDERS[:2], help="of the batch sizes")
    parser.add_argument(
        "--outputs", choices=("logits", "hidden", "dropped"), default="logits", help="what is kept of each step"
    )
    parser.add_argument("--piecewise", action="store_true", help="a graph for each stretch between two attentions")
    return parser.parse_args(given)


def main() -> None:
    # These would choose one allocator for every run, and have been read by now.
    chosen = os.environ.keys() & {"VMMPOOL", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if chosen:
        others = {name: value for name, value in os.environ.items() if name not in chosen}
        os.execve(sys.executable, [sys.executable, *sys.argv], others)
    compare(arguments(sys.argv[1:]))


if __name__ == "__main__":
    main()
