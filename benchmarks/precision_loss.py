"""Measures the KL divergence of each quantised model from the stored one, on answers that the stored one sampled."""

import argparse
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from decode import read_questions
from flax import nnx

import jaxspec
from jaxspec.config import CacheConfig, EngineConfig, pages_for
from jaxspec.convert import matrices
from jaxspec.convert.weights import LocatedWeight
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.weights import Matrix
from jaxspec.loaded_models import load_models
from jaxspec.models.base import Target
from jaxspec.numerics.groups import Grouped, pack_nibbles
from jaxspec.sampling_params import UNFILTERED

Text = tuple[list[int], list[int]]  # This is a prompt and its answer.


def q4_0(matrix: np.ndarray, *_: object) -> Grouped:
    """Rounds as llama.cpp's Q4_0 does: in groups of 32, where the weight of the largest size gets the code 0."""
    groups = matrix.reshape(len(matrix), -1, 32).astype(np.float32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2) / -8
    codes = np.minimum(groups / np.where(scales == 0, 1, scales) + 8.5, 15).astype(np.uint8).reshape(matrix.shape)
    scales = scales[..., 0].astype(np.float16).astype(np.float32)
    return Grouped(pack_nibbles(codes), scales, np.full(scales.shape, 8, np.uint8))


def load(model: str, precision: str) -> Target:
    """Q4_0 runs on our kernels, which round activations in its groups as llama.cpp does. Its vocabulary gets 8 bits."""
    if precision != "Q4_0":
        return load_models(model, EngineConfig(None, quantize=precision)).target

    def rounding(weight: LocatedWeight, bits: int) -> matrices.Rounding:
        return matrices.Rounding(4 if weight.path.startswith("layers.") else 8, 32)

    with mock.patch.object(matrices, "quantise_int4", q4_0), mock.patch.object(LocatedWeight, "rounding", rounding):
        return load(model, "int4")


def answer_logprobs(target: Target, texts: list[Text]) -> np.ndarray:
    """Returns the distribution [answer tokens, vocab] before each token of the answers."""
    width = max(len(prompt + answer) for prompt, answer in texts)

    @nnx.jit
    def forward(target: Target, tokens: jax.Array, start: jax.Array, count: jax.Array) -> jax.Array:
        sizes, zero = CacheConfig(pages_for(width), 1, width, width), jnp.zeros(1, jnp.int32)
        view = AttentionMetadata(zero, 1 + jnp.arange(sizes.pages)[None], zero, count[None])
        hidden = target(tokens[None], target.init_cache(sizes), view)[0].hidden[0]
        hidden = jnp.where(jnp.arange(width)[:, None] >= start, hidden, 0)
        return jax.nn.log_softmax(target.head.local_logits(hidden, target.vocab_size))

    rows = []
    for prompt, answer in texts:
        start, end = len(prompt) - 1, len(prompt + answer) - 1
        tokens = np.pad(prompt + answer, (0, width - end - 1))
        rows.append(np.asarray(forward(target, tokens, np.int32(start), np.int32(end)))[start:end].copy())
    return np.concatenate(rows)


def sample_texts(engine: jaxspec.Engine, questions: list[str], prompt_tokens: int, tokens: int) -> list[Text]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = engine.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    prompts = [prompt[-prompt_tokens:] for prompt in prompts]
    outs = engine.generate(prompts, temperature=1, max_tokens=tokens, **UNFILTERED)
    return [(prompt, out.token_ids) for prompt, out in zip(prompts, outs, strict=True)]


def matrix_bytes(target: Target) -> int:
    values = [node.get_value() for _, node in nnx.iter_graph(target) if isinstance(node, Matrix)]
    return sum(array.nbytes for array in jax.tree.leaves(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a model with 16-bit weights")
    parser.add_argument("--precisions", nargs="+", default=["int8", "int4", "Q4_0"])
    parser.add_argument("--questions", type=Path, help="Spec-Bench's question.jsonl; by default, the built-in prompts")
    parser.add_argument("--prompt-tokens", type=int, default=0, help="keep only this many at the end of each prompt")
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()

    stored = jaxspec.Engine(args.model, None, quantize="none", max_batch=16, cache_tokens=4096, seed=0)
    texts = sample_texts(stored, read_questions(args.questions), args.prompt_tokens, args.tokens)
    exact, weights = answer_logprobs(stored.loaded.target, texts), matrix_bytes(stored.loaded.target) / 2
    del stored
    print(
        f"{len(exact)} tokens\n\n| | Bits a weight in our layout | KL, nats | Same likeliest token |\n|---|---|---|---|"
    )
    for precision in args.precisions:
        rounded = answer_logprobs(target := load(args.model, precision), texts)
        divergences = (np.exp(exact) * (exact - rounded)).sum(axis=1)
        print(
            f"| {precision} | {8 * matrix_bytes(target) / weights:.2f} "
            f"| {divergences.mean():.4f} ± {divergences.std() / np.sqrt(len(exact)):.4f} "
            f"| {np.mean(exact.argmax(axis=1) == rounded.argmax(axis=1)):.1%} |"
        )


if __name__ == "__main__":
    main()
