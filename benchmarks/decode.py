"""Greedy decoding speed at batch 1: plain, n-gram and draft model, beside llama.cpp if it is given.

The contestants take turns on each prompt, so a machine whose speed drifts treats them alike.
"""

import argparse
import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import llama_server

import jaxspec
from jaxspec.bench.timing import as_if_warm

CATEGORIES = ("coding", "translation", "summarization", "qa", "math_reasoning", "rag")
QUESTIONS = (
    "Write a Python function that merges two sorted lists.",
    "Why is the sky blue?",
    "A train covers 180 km in 2.5 hours. How far does it go in 4 hours? Show your steps.",
)
# Takes prompt ids and a token limit. Returns decoded tokens, steps, decode seconds and prompt seconds.
Contestant = Callable[[list[int], int], tuple[int, int, float, float]]


def read_questions(path: Path | None) -> list[str]:
    """The first question of each category in a Spec-Bench file."""
    if path is None:
        return list(QUESTIONS)
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    return [next(row["turns"][0] for row in rows if row["category"] == category) for category in CATEGORIES]


def ours(engine: jaxspec.Engine) -> Contestant:
    def run(prompt: list[int], tokens: int) -> tuple[int, int, float, float]:
        stats = engine.generate(prompt, max_tokens=tokens, temperature=0).stats
        return sum(stats.tokens_by_step), len(stats.tokens_by_step), stats.decode_seconds, stats.prompt_seconds

    return run


@contextlib.contextmanager
def llama_cpp(server: Path, gguf: Path) -> Iterator[Contestant]:
    with llama_server.serve(server, gguf, "-c", 2048, "-np", 1) as complete:

        def run(prompt: list[int], tokens: int) -> tuple[int, int, float, float]:
            timings = complete(prompt, tokens)
            decoded = timings["predicted_n"] - 1
            return decoded, decoded, timings["predicted_ms"] / 1e3, timings["prompt_ms"] / 1e3

        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--depths", type=int, nargs="+", default=[4])
    parser.add_argument("--questions", type=Path, help="Spec-Bench's question.jsonl; by default, three built-in ones")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--llama-cpp", type=Path, nargs=2, metavar=("SERVER", "GGUF"))
    args = parser.parse_args()

    load = functools.partial(jaxspec.Engine, args.model, reuse_prefixes=False)
    engines = {"plain": load(None), "n-gram, depth 4": load("ngram", depth=4)}
    auto = engines["draft model, depth auto"] = as_if_warm(load(args.draft))
    engines |= {f"draft model, depth {depth}": auto._at_depth(depth) for depth in args.depths}
    chats = [[{"role": "user", "content": question}] for question in read_questions(args.questions)]
    tokenizer = engines["plain"].tokenizer
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]

    runs = collections.defaultdict(list)
    with contextlib.ExitStack() as stack:
        contestants = {name: ours(engine) for name, engine in engines.items()}
        if args.llama_cpp:
            contestants["llama.cpp, plain"] = stack.enter_context(llama_cpp(*args.llama_cpp))
        for run in contestants.values():
            run(prompts[0], 8)
        for prompt in prompts * args.rounds:
            for name, run in contestants.items():
                runs[name].append((*run(prompt, args.tokens), len(prompt)))

    totals = {name: [sum(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()}
    plain_speed = totals["plain"][0] / totals["plain"][2]
    print(f"Kernels: {engines['plain'].kernels}\n")
    print("| | Decode, tokens/s | Against plain | Tokens per step | Step, ms | Prompt, tokens/s |\n" + "|---" * 6 + "|")
    for name, (tokens, steps, seconds, prompt_seconds, prompt_tokens) in totals.items():
        speed = tokens / seconds
        print(
            f"| {name} | {speed:.1f} | {speed / plain_speed:.2f} | {tokens / steps:.2f} "
            f"| {1e3 * seconds / steps:.0f} | {prompt_tokens / prompt_seconds:.0f} |"
        )


if __name__ == "__main__":
    main()
