"""Tests what is particular to gpt-oss."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec
from jaxspec.config import CacheConfig
from jaxspec.layers.kv_cache import AttentionMetadata
from tests.oracles.gpt_oss import save_gpt_oss
from tests.support import tiny


def test_padding_stays_zero_despite_the_biases(tmp_path):
    """The experts and the CPU kernels skip only rows of zeros."""
    graph, arrays = nnx.split(jaxspec.load(save_gpt_oss(tmp_path, num_hidden_layers=1), None).target)

    def run(arrays):
        target, zero = nnx.merge(graph, arrays), jnp.zeros(1, jnp.int32)
        view = AttentionMetadata(zero, zero[None] + 1, zero, zero + 3)
        return target(jnp.arange(5)[None], target.init_cache(CacheConfig(1, 1, 16, 16)), view)[0].hidden[0]

    np.testing.assert_array_equal(jax.jit(run)(arrays).any(axis=1), [1, 1, 1, 0, 0])


def test_the_stop_tokens_are_those_of_the_generation_config(tmp_path):
    """As published, config.json lists only <|return|>, and a call ends with another token."""
    folder = save_gpt_oss(tmp_path, eos_token_id=tiny.EOS)
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, 260])
    assert jaxspec.load(folder, None).defaults.eos_token_ids == (tiny.EOS, 260)
