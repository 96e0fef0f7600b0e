"""Qwen3-MoE: Qwen3 with experts in place of the MLP."""

from typing import Any

from jaxspec.layers.experts import Experts, SparseMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3
from jaxspec.models.decoder import Decoder, attention_block


def is_sparse(config: Any, index: int) -> bool:
    return (
        config.num_experts > 0 and index not in config.mlp_only_layers and not (index + 1) % config.decoder_sparse_step
    )


def mlp(config: Any, compute: Compute, shared_inner: int = 0) -> SparseMLP:
    hidden, renormalise = config.hidden_size, getattr(config, "norm_topk_prob", True)
    experts = Experts(hidden, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok, compute)
    return SparseMLP(hidden, experts, compute, renormalise=renormalise, shared_inner=shared_inner)


def build(config: Any, compute: Compute) -> Decoder:
    attention = qwen3.attention(config, configs.SLIDING)  # If the config has a sliding window, every layer uses it.
    mlps = [mlp(config, compute) if is_sparse(config, index) else None for index in range(config.num_hidden_layers)]
    return Decoder(config, [attention_block(config, attention, compute, one) for one in mlps], compute)
