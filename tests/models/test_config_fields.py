"""Config fields that are particular to a family: each is applied, or else refused."""

import base64
import json

import jax
import numpy as np
import pytest
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, pre_tokenizers
from tokenizers.models import BPE

import jaxspec
from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.layers.weights import SHAPES_ONLY
from jaxspec.models.deepseek_v3 import Mixture
from tests.oracles import common, deepseek
from tests.oracles.checkpoints import changed, read_tensors, write
from tests.support import tiny
from tests.support.families import ROWS
from tests.support.gpu_emulation import bfloat16_activations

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
    "text model is a 'granite'": ({"model_type": "mistral3"}, {"text_config": common.GRANITE}),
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


def test_a_bundled_self_draft_takes_the_targets_longrope_factors(tmp_path):
    out = jaxspec.convert_checkpoint(ROWS["phi3"].save(tmp_path / "phi"), tmp_path / "out", "self").out
    models = jaxspec.load(out, max_context=33)
    assert models.drafter.model.layers[0].mixer.config == models.target.layers[0].mixer.config


def test_gemma3_is_refused_with_float16_activations(tmp_path):
    folder = common.save(tmp_path, common.GEMMA3, dtype="float16")
    with bfloat16_activations(), pytest.raises(jaxspec.JaxspecError, match="overflow in float16"):
        jaxspec.load(folder, None, kernels="pallas-interpret")


def test_glms_head_is_found_in_a_file_that_the_index_omits(tmp_path):
    tensors = read_tensors(deepseek.save(tmp_path, deepseek.GLM))
    head = {name: tensors.pop(name).clone() for name in [*tensors] if name.startswith("model.layers.2.")}
    save_file(head, tmp_path / "mtp.safetensors")
    tiny.edit_tensors(tmp_path, lambda stored: [stored.pop(name) for name in head])
    index = {"weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert jaxspec.load(tmp_path).draft == "mtp"


@pytest.mark.parametrize("name", ["kimi k2", "kimi k2.5"])
def test_kimi_reads_a_tokenizer_json_in_place_of_its_own_code(tmp_path, name):
    own_class = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["kimi.TikTokenTokenizer", None]},
    }
    tiny.edit_json(ROWS[name].save(tmp_path) / "tokenizer_config.json", **own_class)
    assert open_model(Source(tmp_path, None, "model")).tokenizer.encode("Hi é") == tiny.tokenizer().encode("Hi é")


def test_a_family_without_biases_accepts_only_stored_zeros(tmp_path, assert_refused):
    folder, name = ROWS["mistral"].save(tmp_path / "model"), "model.layers.0.self_attn.k_proj.bias"
    zeros = read_tensors(folder)[name.replace("bias", "weight")][:, 0] * 0
    tiny.edit_tensors(folder, lambda stored: stored.update({name: zeros + 1}))
    assert_refused(folder, f"holds {name}")
    tiny.edit_tensors(folder, lambda stored: stored.update({name: zeros}))
    assert jaxspec.convert_checkpoint(folder, tmp_path / "out").skipped == {name: "a bias of zeros"}


def test_mistrals_tokenizer_gets_the_right_regex(tmp_path):
    """Tekken splits a word where a capital follows a small letter. The regex in some published files does not."""
    core = Tokenizer(BPE({f"t{index}": index for index in range(2**17)}, []))
    wrong = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([wrong, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.save(str(write(tmp_path, common.MISTRAL | {"vocab_size": 2**17}, {}) / "tokenizer.json"))
    splitter = open_model(Source(tmp_path, None, "model")).tokenizer.backend_tokenizer.pre_tokenizer
    assert [piece for piece, _ in splitter.pre_tokenize_str("oneTwo")] == ["one", "Two"]


def test_a_tekken_file_alone_gives_bos_and_eos(tmp_path):
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 259, "default_num_special_tokens": 3}
    tekken = {
        "config": sizes | {"pattern": r"\S+|\s+", "version": "v11"},
        "vocab": [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)],
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>"])],
    }
    (write(tmp_path, common.MISTRAL, {}, with_tokenizer=False) / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = open_model(Source(tmp_path, None, "model")).tokenizer
    assert (tokenizer.encode("a"), tokenizer.eos_token_id) == ([1, 3 + ord("a")], 2)
