"""gpt-oss targets, in both published layouts."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.oracles.checkpoints import changed, random_tensors, target_shapes, write
from tests.support import tiny

STACKS = "experts.gate_up_proj", "experts.down_proj"


def save_gpt_oss(folder, mxfp4=False, seed=0, **changes):
    """Saves a random gpt-oss target. For one seed, both layouts hold the same weights, if their sizes allow MXFP4."""
    depth = changes.get("num_hidden_layers", len(changes.get("layer_types", range(2))))
    fields = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "eos_token_id": None,
        "head_dim": 16,
        "hidden_act": "silu",
        "hidden_size": 64,
        "intermediate_size": 96,  # The second of two shards is half padding.
        "layer_types": ["full_attention" if index % 2 else "sliding_attention" for index in range(depth)],
        "max_position_embeddings": tiny.CONTEXT,
        "num_attention_heads": 4,
        "num_experts_per_tok": 2,
        "num_hidden_layers": depth,
        "num_key_value_heads": 2,
        "num_local_experts": 6,
        "rms_norm_eps": 1e-5,
        "rope_scaling": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 4.0,
            "original_max_position_embeddings": tiny.CONTEXT // 4,
            "rope_type": "yarn",
            "truncate": False,
        },
        "rope_theta": 2000,
        "sliding_window": 12,
        "swiglu_limit": 1.5,  # About one in ten of the experts' products is clamped.
        "tie_word_embeddings": False,
        "torch_dtype": changes.pop("dtype", "float32"),
        "vocab_size": tiny.VOCAB,
    }
    if mxfp4:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        fields["quantization_config"] = {"modules_to_not_convert": kept, "quant_method": "mxfp4"}
    fields = changed(fields, changes)
    tensors, generator = random_tensors(target_shapes(fields), seed), torch.Generator().manual_seed(seed)
    for name in [name for name in tensors if name.endswith("sinks")]:
        tensors[name] = 1 + torch.randn(tensors[name].shape, generator=generator)
    for name in [name for name in tensors if name.endswith(STACKS)]:
        experts, inputs, outputs = tensors[name].shape
        if not mxfp4 and inputs % 32:
            continue
        groups = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*groups, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, groups, generator=generator, dtype=torch.uint8)
        if mxfp4:
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        else:
            tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return write(folder, fields, tensors)
