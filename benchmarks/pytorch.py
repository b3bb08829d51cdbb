"""Train a transformers model with and without `headway.torch.patch`, and compare speed, memory and loss.

    python -m benchmarks.pytorch [--precision float32] [--plain-malloc]

Both sides take the same steps of PyTorch's fused AdamW on the same English text, with no padding and with every
token a target. Each has a process of its own, and the two take turns, so other load disturbs the ratio little.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import time
from multiprocessing.connection import Connection
from pydoc_data.topics import topics

from benchmarks.options import SMOL_135M, Parser
from benchmarks.output import GIB, describe_hardware, print_headings, print_row
from benchmarks.peers import TUNED_MALLOC
from benchmarks.watch import high_water

SIDES = ("Unpatched", "Patched")
LARGEST_LOSS_GAP = 0.01


def train(options: argparse.Namespace, patched: bool, turns: Connection) -> None:
    """Take a step at each turn, and answer with its seconds, its loss and the peak of memory so far."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    if patched:
        import headway.torch

        headway.torch.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    text = "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[
        0
    ]
    size = options.rows * options.length
    for batch in tokens[: len(tokens) // size * size].view(-1, options.rows, options.length):
        if not turns.recv():
            return
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.precision == "bfloat16"):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        peak = high_water(resource.getrusage(resource.RUSAGE_SELF)) / GIB
        turns.send((time.perf_counter() - start, loss.item(), peak))


def measure(options: argparse.Namespace) -> dict[str, list[tuple[float, float, float]]]:
    if not options.plain_malloc:
        os.environ.update(TUNED_MALLOC)
    context = multiprocessing.get_context("spawn")
    turns = {}
    for side in SIDES:
        turns[side], theirs = context.Pipe()
        context.Process(target=train, args=(options, side == "Patched", theirs), daemon=True).start()
        theirs.close()
    steps: dict[str, list[tuple[float, float, float]]] = {side: [] for side in SIDES}
    for _ in range(1 + options.steps):
        for side in SIDES:
            turns[side].send(True)
            steps[side].append(turns[side].recv())
    for side in SIDES:
        turns[side].send(False)
    return steps


def main() -> None:
    parser = Parser("pytorch", __doc__)
    parser.add_argument("--model", default=SMOL_135M, help="a Hub id or a folder; default: %(default)s")
    parser.add_precision()
    parser.add_count("--rows", 2, "rows in a step")
    parser.add_count("--length", 512, "tokens in a row")
    parser.add_count("--steps", 5, "timed steps, after one to warm up")
    parser.add_argument("--plain-malloc", action="store_true", help="leave glibc's allocator as it comes")
    options = parser.parse_args()

    steps, speeds, losses = measure(options), [], []
    print(
        f"{options.model}, {options.precision}, {options.rows} x {options.length} tokens; {describe_hardware()}\n"
    )
    print_headings("Model", "Tokens/s, median step", "Peak GiB", "Loss at each step")
    for side in SIDES:
        seconds, own_losses, peaks = zip(*steps[side], strict=True)
        speeds.append(options.rows * options.length / statistics.median(seconds[1:]))
        losses.append(own_losses)
        print_row(
            side, f"{speeds[-1]:.0f}", f"{peaks[-1]:.1f}", " ".join(f"{each:.4f}" for each in own_losses)
        )
    gaps = [abs(ours / theirs - 1) for theirs, ours in zip(*losses, strict=True)]
    print(
        f"\nPatched: {speeds[1] / speeds[0]:.2f} times the speed. The losses differ by at most {max(gaps):.3%}."
    )
    if not all(gap <= LARGEST_LOSS_GAP for gap in gaps):
        sys.exit("The two models do not train alike.")


if __name__ == "__main__":
    main()
