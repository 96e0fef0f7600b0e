"""Times the scoring of one and of four choices after a long prompt, with `score` and with `prompt_logprobs`."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np

import jaxspec

ONE = "score, 1 choice"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--choice-tokens", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=45, help="no further round starts after this long")
    args = parser.parse_args()
    engine, rng = jaxspec.Engine(args.model, args.draft), np.random.default_rng(0)
    contestants: dict[str, Callable[[list[int], list[list[int]]], object]] = {
        ONE: lambda prompt, choices: engine.score(prompt, choices[:1]),
        "score, 4 choices": engine.score,
        "prompt_logprobs, 4 choices": lambda prompt, choices: engine.generate(
            [prompt + choice for choice in choices], max_tokens=1, temperature=0, prompt_logprobs=1
        ),
    }

    def timed(name: str) -> float:
        """Each call has a new prompt, so none finds an earlier one in the prefix cache."""
        prompt = rng.integers(engine.tokenizer.vocab_size, size=args.prompt_tokens).tolist()
        choices = rng.integers(engine.tokenizer.vocab_size, size=(4, args.choice_tokens)).tolist()
        began = time.perf_counter()
        contestants[name](prompt, choices)
        return time.perf_counter() - began

    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for name in contestants:  # This compiles the programs.
        timed(name)
    deadline = time.perf_counter() + args.seconds
    for _ in range(args.repeats):
        for name in contestants:
            seconds[name].append(timed(name))
        if time.perf_counter() > deadline:
            break
    print(f"{args.model}, draft {engine.draft}, {args.prompt_tokens} prompt tokens, {len(seconds[ONE])} rounds\n")
    print("| Call | Median | Range | Against one choice |\n|---|---|---|---|")
    for name, times in seconds.items():
        median = statistics.median(times)
        ratio = median / statistics.median(seconds[ONE])
        print(f"| {name} | {median:.2f} s | {min(times):.2f} to {max(times):.2f} s | {ratio:.2f}x |")


if __name__ == "__main__":
    main()
