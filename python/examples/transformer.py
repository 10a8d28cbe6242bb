"""Trains a GPT-2-sized transformer on batches of varying length, once under each allocator.

Prints each one's peak reserved memory, and whether its losses equal the default allocator's bit for bit.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
import time
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import vmmpool

ALLOCATORS = ("default", "expandable", "vmmpool")
VOCABULARY, WIDTH, HEADS = 50304, 768, 12
GIB = 1 << 30


def build_model(layers: int, longest: int) -> nn.ModuleDict:
    def layer() -> nn.Module:
        return nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)

    with torch.device("cuda"):
        return nn.ModuleDict(
            {
                "tokens": nn.Embedding(VOCABULARY, WIDTH),
                "positions": nn.Embedding(longest, WIDTH),
                "layers": nn.ModuleList(layer() for _ in range(layers)),
                "norm": nn.LayerNorm(WIDTH),
                "head": nn.Linear(WIDTH, VOCABULARY, bias=False),
            }
        )


def loss_of(model: nn.ModuleDict, text: Tensor) -> Tensor:
    length = text.shape[1] - 1
    mask = nn.Transformer.generate_square_subsequent_mask(length, device=text.device)
    hidden = model["tokens"](text[:, :-1]) + model["positions"](torch.arange(length, device=text.device))
    for layer in model["layers"].children():
        hidden = layer(hidden, mask, is_causal=True)
    logits = model["head"](model["norm"](hidden))
    return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def train(args: argparse.Namespace) -> dict[str, Any]:
    if args.allocator == "vmmpool":
        vmmpool.torch.install()
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(args.seed)
    lengths = random.Random(args.seed)
    model = build_model(args.layers, args.longest)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    losses, clock = [], []
    for _ in range(args.steps):
        text = torch.randint(VOCABULARY, (args.batch, lengths.randint(max(args.longest // 8, 1), args.longest) + 1))
        attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        with torch.autocast("cuda", torch.bfloat16), attention:
            loss = loss_of(model, text.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
        clock.append(time.perf_counter())
    return {
        "device": torch.cuda.get_device_name(),
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
        "seconds": clock[-1] - clock[0],
        "losses": losses,
    }


def in_process_of_its_own(allocator: str) -> dict[str, Any]:
    settings = {
        "VMMPOOL": "0",
        "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{allocator == 'expandable'}",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    command = [sys.executable, __file__, *sys.argv[1:], "--allocator", allocator]
    child = subprocess.run(command, env={**os.environ, **settings}, stdout=subprocess.PIPE)
    if child.returncode != 0:
        raise SystemExit(f"the run under the {allocator} allocator failed")
    return dict(json.loads(child.stdout.splitlines()[-1]))


def compare() -> bool:
    """Prints the table, and says whether all losses agree."""
    default = in_process_of_its_own("default")
    # On the stand-in driver kernels compute nothing, so neither losses nor times mean anything.
    computed = any(float.fromhex(loss) for loss in default["losses"])
    print(f"PyTorch {torch.__version__} on {default['device']}, {len(default['losses'])} steps")
    print(f"{'allocator':<12}{'peak allocated':>16}{'peak reserved':>16}{'ratio':>8}{'time':>10}  losses")
    agree = True
    for allocator in ALLOCATORS:
        run = default if allocator == "default" else in_process_of_its_own(allocator)
        agree &= run["losses"] == default["losses"]
        verdict = "identical" if run["losses"] == default["losses"] else "DIFFERENT"
        # Each row is out before the next run begins, which may crash.
        print(
            f"{allocator:<12}{run['allocated'] / GIB:>12.2f} GiB{run['reserved'] / GIB:>12.2f} GiB"
            f"{run['reserved'] / run['allocated']:>8.2f}"
            + (f"{run['seconds']:>8.2f} s  {verdict}" if computed else f"{'-':>10}  not computed"),
            flush=True,
        )
    return agree


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=positive, default=40, help="training steps")
    parser.add_argument("--batch", type=positive, default=8, help="sequences in a batch")
    parser.add_argument("--layers", type=positive, default=12, help="transformer layers")
    parser.add_argument("--longest", type=positive, default=1024, help="lengths run from an eighth of this to this")
    parser.add_argument("--seed", type=int, default=0, help="for weights, lengths and tokens")
    parser.add_argument("--allocator", choices=ALLOCATORS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. `make example-torch` runs this on the stand-in driver.")
    if args.allocator:
        print(json.dumps(train(args)))
    elif not compare():
        raise SystemExit("the losses differ")


if __name__ == "__main__":
    main()
