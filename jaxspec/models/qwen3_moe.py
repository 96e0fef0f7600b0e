"""Qwen3-MoE: Qwen3 with experts in place of the MLP."""

from typing import Any

from jaxspec.layers.experts import Experts, SparseMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3
from jaxspec.models.decoder import Decoder, attention_block


def experts(config: Any, compute: Compute) -> Experts:
    sizes = config.hidden_size, config.moe_intermediate_size, config.num_experts, config.num_experts_per_tok
    return Experts(*sizes, compute)


def build(config: Any, compute: Compute) -> Decoder:
    def sparse_mlp(index: int) -> SparseMLP | None:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return None
        return SparseMLP(config.hidden_size, experts(config, compute), compute, renormalise=config.norm_topk_prob)

    attention = qwen3.attention(config, configs.SLIDING)  # If the config has a sliding window, every layer uses it.
    layers = [attention_block(config, attention, compute, sparse_mlp(i)) for i in range(config.num_hidden_layers)]
    return Decoder(config, layers, compute)
