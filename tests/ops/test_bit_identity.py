"""With the CPU kernels, a token's logits are bit-identical at any depth, batch size and chunk size."""

import jax
import jax.numpy as jnp
import pytest

import jaxspec
from jaxspec.sampling.sampler import Logprobs
from tests.conftest import cases
from tests.oracles import gemma4
from tests.support import tiny

pytestmark = pytest.mark.optimised_code
MODELS = {
    "llama": lambda folder: tiny.save(tiny.model(attention_bias=True, mlp_bias=True), folder),
    "qwen2, sliding": lambda folder: tiny.save(
        tiny.model("qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1), folder
    ),
    "qwen3": lambda folder: tiny.save(tiny.model("qwen3", hidden_size=52, head_dim=22), folder),
    "gemma4": lambda folder: gemma4.save_gemma4(folder, "e2b"),
}
# The second engine packs its prompts into shared chunks.
ENGINE_OPTIONS = [{"depth": 1, "chunk_tokens": 7, "max_batch": 1}, {"depth": 6, "chunk_tokens": 64, "max_batch": 3}]


@pytest.fixture(autouse=True)
def _report_logits_in_place_of_logprobs(monkeypatch):
    def unnormalised(logits, tokens, top, shards):
        values, ids = jax.lax.top_k(logits, top)
        return Logprobs(jnp.take_along_axis(logits, tokens[..., None], axis=-1)[..., 0], ids, values)

    monkeypatch.setattr(Logprobs, "of", unnormalised)


@pytest.mark.parametrize("name", cases([*MODELS, "llama: int4", "gemma4: int4"], ["llama"]))
def test_logits_are_bit_identical_across_depths_batch_sizes_and_chunk_sizes(tmp_path, name):
    family, _, quantize = name.partition(": ")
    folder, prompts = MODELS[family](tmp_path), [tiny.prompt(length, length) for length in (1, 37, 70)]

    def run(draft, **options):
        engine = jaxspec.Engine(folder, draft, quantize=quantize or "auto", **options)
        engine.core.buckets.min_batch = engine.max_batch
        outs = engine.generate(prompts, max_tokens=40, seed=0, logprobs=32, prompt_logprobs=32)
        return [(out.token_ids, out.top_logprobs, out.prompt_logprobs) for out in outs]

    expected = run(None, chunk_tokens=16, max_batch=1)
    for engine_options in ENGINE_OPTIONS:
        assert run(folder, **engine_options) == expected
