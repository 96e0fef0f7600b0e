"""Measures what `quantize="int8"` changes, by scoring answers that the unquantised model sampled at temperature 1."""

import argparse

import numpy as np

import jaxspec
from jaxspec.bench.questions import BUILT_IN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--samples", type=int, default=2, help="answers to each prompt")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()

    stored, int8 = (jaxspec.Engine(args.model, None, quantize=one, max_batch=16) for one in ("none", "int8"))
    chats = [[{"role": "user", "content": question}] for question in BUILT_IN * args.samples]
    prompts = stored.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    params = [jaxspec.SamplingParams(seed=seed, temperature=1, top_k=0, top_p=1) for seed in range(len(prompts))]
    answers = [out.token_ids for out in stored.generate(prompts, params, max_tokens=args.tokens)]

    def score(engine: jaxspec.Engine) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each token of the answers, its logprob and the id of the likeliest token."""
        texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        outs, rows = engine.generate(texts, max_tokens=1, prompt_logprobs=1), []
        for answer, out in zip(answers, outs, strict=True):
            entries = zip(answer, out.prompt_logprobs[-len(answer) :], strict=True)
            rows += [(entry[token], max(entry, key=entry.get)) for token, entry in entries]
        return np.transpose(rows)

    (before, best), (after, new_best) = score(stored), score(int8)
    error = np.std(before - after) / np.sqrt(len(before))
    print(f"{len(before)} tokens. Perplexity goes from {np.exp(-before.mean()):.3f} to {np.exp(-after.mean()):.3f}.")
    print(f"The loss rises by {np.mean(before - after):.4f} nats a token, with a standard error of {error:.4f}.")
    print(f"A logprob moves by {np.abs(before - after).mean():.3f} on average.")
    print(f"The likeliest token is the same at {np.mean(best == new_best):.1%} of the positions.")


if __name__ == "__main__":
    main()
