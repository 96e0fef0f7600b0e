"""Random SmolLM3, Mistral, Phi, Gemma 3, OLMo and Granite targets, with their configs written as published ones are."""

import functools

import numpy as np

from tests.oracles.checkpoints import changed, random_tensors, target_shapes, under_language_model, write
from tests.oracles.qwen import common_fields, split_experts
from tests.support import tiny

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
WINDOW = {"sliding_window": 8}


def text_fields(model_type, stem, **fields):
    own = {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"], "rope_theta": 2000.0}
    return changed(common_fields() | own | {"bos_token_id": None, "pad_token_id": None}, fields)


def save(folder, fields, gain_offset=0, rename=dict, **changes):
    fields = changed(fields, changes)
    return write(folder, fields, rename(random_tensors(target_shapes(fields), 0, gain_offset)))


def wrapped(folder, model_type, stem, text, tensors, newer_names=False, **fields):
    """Saves a text model inside a multimodal checkpoint."""
    tower = random_tensors({"vision_tower.ln_pre.weight": (16,), "multi_modal_projector.linear_1.weight": (8, 16)}, 0)
    if newer_names:
        tensors = under_language_model(tensors) | {f"model.{name}": tensor for name, tensor in tower.items()}
    else:
        tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()} | tower
    own = {"model_type": model_type, "architectures": [f"{stem}ForConditionalGeneration"]}
    return write(folder, own | {"text_config": changed(text, {"architectures": ...})} | fields, tensors)


def save_mistral3(folder, text, **options):
    return wrapped(folder, "mistral3", "Mistral3", text, random_tensors(target_shapes(text), 0), **options)


def save_gemma3(folder, **options):
    text = GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    text = changed(text, {"rope_theta": ..., "rope_local_base_freq": ...})
    return wrapped(folder, "gemma3", "Gemma3", text, random_tensors(target_shapes(text), 0, 1), **options)


def as_mixtral(tensors):
    names = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    return {
        functools.reduce(lambda name, pair: name.replace(*pair), names.items(), name): tensor
        for name, tensor in split_experts(tensors).items()
    }


def longrope(short_context, context, kind="longrope"):
    factors = {"short_factor": np.linspace(1, 2, 6).tolist(), "long_factor": np.linspace(1.5, 9, 6).tolist()}
    contexts = {"original_max_position_embeddings": short_context, "max_position_embeddings": context}
    return contexts | {"partial_rotary_factor": 0.75, "rope_scaling": {"type": kind, **factors}}


SMOLLM3 = text_fields("smollm3", "SmolLM3", no_rope_layer_interval=2)
MISTRAL = text_fields("mistral", "Mistral", attention_bias=..., **WINDOW)
MINISTRAL3 = text_fields("ministral3", "Ministral3", attention_bias=..., rope_theta=..., tie_word_embeddings=True)
MINISTRAL3["rope_parameters"] = YARN | {"rope_theta": 2e3, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3["rope_parameters"]["llama_4_scaling_beta"] = 0.4
MIXTRAL = text_fields("mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2, intermediate_size=32, **WINDOW)
PHI3 = text_fields("phi3", "Phi3", head_dim=..., hidden_size=64, **WINDOW)
GEMMA3 = text_fields("gemma3_text", "Gemma3", hidden_act=..., sliding_window_pattern=2, **WINDOW)
GEMMA3 |= {"query_pre_attn_scalar": 9, "rope_local_base_freq": 50}
OLMO2 = text_fields("olmo2", "Olmo2")
OLMO3 = text_fields("olmo3", "Olmo3", layer_types=[SLIDING, FULL], rope_theta=5e5, rope_scaling=YARN, **WINDOW)
SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6, "logits_scaling": 0.5}
GRANITE = text_fields("granite", "Granite", head_dim=..., tie_word_embeddings=True, vocab_size=tiny.VOCAB - 1, **SCALES)
GRANITE4 = text_fields("granitemoehybrid", "GraniteMoeHybrid", head_dim=..., layer_types=["attention"] * 2, **SCALES)
GRANITE4 |= {"num_local_experts": 0, "shared_intermediate_size": 64, "position_embedding_type": "rope"}
GRANITE4 |= {"mamba_n_heads": 4}
