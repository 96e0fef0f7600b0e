"""Measures peak memory against weights plus KV cache, and step time against context length and KV cache size."""

import argparse
import functools
import resource
import statistics
import sys

import jax

import jaxspec


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report_memory(model: str, draft: str) -> None:
    """Prints the memory in use with a full KV cache. A page that was never written would take no memory."""
    engine = jaxspec.Engine(model, draft, cache_tokens=1024)
    weights = sum(array.nbytes for array in jax.live_arrays())
    engine.generate(list(range(100, 1092)), max_tokens=32, ignore_eos=True, logprobs=5)
    cache = sum(array.nbytes for array in jax.live_arrays()) - weights
    sizes = {"Peak": peak_bytes(), "weights": weights, "cache": cache, "the rest": peak_bytes() - weights - cache}
    print(", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in sizes.items()), "\n")


def report_step_times(model: str, rounds: int) -> None:
    load = functools.partial(jaxspec.Engine, model, None, reuse_prefixes=False)
    small, large = load(cache_tokens=1024, max_context=1024), load()
    cases = [(engine, length) for length in (32, 992) for engine in (small, large)]
    times = {case: [] for case in cases}
    for engine, length in cases * rounds:
        stats = engine.generate(list(range(100, 100 + length)), max_tokens=32, ignore_eos=True).stats
        times[engine, length].append(1e3 / stats.tokens_per_second)
    print("| Context | Pool | max_context | Plain step, ms |\n" + "|---" * 4 + "|")
    for (engine, length), samples in times.items():
        print(f"| {length} | {engine.cache_tokens} | {engine.max_context} | {statistics.median(samples):.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    report_memory(args.model, args.draft)
    report_step_times(args.model, args.rounds)


if __name__ == "__main__":
    main()
