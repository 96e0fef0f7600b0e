"""Compares `rollout` in a caller's jit with an engine on the same weights and at the same depth, taking turns.

The time includes the prompts. Both sample with the same seeds and report logprobs, so they generate the same tokens.
"""

import argparse
import functools
import itertools
import time
from pathlib import Path

import jax
import numpy as np
from decode import read_questions

import jaxspec

PROMPT_TOKENS = 96


def speeds(args: argparse.Namespace, draft: str, depth: int) -> list[float]:
    """Returns the tokens per second of `rollout`, of the engine, and of the engine without logprobs."""
    models, options = jaxspec.load(args.model, draft), {"max_tokens": args.tokens, "temperature": 1.0}
    engine = jaxspec.Engine(models, depth=depth, max_batch=args.batch, max_context=PROMPT_TOKENS + args.tokens)
    rollout = jax.jit(functools.partial(jaxspec.rollout, depth=depth, **options))
    chats = [[{"role": "user", "content": question}] for question in read_questions(args.questions)]
    encode = functools.partial(models.tokenizer.apply_chat_template, add_generation_prompt=True, return_dict=False)
    all_prompts = itertools.cycle(encode(chat)[-PROMPT_TOKENS:] for chat in chats)

    def in_jit(prompts: list[list[int]], seeds: np.ndarray) -> list[list[int]]:
        padded = np.array([np.pad(prompt, (0, PROMPT_TOKENS - len(prompt))) for prompt in prompts])
        out = jax.device_get(rollout(models, padded, np.array([*map(len, prompts)]), seeds))
        return [row[:length].tolist() for row, length in zip(out.token_ids, out.lengths, strict=True)]

    def in_engine(prompts: list[list[int]], seeds: np.ndarray, logprobs: int | None = 0) -> list[list[int]]:
        engine.sleep()  # As after new weights, no prefix is cached and lookup knows no earlier text.
        params = [jaxspec.SamplingParams(seed=seed, logprobs=logprobs, **options) for seed in seeds]
        return [out.token_ids for out in engine.generate(prompts, params, progress=False)]

    contestants = in_jit, in_engine, functools.partial(in_engine, logprobs=None)
    tokens, seconds = 0, np.zeros(len(contestants))
    for turn in range(args.rounds + 1):
        prompts, seeds = [*itertools.islice(all_prompts, args.batch)], turn * args.batch + np.arange(args.batch)
        outputs = []
        for index in np.roll(range(len(contestants)), turn):
            began, compiled = time.perf_counter(), time.perf_counter() - engine.core.runner.clock()
            outputs.append(contestants[index](prompts, seeds))
            compiling = time.perf_counter() - engine.core.runner.clock() - compiled
            seconds[index] += time.perf_counter() - began - compiling if turn else 0  # The first turn compiles rollout.
        assert outputs[0] == outputs[1] == outputs[2]
        tokens += sum(map(len, outputs[0])) if turn else 0
    return (tokens / seconds).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument(
        "--setups",
        nargs="+",
        default=["none:0", "ngram:4", "HuggingFaceTB/SmolLM2-135M-Instruct:2"],
        help="draft:depth",
    )
    parser.add_argument("--questions", type=Path, help=f"as for decode.py; the last {PROMPT_TOKENS} tokens of each")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Draft | Depth | `rollout` | Engine | Ratio | Engine without logprobs | Ratio |\n" + "|---" * 7 + "|")
    for draft, _, depth in (setup.rpartition(":") for setup in args.setups):
        ours, *engines = speeds(args, draft, int(depth))
        compared = " | ".join(f"{speed:.1f} | {ours / speed:.2f}" for speed in engines)
        print(f"| {draft} | {depth} | {ours:.1f} | {compared} |", flush=True)


if __name__ == "__main__":
    main()
