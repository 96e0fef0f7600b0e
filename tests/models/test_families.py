"""Compares each model family and each config option with transformers, on tiny random checkpoints."""

import functools

import numpy as np
import pytest
import torch

import jaxspec
from tests.conftest import cases
from tests.oracles import gemma4, nemotron_h, qwen
from tests.support import tiny
from tests.support.checkpoints import assert_same_engine
from tests.support.gpu_emulation import bfloat16_activations

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
CASES = {
    "llama": ("llama", {}),
    "llama, tied, no grouping": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 12}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {}),
    "qwen2, window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3, tied, biases, window": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True, **WINDOW}),
}
partial = functools.partial
NEMOTRON_TRAITS = {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "time_step_limit": [0.3, 0.9]}
NEMOTRON_TRAITS |= {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}
PUBLISHED = {
    "qwen3 moe": qwen.save_qwen3_moe,
    "qwen3 moe, fused, a dense layer": partial(qwen.save_qwen3_moe, fused=True, mlp_only_layers=[0]),
    "qwen3 moe, unnormalised routing, window": partial(
        qwen.save_qwen3_moe, norm_topk_prob=False, decoder_sparse_step=2, **WINDOW
    ),
    "qwen3.5": qwen.save_qwen3_5,
    "qwen3.5, text only, tied": partial(qwen.save_qwen3_5, multimodal=False, tie_word_embeddings=True),
    "qwen3.5, biases, bfloat16": partial(qwen.save_qwen3_5, attention_bias=True, dtype="bfloat16"),
    "qwen3.5 moe": partial(qwen.save_qwen3_5, moe=True),
    "mimo": qwen.save_mimo,
    "nemotron": nemotron_h.save_nemotron_h,
    "nemotron, latent, groups, limits, biases": partial(nemotron_h.save_nemotron_h, latent=True, **NEMOTRON_TRAITS),
    "nemotron, listed, bfloat16": partial(
        nemotron_h.save_nemotron_h, layers_block_type=["mamba", "moe"], dtype="bfloat16"
    ),
    **{f"gemma4 {size}": partial(gemma4.save_gemma4, size=size) for size in gemma4.SIZES},
    "gemma4 e2b, text only": partial(gemma4.save_gemma4, size="e2b", multimodal=False),
    "gemma4 26b, text only, bfloat16": partial(gemma4.save_gemma4, size="26b", multimodal=False, dtype="bfloat16"),
    "gemma4 31b, untied, biases": partial(
        gemma4.save_gemma4, size="31b", tie_word_embeddings=False, attention_bias=True
    ),
}
RUN_IN_CI = ["qwen3 moe", "qwen3.5 moe", "mimo", "gemma4 e4b", "gemma4 26b", "gemma4 e2b, text only"]
RUN_IN_CI += ["nemotron, latent, groups, limits, biases"]


def check_logprobs(folder, atol=1e-4, **options):
    prompt = tiny.prompt(70)
    engine = jaxspec.Engine(folder, **{"chunk_tokens": 32, "depth": 4, **options})
    out = engine.generate(prompt, max_tokens=20, logprobs=3, prompt_logprobs=0)
    tiny.assert_matches_reference(folder, prompt, out, atol)
    expected = tiny.reference_logprobs(folder, prompt)[np.arange(69), prompt[1:]]
    actual = [entry[token] for entry, token in zip(out.prompt_logprobs[1:], prompt[1:], strict=True)]
    np.testing.assert_allclose(actual, expected, atol=atol)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(tmp_path, case, kernels):
    family, traits = CASES[case]
    check_logprobs(tiny.save(tiny.model(family, **traits), tmp_path, with_tokenizer=False), kernels=kernels)


@pytest.mark.parametrize("kernels", cases(["auto", "xla"], ["auto"]))
@pytest.mark.parametrize("case", cases(PUBLISHED, RUN_IN_CI))
def test_logprobs_match_transformers_from_the_published_checkpoint_layout(tmp_path, case, kernels):
    check_logprobs(PUBLISHED[case](tmp_path), kernels=kernels)


@pytest.mark.parametrize("chunk_tokens", cases([1, 3, 64, 100, 128], [100]))
def test_recurrent_layers_match_transformers_at_any_chunk_size(pair, chunk_tokens):
    check_logprobs(pair("mtp").target, chunk_tokens=chunk_tokens, draft=None)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_16_bit_weights_give_float32_results_on_a_cpu(tmp_path, stored, kernels):
    check_logprobs(tiny.save(tiny.model("qwen3").to(stored), tmp_path, with_tokenizer=False), kernels=kernels)


def test_dtype_rounds_the_weights(tmp_path, target):
    rounded = tiny.save(tiny.model().to(torch.bfloat16), tmp_path)
    prompt, options = tiny.prompt(9), {"max_tokens": 12, "logprobs": 1}
    tiny.assert_matches_reference(rounded, prompt, jaxspec.generate(target, prompt, dtype="bfloat16", **options))
    tiny.assert_matches_reference(rounded, prompt, jaxspec.generate(rounded, prompt, dtype="float32", **options))


@pytest.mark.parametrize(
    "fields",
    [
        {"rope_parameters": ..., "rope_theta": 1e6},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": LLAMA3 | SHORT_CONTEXT},
        {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": ..., "rope_scaling": {"type": "yarn", "factor": 4.0} | SHORT_CONTEXT},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 2, "truncate": False} | SHORT_CONTEXT},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 1.0} | SHORT_CONTEXT},
    ],
)
def test_rope_settings_match_transformers_and_survive_conversion(tmp_path, target, fields):
    folder = tiny.clone(target, tmp_path)
    tiny.edit_json(folder / "config.json", **fields)
    check_logprobs(folder, atol=2e-4)
    jaxspec.convert_checkpoint(folder, tmp_path / "out")
    assert_same_engine(folder, tmp_path / "out")
    assert not np.allclose(*(tiny.reference_logprobs(one, tiny.prompt(70)) for one in (folder, target)), atol=0.01)


@bfloat16_activations()
def test_bfloat16_activations_and_kv_cache_stay_close_to_the_reference(tmp_path):
    folder, prompt = tiny.save(tiny.model("qwen3").to(torch.bfloat16), tmp_path), tiny.prompt(40)
    engine = jaxspec.Engine(folder, folder, depth=4, kernels="pallas-interpret", chunk_tokens=32, max_batch=1)
    out = engine.generate(prompt, max_tokens=30, logprobs=0)
    assert engine.core.runner.state.cache[0].pages.dtype == "bfloat16"
    expected = tiny.reference_logprobs(folder, prompt + out.token_ids)[39:-1]
    np.testing.assert_allclose(out.logprobs, expected[np.arange(30), out.token_ids], atol=0.1)
    assert out.stats.acceptance[0] > 0.8


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["mtp", "assistant", "dflash", "eagle3", "mtp, nemotron"])
@bfloat16_activations()
def test_each_layer_type_and_drafter_works_with_bfloat16_activations(pair, name):
    """The test bounds the median error, because rounding may send a few tokens to other experts."""
    engine = pair(name).engine(kernels="pallas-interpret", dtype="bfloat16", chunk_tokens=32, max_batch=1)
    prompt = tiny.prompt(40)
    out = engine.generate(prompt, max_tokens=80, logprobs=0, temperature=3, seed=0)
    expected = tiny.reference_logprobs(pair(name).target, prompt + out.token_ids)[39:-1]
    assert np.median(np.abs(out.logprobs - expected[np.arange(len(expected)), out.token_ids])) < 0.05
    assert out.stats.accepted[0] > 0
