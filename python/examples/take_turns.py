"""A trainer and a graph-captured generator take turns on a device that holds only one of them.

A memory fraction makes the device that small. The same program then runs under PyTorch's default allocator, with all
the memory and no sleep, and the tokens and losses of the two runs are compared bit for bit.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import json
import os
import subprocess
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import vmmpool

MIB = 1 << 20
VOCABULARY, WIDTH, LAYERS = 1024, 512, 8
GENERATED, TRAINED_ON, LENGTH = 128, 32, 32
ROOM = 1400 * MIB


def build_model() -> nn.ModuleDict:
    def layer() -> nn.Module:
        feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        return nn.ModuleDict({"project": nn.Linear(WIDTH, 3 * WIDTH), "feed": feed})

    with torch.device("cuda"):
        layers = nn.ModuleList(layer() for _ in range(LAYERS))
        return nn.ModuleDict(
            {"tokens": nn.Embedding(VOCABULARY, WIDTH), "layers": layers, "head": nn.Linear(WIDTH, VOCABULARY)}
        )


def logits_of(model: nn.ModuleDict, text: Tensor, cache: Tensor | None = None) -> Tensor:
    """Linear attention: over a whole text, or for one more token with a cache that sums up the earlier ones."""
    hidden = model["tokens"](text)
    for number, layer in enumerate(model["layers"].children()):
        query, key, value = layer["project"](functional.layer_norm(hidden, (WIDTH,))).chunk(3, -1)
        attended = (query @ key.mT).tril() @ value if cache is None else query @ cache[number].baddbmm_(key.mT, value)
        hidden = hidden + layer["feed"](hidden + attended / WIDTH)
    return model["head"](hidden)


class Generator:
    """Its graph is captured once, and replayed after every wake."""

    def __init__(self, weights: contextlib.AbstractContextManager[Any], rest: contextlib.AbstractContextManager[Any]):
        with weights:
            self.model = build_model().requires_grad_(False)
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The graph's pool sleeps with the heap that it is captured in, and so does cuBLAS's workspace for this stream.
        with rest, torch.cuda.stream(stream):
            self.cache = torch.zeros(LAYERS, GENERATED, WIDTH, WIDTH, device="cuda")
            self.token = torch.zeros(GENERATED, 1, dtype=torch.long, device="cuda")
            self.step()
            with torch.cuda.graph(self.graph, stream=stream):
                self.step()

    def step(self) -> None:
        logits = logits_of(self.model, self.token, self.cache)
        self.token.copy_((logits - (-torch.rand_like(logits).log()).log()).argmax(-1))

    def generate(self) -> Tensor:
        self.cache.zero_()
        self.token.zero_()
        tokens = [self.token.cpu()]
        for _ in range(LENGTH):
            self.graph.replay()
            tokens.append(self.token.cpu())
        return torch.cat(tokens, 1)


def train(model: nn.ModuleDict, optimizer: torch.optim.Optimizer, text: Tensor) -> float:
    """It imitates the texts with the most even tokens."""
    best = text[(text % 2).sum(1).argsort(stable=True)[:TRAINED_ON]].cuda()
    loss = functional.cross_entropy(logits_of(model, best[:, :-1]).flatten(0, 1), best[:, 1:].flatten())
    # Autograd's own thread would make the gradients outside this thread's heap.
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.item())


class AlwaysAwake(contextlib.nullcontext[None]):
    """In place of a heap, under the default allocator."""

    def sleep(self, discard: bool = False, keep_buffer: bool = False) -> None: ...

    def wake(self) -> None: ...


def take_turns(rounds: int, sleeps: bool) -> dict[str, Any]:
    if sleeps:
        vmmpool.torch.install()
        torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    heaps: list[vmmpool.Heap | AlwaysAwake] = [
        vmmpool.torch.Heap(name) if sleeps else AlwaysAwake() for name in ("trainer", "weights", "cache")
    ]
    trainer, weights, cache = heaps

    generator = Generator(weights, cache)
    cache.sleep(discard=True)
    with trainer:
        model = build_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    results = []
    for _ in range(rounds):
        weights.wake()
        generator.model.load_state_dict(model.state_dict())
        trainer.sleep(keep_buffer=True)
        cache.wake()
        text = generator.generate()

        # Both are written afresh in the next round.
        weights.sleep(discard=True)
        cache.sleep(discard=True)
        trainer.wake()
        with trainer:
            loss = train(model, optimizer, text)
        results.append((hashlib.sha256(text.numpy().tobytes()).hexdigest(), loss))
    return {
        "device": torch.cuda.get_device_name(),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "results": results,
    }


def in_process_of_its_own(allocator: str) -> dict[str, Any]:
    environment = {**os.environ, "VMMPOOL": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    command = [sys.executable, __file__, *sys.argv[1:], "--allocator", allocator]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE)
    if child.returncode != 0:
        raise SystemExit(f"the run under the {allocator} allocator failed")
    return dict(json.loads(child.stdout.splitlines()[-1]))


def compare() -> None:
    pool, default = in_process_of_its_own("vmmpool"), in_process_of_its_own("default")
    print(f"PyTorch {torch.__version__} on {pool['device']}, {len(pool['results'])} rounds")
    print(f"{'':<36}{'peak allocated':>16}{'peak reserved':>16}")
    for name, run in ((f"vmmpool, taking turns in {ROOM // MIB} MiB", pool), ("default, both awake", default)):
        print(f"{name:<36}{run['allocated'] // MIB:>12} MiB{run['reserved'] // MIB:>12} MiB")
    if pool["results"] != default["results"]:
        raise SystemExit("tokens and losses: DIFFERENT")
    # On the stand-in driver kernels compute nothing.
    print("tokens and losses:", "identical" if any(loss for _, loss in default["results"]) else "not computed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="turns for each (default: 4)")
    parser.add_argument("--allocator", choices=("default", "vmmpool"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. `make example-turns` runs this on the stand-in driver.")
    if args.allocator:
        print(json.dumps(take_turns(args.rounds, sleeps=args.allocator == "vmmpool")))
    else:
        compare()


if __name__ == "__main__":
    main()
