"""Measures what 4-bit weights add to start-up, and their peak memory, from the source and from a converted folder.

Each measurement is a new process. The times have the weights in the page cache and the programs in the compile cache.
"""

import argparse
import collections
import itertools
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

CACHE_TOKENS = 1024


class Start(NamedTuple):
    seconds: float  # This runs from the first import of jaxspec to the first token.
    peak_bytes: int
    weight_bytes: int
    cache_bytes: int


def array_bytes() -> int:
    """Counts each buffer once, since several arrays may share it."""
    import jax

    return sum({array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}.values())


def start(model: str, options: dict, fills_cache: bool) -> Start:
    began = time.perf_counter()
    sys.modules["torch"] = None  # transformers would import it, and jaxspec does not need it.
    import jaxspec

    engine = jaxspec.Engine(model, cache_tokens=CACHE_TOKENS, **options)
    weights = array_bytes()
    engine.generate([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=1)
    seconds = time.perf_counter() - began
    if fills_cache:
        engine.generate(list(range(100, 100 + CACHE_TOKENS - 32)), max_tokens=16, ignore_eos=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Start(seconds, peak, weights, array_bytes() - weights)


def start_in_new_process(model: str, options: dict, fills_cache: bool) -> Start:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(start, model, options, fills_cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    starts = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        cases = {"16-bit, lookup": (args.model, {"draft": "ngram"})}
        for name, option, value in ("16-bit, self-draft", "draft", "self"), ("int4, lookup", "quantize", "int4"):
            out = str(Path(folder) / value)
            convert = [sys.executable, "-m", "jaxspec.convert", args.model, out, f"--{option}", value]
            subprocess.run(convert, stdout=subprocess.DEVNULL, check=True)
            cases |= {name: (args.model, {option: value}), f"{name}, converted": (out, {})}
        for number, name in itertools.product(range(1 + args.rounds), cases):
            starts[name].append(start_in_new_process(*cases[name], fills_cache=number == 0))
            print(f"{name}: {starts[name][-1]}", file=sys.stderr)

    print("| | To the first token, s | Range, s | Peak, GB | Weights | Cache | The rest |\n" + "|---" * 7 + "|")
    for name, (first, *samples) in starts.items():  # The first round compiles, and gives the peak.
        seconds = [one.seconds for one in samples]
        _, peak, weights, cache = first
        sizes = " | ".join(f"{size / 1e9:.2f}" for size in (peak, weights, cache, peak - weights - cache))
        print(f"| {name} | {statistics.median(seconds):.1f} | {min(seconds):.1f} to {max(seconds):.1f} | {sizes} |")


if __name__ == "__main__":
    main()
