"""Compares depth="auto" with fixed depths, by batch size. Engines that share their weights alternate on each batch."""

import argparse
import collections
import itertools
from pathlib import Path

import numpy as np
from decode import read_questions
from flax import nnx

import jaxspec
from jaxspec.bench.result import Figures
from jaxspec.bench.timing import ignore_compile_time, timed_round

PROMPT_TOKENS = 48


def with_useless_drafter(engine: jaxspec.Engine) -> jaxspec.Engine:
    """Flips random signs in the draft model's final norm, so that it costs the same but is hardly ever right."""
    drafter = nnx.clone(engine.loaded.drafter)
    gain = drafter.model.norm.weight
    gain[...] *= np.random.default_rng(0).choice(np.float32([-1, 1]), gain.shape)
    return engine.with_depth("auto", drafter)


def speeds(args: argparse.Namespace, size: int) -> dict[int | str, float]:
    context = PROMPT_TOKENS + args.tokens
    engine = jaxspec.Engine(args.model, args.draft, max_batch=size, max_context=context, reuse_prefixes=False)
    if args.useless:
        engine = with_useless_drafter(engine)
    depths = [depth for depth in args.depths if size * depth <= args.most_drafts]
    engines = {"auto": ignore_compile_time(engine)} | {depth: engine.with_depth(depth) for depth in depths}
    chats = [[{"role": "user", "content": question}] for question in read_questions(args.questions)]
    full_prompts = [
        engine.tokenizer.apply_chat_template(one, add_generation_prompt=True, return_dict=False) for one in chats
    ]
    prompts = itertools.cycle(prompt[-PROMPT_TOKENS:] for prompt in full_prompts)
    params, rounds = jaxspec.SamplingParams(max_tokens=args.tokens, temperature=0), collections.defaultdict(list)
    for _ in range(-(-len(full_prompts) // size)):
        batch = [*itertools.islice(prompts, size)]
        for depth, one in engines.items():
            rounds[depth].append(timed_round(one, batch, params))
    return {depth: Figures.of(timed).tokens_per_second for depth, timed in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--useless", action="store_true", help="corrupt the draft model, so that it is hardly ever right"
    )
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4, 32])
    parser.add_argument("--depths", type=int, nargs="+", default=[0, 1, 2, 4, 7])
    parser.add_argument("--most-drafts", type=int, default=32, help="skip a depth with more drafts in a step")
    parser.add_argument("--questions", type=Path, help=f"as for decode.py; the last {PROMPT_TOKENS} tokens of each")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    print("| Batch | Tokens/s by fixed depth | Auto | Against the best |\n" + "|---" * 4 + "|")
    for size in args.batches:
        auto = (fixed := speeds(args, size)).pop("auto")
        listed = ", ".join(f"{depth}: {speed:.1f}" for depth, speed in fixed.items())
        print(f"| {size} | {listed} | {auto:.1f} | {auto / max(fixed.values()):.2f} |", flush=True)


if __name__ == "__main__":
    main()
