"""Llama-3-8B in transformers, on random Q4_K_M weights and in bf16.

Each model has a process, so that both compile at once. They take turns to be measured.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

PROMPT, TOKENS = 2048, 128
NAMES = "Q4_K_M", "bf16"


def measure(name: str, args: Any, ready: Any, turn: Any, speeds: Any) -> None:
    start = time.perf_counter()
    # These take seconds, which the parent process need not spend.
    import decoding
    import models
    import torch

    torch.set_grad_enabled(False)

    def say(text: str) -> None:
        print(f"{time.perf_counter() - start:3.0f} s, {name}: {text}", flush=True)

    def seconds(call: Callable[[], Any]) -> float:
        times = []
        for _ in range(3):
            torch.cuda.synchronize()
            before = time.perf_counter()
            call()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - before)
        return statistics.median(times)

    say(f"on the {torch.cuda.get_device_name()}, with torch {torch.__version__}")
    model, size = (models.dense if name == "bf16" else models.packed)(args.layers)
    held = torch.cuda.memory_allocated() / size
    say(f"{size / 1e9:.3f} GB in a file, and {held:.3f} times that on the card")
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")

    def read() -> Any:
        return model(tokens, logits_to_keep=1).logits

    assert read().isfinite().all()
    ready.wait()
    with turn:
        reading = PROMPT / seconds(read)
    say(f"reads {reading:.0f} tokens a second")
    generate = (decoding.whole if args.whole else decoding.by_layers)(model, tokens[:, :16])
    generate(8)
    say("compiled")
    ready.wait()
    with turn:
        generating = TOKENS / (seconds(lambda: generate(4 + TOKENS)) - seconds(lambda: generate(4)))
    say(f"generates {generating:.1f} tokens a second")
    speeds[NAMES.index(name)], speeds[2 + NAMES.index(name)] = generating, reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--whole", action="store_true", help="compile it whole, by `generate`")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(2), context.Lock(), (speeds := context.Array("d", 4))
    workers = [context.Process(target=measure, args=(it, args, *shared)) for it in NAMES]
    for worker in workers:
        worker.start()
    while any(it.is_alive() for it in workers):
        time.sleep(0.1)
        if any(it.exitcode for it in workers):
            shared[0].abort()
    if any(it.exitcode for it in workers):
        sys.exit(1)
    generating, reading = speeds[0] / speeds[1], speeds[2] / speeds[3]
    print(f"Q4_K_M generates {generating:.2f} times as fast as bf16, and reads {reading:.2f}")


if __name__ == "__main__":
    main()
