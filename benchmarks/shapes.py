"""The configs of published models, for building them at full size without their weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import find_format
from jaxspec.convert.drafters.pairing import Pairing
from jaxspec.convert.files.source import Source
from jaxspec.convert.names import Plan
from jaxspec.layers.weights import Compute

Fields = dict[str, Any]
SLIDING, FULL = "sliding_attention", "full_attention"


def sizes(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, head_dim: int, **more: Any) -> Fields:
    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return dict(zip(names, (layers, hidden, inner, heads, kv_heads), strict=True), head_dim=head_dim, **more)


def qwen3(*shape: int, **more: Any) -> Fields:
    shared = {"model_type": "qwen3", "vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6}
    return shared | sizes(*shape, **more)


def qwen3_5(*shape: int, value_heads: int, family: str = "qwen3_5", **more: Any) -> Fields:
    text = {"vocab_size": 248320, "max_position_embeddings": 262144, "rope_theta": 1e7, "mtp_num_hidden_layers": 1}
    return {"model_type": family, "text_config": text | sizes(*shape, linear_num_value_heads=value_heads, **more)}


def qwen3_5_moe(layers: int, experts: int) -> Fields:
    mixture = {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
    return qwen3_5(layers, 2048, 0, 16, 2, 256, value_heads=32, family="qwen3_5_moe", num_experts=experts, **mixture)


def gemma4(layers: int, *shape: int, period: int, family: str = "gemma4", **more: Any) -> Fields:
    kinds = [SLIDING if (index + 1) % period else FULL for index in range(layers)]
    text = {"model_type": "gemma4_text", "layer_types": kinds, "final_logit_softcapping": 30.0}
    return {"model_type": family, "text_config": text | sizes(layers, *shape, 256, **more)}


def nemotron_h(pattern: str, hidden: int, mamba_heads: int, experts: int, top: int, inner: int, **more: Any) -> Fields:
    mixture = {"n_routed_experts": experts, "num_experts_per_tok": top, "moe_intermediate_size": inner}
    own = {"model_type": "nemotron_h", "hybrid_override_pattern": pattern, "mamba_num_heads": mamba_heads}
    own |= {"moe_shared_expert_intermediate_size": 2 * inner, "max_position_embeddings": 262144}
    return own | mixture | sizes(len(pattern), hidden, inner, 32, 2, 128, num_nextn_predict_layers=1, **more)


def model(model_type: str, vocab_size: int, context: int, base: float, *shape: int, **more: Any) -> Fields:
    own = {"model_type": model_type, "vocab_size": vocab_size, "max_position_embeddings": context, "rope_theta": base}
    return own | sizes(*shape, **more)


def yarn(factor: float, original: int, **more: Any) -> Fields:
    return {
        "rope_scaling": {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original} | more
    }


def longrope(pairs: int) -> Fields:
    """The published factors are left out, because they change no shape."""
    factors = {"type": "longrope", "short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}
    return {"rope_scaling": factors, "original_max_position_embeddings": 4096, "sliding_window": 262144}


def routed(count: int, top: int, inner: int, dense: int, scale: float, groups: tuple[int, int] = (1, 1)) -> Fields:
    own = {"n_routed_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": inner}
    return own | {
        "first_k_dense_replace": dense,
        "routed_scaling_factor": scale,
        "n_group": groups[0],
        "topk_group": groups[1],
    }


def latent(query_rank: int, nope_dim: int, value_dim: int) -> Fields:
    return {"q_lora_rank": query_rank, "kv_lora_rank": 512, "qk_nope_head_dim": nope_dim, "v_head_dim": value_dim}


def gpt_oss(layers: int, experts: int) -> Fields:
    own = {"num_local_experts": experts, "num_experts_per_tok": 4, "sliding_window": 128}
    return model(
        "gpt_oss", 201088, 131072, 1.5e5, layers, 2880, 2880, 64, 8, 64, **own, **yarn(32.0, 4096, truncate=False)
    )


def dflash(fields: Fields, mask: int, taps: list[int]) -> Fields:
    settings = {"mask_token_id": mask, "target_layer_ids": taps}
    return fields | {"architectures": ["DFlashDraftModel"], "block_size": 16, "dflash_config": settings}


def dspark(fields: Fields, mask: int, taps: list[int]) -> Fields:
    own = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "mask_token_id": mask, "target_layer_ids": taps}
    own |= {"markov_rank": 256, "markov_head_type": "vanilla"}
    return fields | own | {"enable_confidence_head": True, "confidence_head_with_markov": True}


def dflash2(fields: Fields, mask: int, taps: list[int]) -> Fields:
    settings = {"block_size": 8, "mask_token_id": mask, "target_layer_ids": taps}
    settings |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
    window = {"layer_types": [SLIDING] * fields["num_hidden_layers"], "sliding_window": 2048, "is_causal": False}
    return fields | window | {"architectures": ["DFlash2DraftModel"], "dflash_config": settings}


def eagle3(fields: Fields) -> Fields:
    own = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "draft_vocab_size": 32000}
    return fields | own | {"num_hidden_layers": 1}


NO_EMBEDDINGS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
LARGE_GEMMA = {"period": 6, "sliding_window": 1024, "attention_k_eq_v": True, **NO_EMBEDDINGS}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
NEMOTRON_30B = "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME"
MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
DEVSTRAL = model("ministral3", 131072, 393216, 1e8, 40, 5120, 32768, 32, 8, 128)
DEVSTRAL |= yarn(48.0, 8192, llama_4_scaling_beta=0.1, **MSCALES)
PHI_4_MINI = {"partial_rotary_factor": 0.75, "tie_word_embeddings": True}
GEMMA_3_27B = {"query_pre_attn_scalar": 168, "sliding_window": 1024, "rope_scaling": {"type": "linear", "factor": 8.0}}
GRANITE_8B = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 128, "residual_multiplier": 0.22}
GRANITE_8B |= {"logits_scaling": 16.0, "tie_word_embeddings": True}
TARGETS = {
    "Qwen3-0.6B": qwen3(28, 1024, 3072, 16, 8, 128, tie_word_embeddings=True),
    "Qwen3-8B": qwen3(36, 4096, 12288, 32, 8, 128),
    "Qwen3.5-27B": qwen3_5(64, 5120, 17408, 24, 4, 256, value_heads=48),
    "Qwen3.5-35B-A3B": qwen3_5_moe(40, 256),
    "MiMo-7B": sizes(36, 4096, 11008, 32, 8, 128, model_type="mimo", vocab_size=151680, num_nextn_predict_layers=1),
    "Gemma 4 E2B": gemma4(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "Gemma 4 26B-A4B": gemma4(30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **LARGE_GEMMA, **GEMMA_EXPERTS),
    "Nemotron 3.5 30B-A3B": nemotron_h(NEMOTRON_30B, 2688, 64, 128, 6, 1856, routed_scaling_factor=2.5),
    "SmolLM3-3B": model("smollm3", 128256, 65536, 5e6, 36, 2048, 11008, 16, 4, 128),
    "Mistral-7B": model("mistral", 32000, 32768, 1e4, 32, 4096, 14336, 32, 8, 128),
    "Devstral Small 2": {"model_type": "mistral3", "text_config": DEVSTRAL, "tie_word_embeddings": False},
    "Mixtral-8x7B": model("mixtral", 32000, 32768, 1e6, 32, 4096, 14336, 32, 8, 128),
    "Phi-3-mini-128k": model("phi3", 32064, 131072, 1e4, 32, 3072, 8192, 32, 32, 96) | longrope(48),
    "Phi-4-mini": model("phi3", 200064, 131072, 1e4, 32, 3072, 8192, 24, 8, 128, **PHI_4_MINI) | longrope(48),
    "Phi-4": model("phi3", 100352, 16384, 2.5e5, 40, 5120, 17920, 40, 10, 128),
    "Gemma 3 1B": model("gemma3_text", 262144, 32768, 1e6, 26, 1152, 6912, 4, 1, 256, sliding_window=512),
    "Gemma 3 27B": {"model_type": "gemma3", "text_config": sizes(62, 5376, 21504, 32, 16, 128, **GEMMA_3_27B)},
    "OLMo 3.1 32B": model("olmo3", 100278, 65536, 5e5, 64, 5120, 27648, 40, 8, 128) | yarn(8.0, 8192),
    "Granite 3.3 8B": model("granite", 49159, 131072, 1e7, 40, 4096, 12800, 32, 8, 128) | GRANITE_8B,
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "Qwen3-Next-80B-A3B": model("qwen3_next", 151936, 262144, 1e7, 48, 2048, 5120, 16, 2, 256),
    "GLM-4.5-Air": model("glm4_moe", 151552, 131072, 1e6, 46, 4096, 10944, 96, 8, 128, attention_bias=True)
    | routed(128, 8, 1408, 1, 1.0),
    "GLM-4.7-Flash": model("glm4_moe_lite", 154880, 202752, 1e6, 47, 2048, 10240, 20, 20, 64)
    | routed(64, 4, 1536, 1, 1.8)
    | latent(768, 192, 256),
    "DeepSeek-V3": model("deepseek_v3", 129280, 163840, 1e4, 61, 7168, 18432, 128, 128, 64)
    | routed(256, 8, 2048, 3, 2.5, groups=(8, 4))
    | latent(1536, 128, 128)
    | yarn(40.0, 4096, **MSCALES),
    "Kimi K2": model("kimi_k2", 163840, 131072, 5e4, 61, 7168, 18432, 64, 64, 64)
    | routed(384, 8, 2048, 1, 2.827)
    | latent(1536, 128, 128)
    | yarn(32.0, 4096, beta_fast=1.0, **MSCALES),
}
ASSISTANT = gemma4(
    4, 256, 2048, 4, 1, period=4, family="gemma4_assistant", final_logit_softcapping=None, **NO_EMBEDDINGS
)
DRAFTS = {
    "Qwen3-8B DFlash": dflash(qwen3(5, 4096, 12288, 32, 8, 128), 151669, [1, 9, 17, 25, 33]),
    "Qwen3-8B DSpark": dspark(qwen3(5, 4096, 12288, 32, 8, 128), 151669, [1, 9, 17, 25, 33]),
    "Qwen3-8B EAGLE-3": eagle3(TARGETS["Qwen3-8B"]),
    "Qwen3.5-27B DFlash": dflash(qwen3(5, 5120, 17408, 32, 8, 128, vocab_size=248320), 248070, [1, 16, 31, 46, 61]),
    # This is the draft for Qwen3.8-27B, whose width, depth and vocabulary are those of Qwen3.5-27B.
    "Qwen3.5-27B DFlash 2": dflash2(qwen3(5, 5120, 17408, 32, 8, 128, vocab_size=248320), 248070, [5, 19, 33, 47, 61]),
    "Gemma 4 E2B assistant": ASSISTANT | {"backbone_hidden_size": 1536, "use_ordered_embeddings": True},
}


def plans(target: Fields, draft: Fields | str | None, compute: Compute) -> tuple[Plan, Plan | None]:
    """Returns the loader's plans for a target and its drafter, with abstract weights. `draft` is a config or "mtp"."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(_weightless(Path(folder, "target"), target))
        if not isinstance(draft, dict):
            return checkpoint.plan(compute), checkpoint.plan_head(compute) if draft else None
        source = _weightless(Path(folder, "draft"), draft)
        return checkpoint.plan(compute), find_format(source).plan(Pairing(source, checkpoint), compute)


def _weightless(folder: Path, fields: Fields) -> Source:
    """Writes a checkpoint that has no weights, only the tensor names from which optional parts are detected."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    after_last = f"model.layers.{fields.get('num_hidden_layers')}.eh_proj.weight"
    tensors = {name: np.zeros(1) for name in ("mtp.", "model.mtp_layers.", after_last)}
    if "markov_rank" in fields:  # DSpark stores its own embedding and LM head.
        tensors = {f"{name}.weight": np.zeros((fields["vocab_size"], 0)) for name in ("embed_tokens", "lm_head")}
    save_file(tensors, folder / "model.safetensors")
    return Source(folder, None, "model")
