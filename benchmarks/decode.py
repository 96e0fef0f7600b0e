"""Decoding speed at batch 1, beside llama.cpp and transformers in each of their speculative settings.

The contestants take turns on each prompt, so a machine whose speed drifts treats them alike.
"""

import argparse
import collections
import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import contestants
import transformers
from contestants import Contestant, Turn

import jaxspec
from jaxspec.bench.questions import BUILT_IN
from jaxspec.bench.timing import as_if_warm


def read_questions(path: Path | None) -> list[str]:
    """The first question of each category in a Spec-Bench file."""
    if path is None:
        return list(BUILT_IN)
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return [*{row["category"]: row["turns"][0] for row in reversed(rows)}.values()][::-1]


def entrants(args: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Callable[[], Contestant]]:
    """Each loads its weights only if it is chosen."""

    @functools.cache
    def engine(draft: str) -> jaxspec.Engine:
        options = {"quantize": args.quantize, "max_batch": 1, "max_context": 2048, "reuse_prefixes": False}
        return as_if_warm(jaxspec.Engine(args.model, draft, **options))

    def ours(draft: str, depth: int | None = None) -> Contestant:
        return contestants.ours(engine(draft) if depth is None else engine(draft).with_depth(depth), args.temperature)

    def llama_cpp(setting: str) -> Contestant:
        return stack.enter_context(contestants.llama_cpp(*args.llama_cpp, setting))

    load = functools.cache(transformers.AutoModelForCausalLM.from_pretrained)

    def theirs(dtype: str, setting: str) -> Contestant:
        return contestants.transformers(load(args.model, dtype=dtype), load(args.draft, dtype=dtype), setting)

    bind = functools.partial
    found = {"jaxspec, plain": bind(ours, args.draft, 0), "jaxspec, n-gram": bind(ours, "ngram")}
    found |= {f"jaxspec, draft, depth {depth}": bind(ours, args.draft, depth) for depth in args.depths}
    found["jaxspec, draft, depth auto"] = bind(ours, args.draft)
    if args.llama_cpp:
        found |= {f"llama.cpp, {setting}": bind(llama_cpp, setting) for setting in contestants.LLAMA_CPP_SETTINGS}
    for dtype in args.transformers:
        found |= {
            f"transformers, {dtype}, {one}": bind(theirs, dtype, one) for one in contestants.TRANSFORMERS_SETTINGS
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depths", type=int, nargs="+", default=[], help="fixed depths to run beside auto")
    parser.add_argument("--quantize", default="auto")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--questions", type=Path, help="Spec-Bench's question.jsonl; by default, the built-in prompts")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="keep only so many at the end of each prompt")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama-cpp", type=Path, nargs=3, metavar=("SERVER", "MODEL_GGUF", "DRAFT_GGUF"))
    parser.add_argument("--transformers", nargs="+", default=[], metavar="DTYPE")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the contestants to run")
    args = parser.parse_args()
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch gets huge pages, as the others do.
    if args.temperature and (args.llama_cpp or args.transformers):
        parser.error("The peers run only greedily.")

    chats = [[{"role": "user", "content": question}] for question in read_questions(args.questions)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    prompts = [prompt[-args.prompt_tokens :] for prompt in prompts]
    turns = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        chosen = {name: new() for name, new in entrants(args, stack).items() if any(part in name for part in args.only)}
        if not chosen:
            parser.error(f"No contestant's name holds any of {args.only}.")
        for run in chosen.values():
            run(prompts[0][-16:], 4)
        for prompt in prompts * args.rounds:
            for name, run in chosen.items():
                turns[name].append(run(prompt, args.tokens))
                print(f"{name}: {turns[name][-1]}", file=sys.stderr)

    totals = {name: Turn(*map(sum, zip(*own, strict=True))) for name, own in turns.items()}
    speeds, prompt_tokens = {name: one.tokens / one.seconds for name, one in totals.items()}, sum(map(len, prompts))
    print(f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens\n")
    print(
        "| | Decode, tokens/s | Against the first | Tokens per step | Step, ms | Prompt, tokens/s |\n"
        + "|---" * 6
        + "|"
    )
    for name, one in totals.items():
        print(
            f"| {name} | {speeds[name]:.1f} | {speeds[name] / next(iter(speeds.values())):.2f} "
            f"| {one.tokens / one.steps:.2f} | {1e3 * one.seconds / one.steps:.0f} "
            f"| {args.rounds * prompt_tokens / one.prompt_seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
