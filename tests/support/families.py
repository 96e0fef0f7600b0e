"""The table of model families. Each row saves a tiny random checkpoint in a published layout."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.oracles import common, deepseek, gemma4, nemotron_h, qwen
from tests.oracles.common import FULL, SLIDING
from tests.oracles.gpt_oss import save_gpt_oss
from tests.support import tiny


class Row(NamedTuple):
    save: Callable
    head_logits: Callable | None = None  # This is the oracle of the checkpoint's own MTP head.
    options: dict = {}  # noqa: RUF012 - These are for `Engine` and `load`.
    is_quantised: bool = False


def stock(family, **fields):
    return Row(lambda folder: tiny.save(tiny.model(family, **fields), folder))


def plain(fields, **changes):
    return Row(partial(common.save, fields=fields, **changes))


def with_head(fields, **changes):
    return Row(partial(deepseek.save, fields=fields, **changes), deepseek.mtp_logits)


WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
NEMOTRON_TRAITS = {"n_group": 4, "topk_group": 2, "norm_topk_prob": False, "time_step_limit": [0.3, 0.9]}
NEMOTRON_TRAITS |= {"use_bias": True, "mlp_bias": True, "use_conv_bias": False}
LONG = {"max_context": tiny.CONTEXT}

# Each of these goes through every check in tests/models/test_families.py.
FAMILIES = {
    "llama": stock("llama", tie_word_embeddings=True, attention_bias=True),
    "qwen2": stock("qwen2", **WINDOW),
    "qwen3": stock("qwen3", **WINDOW),
    "qwen3 moe": Row(qwen.save_qwen3_moe),
    "qwen3.5": Row(qwen.save_qwen3_5, qwen.mtp_logits),
    "qwen3.5 moe": Row(partial(qwen.save_qwen3_5, moe=True), qwen.mtp_logits),
    "qwen3-next": Row(qwen.save_qwen3_next, qwen.mtp_logits),
    "mimo": Row(qwen.save_mimo, qwen.mtp_logits),
    "nemotron": Row(partial(nemotron_h.save_nemotron_h, mamba_num_heads=4), nemotron_h.head_logits),
    "gemma3": Row(common.save_gemma3),
    "gemma4 e2b": Row(partial(gemma4.save_gemma4, size="e2b")),
    "gemma4 26b": Row(partial(gemma4.save_gemma4, size="26b")),
    "smollm3": plain(common.SMOLLM3),
    "mistral": plain(common.MISTRAL),
    "ministral3": Row(partial(common.save_mistral3, text=common.MINISTRAL3)),
    "mixtral": plain(common.MIXTRAL, rename=common.as_mixtral),
    "phi3": plain(common.PHI3, **common.longrope(32, tiny.CONTEXT))._replace(options=LONG),
    "olmo3": plain(common.OLMO3),
    "granite": plain(common.GRANITE),
    "gpt-oss": Row(save_gpt_oss),
    "gpt-oss, mxfp4": Row(partial(save_gpt_oss, mxfp4=True), is_quantised=True),
    "deepseek-v3": with_head(deepseek.DEEPSEEK_V3, copies=True),
    "olmo2": plain(common.OLMO2),
    "granite 4": plain(common.GRANITE4),
    "kimi k2": Row(partial(deepseek.save, fields=deepseek.KIMI_K2, steps=0)),
    "glm-4.5": with_head(deepseek.GLM),
    "glm-4.7-flash": with_head(deepseek.GLM_FLASH),
}
# These differ from one of the above in their config or their tensor names, so only their logits are compared.
VARIANTS = {
    "llama, no grouping": stock("llama", num_key_value_heads=4, head_dim=12),
    "llama, MLP biases": stock("llama", attention_bias=True, mlp_bias=True, rms_norm_eps=1e-2),
    "qwen3, tied, biases": stock("qwen3", tie_word_embeddings=True, attention_bias=True),
    "qwen3 moe, fused, a dense layer": Row(partial(qwen.save_qwen3_moe, fused=True, mlp_only_layers=[0])),
    "qwen3 moe, unnormalised routing, window": Row(
        partial(qwen.save_qwen3_moe, norm_topk_prob=False, decoder_sparse_step=2, **WINDOW)
    ),
    "qwen3.5, text only, tied": Row(partial(qwen.save_qwen3_5, multimodal=False, tie_word_embeddings=True)),
    "qwen3.5, biases, bfloat16": Row(partial(qwen.save_qwen3_5, attention_bias=True, dtype="bfloat16")),
    "qwen3-next, a dense layer, unnormalised routing": Row(
        partial(qwen.save_qwen3_next, mlp_only_layers=[0], norm_topk_prob=False)
    ),
    "nemotron, latent, groups, limits, biases": Row(
        partial(nemotron_h.save_nemotron_h, latent=True, **NEMOTRON_TRAITS)
    ),
    "nemotron, listed, bfloat16": Row(
        partial(nemotron_h.save_nemotron_h, layers_block_type=["mamba", "moe"], dtype="bfloat16")
    ),
    "gemma3, text only, capped": plain(common.GEMMA3, gain_offset=1, final_logit_softcapping=2.0),
    "gemma3, newer names": Row(partial(common.save_gemma3, newer_names=True)),
    "gemma4 e4b": Row(partial(gemma4.save_gemma4, size="e4b")),
    "gemma4 31b": Row(partial(gemma4.save_gemma4, size="31b")),
    "gemma4 e2b, text only": Row(partial(gemma4.save_gemma4, size="e2b", multimodal=False)),
    "gemma4 26b, text only, bfloat16": Row(partial(gemma4.save_gemma4, size="26b", multimodal=False, dtype="bfloat16")),
    "gemma4 31b, untied, biases": Row(
        partial(gemma4.save_gemma4, size="31b", tie_word_embeddings=False, attention_bias=True)
    ),
    "smollm3, window": plain(common.SMOLLM3, no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=8),
    "mistral, no window": plain(common.MISTRAL, sliding_window=None),
    "mistral, layer types": plain(common.MISTRAL, layer_types=[FULL, SLIDING]),
    "ministral": plain(common.MISTRAL, model_type="ministral", layer_types=[FULL, SLIDING]),
    "mistral3, its own head": Row(partial(common.save_mistral3, text=common.MISTRAL)),
    "mixtral, fused": plain(common.MIXTRAL),
    "phi3, short factors, tied": plain(common.PHI3, tie_word_embeddings=True, **common.longrope(tiny.CONTEXT, 4096)),
    "phi3, su": plain(common.PHI3, **common.longrope(32, tiny.CONTEXT, "su"))._replace(options=LONG),
    "phi3, yarn": plain(common.PHI3, **common.longrope(32, tiny.CONTEXT, "yarn"))._replace(options=LONG),
    "phi4": plain(common.PHI3, sliding_window=None),
    "granite, biases": plain(common.GRANITE, attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    "granite 4, no RoPE": plain(common.GRANITE4, position_embedding_type="nope"),
    "deepseek-v3, two steps, no query rank, halves, biases": with_head(
        deepseek.DEEPSEEK_V3, steps=2, q_lora_rank=None, rope_interleave=False, attention_bias=True, n_shared_experts=2
    ),
    "kimi k2.5": Row(deepseek.save_kimi_k25),
    "glm-4.5-air, bfloat16": with_head(deepseek.GLM, use_qk_norm=False, norm_topk_prob=False, dtype="bfloat16"),
}
ROWS = FAMILIES | VARIANTS
