"""Config fields that are particular to a family: each is applied, or else refused."""

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.models.deepseek_v3 import Mixture
from tests.oracles import common, deepseek
from tests.oracles.checkpoints import changed, write
from tests.support import tiny
from tests.support.families import ROWS

FEW_FACTORS = common.longrope(32, 128) | {"partial_rotary_factor": 0.5}
REFUSED = {
    "scoring_func 'softmax'": (deepseek.DEEPSEEK_V3, {"scoring_func": "softmax"}),
    "topk_method 'greedy'": (deepseek.DEEPSEEK_V3, {"topk_method": "greedy"}),
    "moe_layer_freq 2": (deepseek.DEEPSEEK_V3, {"moe_layer_freq": 2}),
    "n_group must split": (deepseek.GLM, {"n_group": 3}),
    "mlp_layer_types": (deepseek.GLM_FLASH, {"mlp_layer_types": ["sparse"]}),
    "attn_logit_softcapping 50": (common.GEMMA3, {"attn_logit_softcapping": 50.0}),
    "use_bidirectional_attention": (common.GEMMA3, {"use_bidirectional_attention": True}),
    "hidden_activation 'silu'": (common.GEMMA3, {"hidden_activation": "silu"}),
    "hidden_act 'gelu'": (common.OLMO2, {"hidden_act": "gelu"}),
    "Only dense Granite": (common.GRANITE4, {"layer_types": ["mamba", "attention"]}),
    "logits_scaling must be positive": (common.GRANITE, {"logits_scaling": 0.0}),
    "no_rope_layers must have an entry": (common.SMOLLM3, {"no_rope_layers": [1], "layer_types": [common.FULL] * 2}),
    "short_factor": (common.PHI3, FEW_FACTORS),
    "supported families are llama, smollm3, .*gpt_oss.*register_family": (common.PHI3, {"model_type": "phi3small"}),
}


def abstract_model(folder, fields, **changes):
    return open_model(Source(write(folder, changed(fields, changes), {}), None, "model")).abstract_model(SHAPES_ONLY)


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_family_does_not_implement_is_refused(tmp_path, assert_refused, message):
    assert_refused(write(tmp_path, changed(*REFUSED[message]), {}, with_tokenizer=False), message)


def test_olmo3s_sliding_layers_share_the_base_but_not_the_scaling(tmp_path):
    """transformers would leave their base at its default, so it cannot be the oracle."""
    sliding, full = (
        layer.mixer.config.rotary for layer in abstract_model(tmp_path, common.OLMO3, rope_theta=99).layers
    )
    assert (sliding.base, sliding.gain, full.base) == (99, 1, 99)
    assert sliding.frequencies[-1] == pytest.approx(4 * full.frequencies[-1])


def test_glm_flash_has_as_many_dense_layers_as_its_config_says(tmp_path):
    layers = abstract_model(tmp_path, deepseek.GLM_FLASH, num_hidden_layers=3, first_k_dense_replace=2).layers
    assert [isinstance(layer.mlp, Mixture) for layer in layers] == [False, False, True]


def test_a_layer_past_the_configs_count_is_not_taken_for_a_head(tmp_path, assert_refused):
    tiny.edit_json(deepseek.save(tmp_path, deepseek.GLM, steps=0) / "config.json", num_hidden_layers=1)
    assert_refused(tmp_path, r"holds model\.layers\.1\.")


def test_latent_attention_caches_only_the_latent(tmp_path):
    fields = deepseek.DEEPSEEK_V3
    cache = abstract_model(tmp_path, fields).init_cache(CacheConfig(4, 1, 64, 16))
    sizes = [pool[0].size for pool in jax.tree.leaves(cache)]
    assert sizes == [PAGE_SIZE * (fields["kv_lora_rank"] + fields["qk_rope_head_dim"])] * 2


def test_longrope_keeps_its_short_factors_unless_max_context_needs_the_long_ones(tmp_path):
    short, long = (jaxspec.load(ROWS["phi3"].save(tmp_path), tmp_path, max_context=size) for size in (None, 33))
    assert (short.target.max_context, long.target.max_context) == (32, tiny.CONTEXT)
    for models, factor in (short, 2), (long, 9):
        for model in models.target, models.drafter.model:
            np.testing.assert_allclose(
                model.layers[0].mixer.config.rotary.frequencies[-1], 2e3 ** (-5 / 6) / factor, 1e-5
            )
    with pytest.raises(jaxspec.JaxspecError, match=r"limit is 32.*pass max_context to jaxspec\.load"):
        jaxspec.Engine(short, max_context=33)
    with pytest.raises(jaxspec.JaxspecError, match=r"limit is 128\.$"):
        jaxspec.Engine(tmp_path, max_context=129)
    with pytest.raises(jaxspec.JaxspecError, match=r"raise max_context"):
        jaxspec.Engine(tmp_path).generate(tiny.prompt(40))
