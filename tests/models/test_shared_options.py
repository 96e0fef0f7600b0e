"""Compares the options that all families share with transformers, on tiny random checkpoints."""

import numpy as np
import pytest
import torch

import jaxspec
from tests.conftest import cases
from tests.support import tiny
from tests.support.checkpoints import assert_same_engine
from tests.support.gpu_emulation import bfloat16_activations

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT_CONTEXT = {"original_max_position_embeddings": 32}


@pytest.mark.parametrize("chunk_tokens", cases([1, 3, 64, 100, 128], [100]))
def test_recurrent_layers_match_transformers_at_any_chunk_size(pair, chunk_tokens):
    tiny.check_logprobs(pair("mtp").target, chunk_tokens=chunk_tokens, draft=None)


@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_16_bit_weights_give_float32_results_on_a_cpu(tmp_path, stored, kernels):
    tiny.check_logprobs(tiny.save(tiny.model("qwen3").to(stored), tmp_path, with_tokenizer=False), kernels=kernels)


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
    tiny.check_logprobs(folder, atol=2e-4)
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
@pytest.mark.parametrize("name", ["mtp", "assistant", "dflash", "eagle3", "mtp, nemotron", "mtp, deepseek"])
@bfloat16_activations()
def test_each_layer_type_and_drafter_works_with_bfloat16_activations(pair, name):
    """The test bounds the median error, because rounding may send a few tokens to other experts."""
    engine = pair(name).engine(kernels="pallas-interpret", dtype="bfloat16", chunk_tokens=32, max_batch=1)
    prompt = tiny.prompt(40)
    out = engine.generate(prompt, max_tokens=80, logprobs=0, temperature=3, seed=0)
    expected = tiny.reference_logprobs(pair(name).target, prompt + out.token_ids)[39:-1]
    assert np.median(np.abs(out.logprobs - expected[np.arange(len(expected)), out.token_ids])) < 0.05
    assert out.stats.accepted[0] > 0
