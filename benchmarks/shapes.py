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
TARGETS = {
    "Qwen3-0.6B": qwen3(28, 1024, 3072, 16, 8, 128, tie_word_embeddings=True),
    "Qwen3-8B": qwen3(36, 4096, 12288, 32, 8, 128),
    "Qwen3.5-27B": qwen3_5(64, 5120, 17408, 24, 4, 256, value_heads=48),
    "Qwen3.5-35B-A3B": qwen3_5_moe(40, 256),
    "MiMo-7B": sizes(36, 4096, 11008, 32, 8, 128, model_type="mimo", vocab_size=151680, num_nextn_predict_layers=1),
    "Gemma 4 E2B": gemma4(35, 1536, 6144, 8, 1, period=5, num_kv_shared_layers=20, use_double_wide_mlp=True),
    "Gemma 4 26B-A4B": gemma4(30, 2816, 2112, 16, 8, num_global_key_value_heads=2, **LARGE_GEMMA, **GEMMA_EXPERTS),
    "Nemotron 3.5 30B-A3B": nemotron_h(NEMOTRON_30B, 2688, 64, 128, 6, 1856, routed_scaling_factor=2.5),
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
    tensors = {name: np.zeros(1) for name in ("mtp.", "model.mtp_layers.")}
    if "markov_rank" in fields:  # DSpark stores its own embedding and LM head.
        tensors = {f"{name}.weight": np.zeros((fields["vocab_size"], 0)) for name in ("embed_tokens", "lm_head")}
    save_file(tensors, folder / "model.safetensors")
    return Source(folder, None, "model")
