"""Measures how far rounding moves logprobs from plain decoding's, over drafters, depths, batches and chunk sizes."""

import argparse

import numpy as np

import jaxspec
from jaxspec.bench.questions import BUILT_IN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    chats = [[{"role": "user", "content": question}] for question in BUILT_IN[:3]]
    options = {"max_tokens": args.tokens, "temperature": 0.7, "seed": 0, "logprobs": 0, "ignore_eos": True}
    options |= {"kernels": args.kernels, "max_context": 512}
    plain = jaxspec.generate(args.model, chats, draft=None, max_batch=1, **options)
    print("| Setting | Equal tokens | Largest logprob difference |\n|---|---|---|")
    for setting in (
        {"draft": args.draft, "depth": 4, "max_batch": 1},
        {"draft": "ngram", "depth": 7, "max_batch": 4, "chunk_tokens": 24},
    ):
        equal, largest = 0, 0.0
        for ours, expected in zip(jaxspec.generate(args.model, chats, **setting, **options), plain, strict=True):
            shared = np.cumprod(np.equal(ours.token_ids, expected.token_ids)).astype(bool)
            equal += shared.sum()
            largest = np.abs(np.subtract(ours.logprobs, expected.logprobs))[shared].max(initial=largest)
        print(f"| {setting} | {equal} of {len(chats) * args.tokens} | {largest:.1e} |")


if __name__ == "__main__":
    main()
