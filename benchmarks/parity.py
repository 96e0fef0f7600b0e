"""Compares greedy tokens and logprobs with transformers in float32, on real weights that are too large for the tests.

transformers scores our output in one pass. If each of our tokens is its best one, it would have generated the same.
"""

import argparse

import numpy as np
import torch
import transformers

import jaxspec
from jaxspec.bench.questions import BUILT_IN

TOLERANCE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()

    chats = [[{"role": "user", "content": question}] for question in BUILT_IN[: args.prompts]]
    with jaxspec.Engine(args.model, max_batch=1, max_context=1024) as engine:
        outs = engine.generate(chats, max_tokens=args.tokens, temperature=0, logprobs=5)
        print(f"The drafter is {engine.draft!r}.")
    del engine  # The two models need not fit in memory together.

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    equal, count, largest = 0, 0, 0.0
    for out in outs:
        tokens = torch.tensor([out.prompt_token_ids + out.token_ids[:-1]])
        with torch.no_grad():
            expected = model(tokens, logits_to_keep=len(out.token_ids)).logits[0].double().log_softmax(-1).numpy()
        equal, count = equal + np.sum(expected.argmax(-1) == out.token_ids), count + len(out.token_ids)
        for top, row in zip(out.top_logprobs, expected, strict=True):
            largest = np.abs(row[list(top)] - list(top.values())).max(initial=largest)
    print(f"{equal} of {count} tokens are equal. The five best logprobs differ by at most {largest:.1e}.")
    if equal < count or not largest <= TOLERANCE:
        raise SystemExit("The results differ from those of transformers.")


if __name__ == "__main__":
    main()
