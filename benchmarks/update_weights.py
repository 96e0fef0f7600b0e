"""Times `update_weights` for each form of the weights, and follows the process's memory over many updates."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import psutil
from safetensors.numpy import load_file

import jaxspec


def timed_update(engine: jaxspec.Engine, weights: Any) -> float:
    engine.generate("Hello", max_tokens=2)  # This allocates a KV cache, which the update must free.
    began = time.perf_counter()
    engine.update_weights(weights)
    jax.block_until_ready(engine.core.runner.models)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", nargs="+", default=["ngram", "self"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--updates", type=int, default=100, help="how many updates to follow the memory for")
    args = parser.parse_args()
    files = Path(huggingface_hub.snapshot_download(args.model, allow_patterns="*.safetensors")).glob("*.safetensors")
    forms = {
        "Named tensors": {name: array for file in files for name, array in load_file(file).items()},
        "A module": jaxspec.load(args.model, None, kernels="xla").target,
        "A float32 module": jaxspec.load(args.model, None, kernels="xla", dtype="float32").target,
    }
    print(f"| Draft | {' | '.join(forms)} | GB after 1, 10 and {args.updates} updates |\n" + "|---" * 5 + "|")
    for draft in args.drafts:
        engine, memory = jaxspec.Engine(args.model, draft), []
        seconds = [[timed_update(engine, weights) for weights in forms.values()] for _ in range(args.repeats)]
        for _ in range(args.updates):
            timed_update(engine, forms["A module"])
            memory.append(psutil.Process().memory_info().rss / 1e9)
        medians = " | ".join(f"{statistics.median(column):.2f} s" for column in zip(*seconds, strict=True))
        sizes = ", ".join(f"{size:.2f}" for size in memory[:10:9] + memory[-1:])
        print(f"| {draft} | {medians} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
