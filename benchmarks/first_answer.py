"""Compares a useless draft with plain decoding on the first answer of a new engine, which has measured no step yet."""

import argparse
import collections
import time
from pathlib import Path

import jax
from decode import read_questions
from depths import PROMPT_TOKENS, with_useless_drafter

import jaxspec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=Path, help=f"as for decode.py; the last {PROMPT_TOKENS} tokens of each")
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    loaded = jaxspec.Engine(args.model, args.draft, max_batch=1, max_context=PROMPT_TOKENS + args.tokens)
    contestants = {"Plain": lambda: loaded.with_depth(0), "A useless draft": lambda: with_useless_drafter(loaded)}
    decoding, whole = collections.Counter(), collections.Counter()
    for question in read_questions(args.questions):
        chat = [{"role": "user", "content": question}]
        prompt = loaded.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for name, new_engine in contestants.items():
            jax.clear_caches()  # A new process would trace its programs again, and read them from the disk's cache.
            engine, began = new_engine(), time.perf_counter()
            out = engine.generate(prompt[-PROMPT_TOKENS:], max_tokens=args.tokens, temperature=0, ignore_eos=True)
            whole[name] += time.perf_counter() - began
            decoding[name] += out.stats.decode_seconds
    print("| | Decoding, s | Speed against plain | With the prompt and compiling, s | Speed against plain |")
    print("|---" * 5 + "|")
    for name in contestants:
        cells = (f"{seconds[name]:.1f} | {seconds['Plain'] / seconds[name]:.2f}" for seconds in (decoding, whole))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
