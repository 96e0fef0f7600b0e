"""Compares a plain step with the memory bandwidth limit, and a verification pass with a plain step."""

import argparse
import collections
import contextlib
import itertools
import statistics

import numpy as np

import jaxspec
from jaxspec.bench.bandwidth import BandwidthProbe, plain_step_bytes
from jaxspec.drafters.scripted import Scripted

STEPS = 12


def report(model: str, contexts: list[int], widths: list[int], rounds: int) -> None:
    """Prints a row for each context length.

    The drafts are scripted and all wrong, so they cost nothing, and the context grows equally at every width.
    """
    room = STEPS + 2 + max(widths)
    plain = jaxspec.Engine(model, None, max_batch=1, max_context=max(contexts) + room)
    engines = {1: plain} | {width: plain.with_depth(width - 1, Scripted([[0]], right_for=0)) for width in widths}
    probe = BandwidthProbe(plain.loaded.devices.local[0], native=plain.loaded.kernels.are_native)

    def step_seconds(engine: jaxspec.Engine, prompt: list[int]) -> float:
        """Returns the mean step time. It stops before the length limit, where steps would verify fewer tokens."""
        with contextlib.closing(engine.stream(prompt, temperature=0, ignore_eos=True, max_tokens=room)) as pieces:
            arrivals = [engine.core.runner.clock() for _ in itertools.islice(pieces, STEPS + 2)]
        engine.core.runner.synchronize()
        return (arrivals[-1] - arrivals[1]) / STEPS

    for context in contexts:
        prompt = np.random.default_rng(0).integers(1000, 20000, context).tolist()
        seconds, bandwidths = collections.defaultdict(list), []
        for _ in range(rounds):
            bandwidths.append(probe.bytes_per_second())
            for width, engine in engines.items():
                seconds[width].append(step_seconds(engine, prompt))
        read = plain_step_bytes(plain.loaded.target, plain.core.cache_config, context + STEPS / 2)
        share = np.median(read / np.multiply(seconds[1], bandwidths))
        ratios = " | ".join(f"{np.median(np.divide(seconds[width], seconds[1])):.2f}" for width in widths)
        print(
            f"| {model} | {context} | {1e3 * statistics.median(seconds[1]):.1f} "
            f"| {statistics.median(bandwidths) / 1e9:.1f} | {share:.0%} | {ratios} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=[f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("1.7B", "135M")]
    )
    parser.add_argument("--contexts", type=int, nargs="+", default=[64, 1000])
    parser.add_argument("--widths", type=int, nargs="+", default=[5], help="tokens in a verification pass")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    columns = ["Model", "Context", "Plain step, ms", "Bandwidth, GB/s", "Share of it"]
    columns += [f"{width} tokens against 1" for width in args.widths]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for model in args.models:
        report(model, args.contexts, args.widths, args.rounds)


if __name__ == "__main__":
    main()
