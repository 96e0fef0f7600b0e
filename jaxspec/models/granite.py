"""Dense Granite 3 and 4: Llama with a multiplier on the embeddings, the scores, the branches and the logits."""

import dataclasses
from typing import Any

import jax

from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.rotary import NO_ROTATION
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, llama
from jaxspec.models.decoder import Decoder, scaled

MULTIPLIERS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"


class Layer(Block):
    def __init__(self, config: Any, attention: AttentionConfig, mlp: GatedMLP, compute: Compute):
        hidden, norm = config.hidden_size, configs.norm(config, compute)
        super().__init__(hidden, norm, SelfAttention(hidden, attention, norm, compute), mlp)
        self.multiplier = config.residual_multiplier

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        attended, cache, pending = self.mixer(self.input_layernorm(x), cache, view)
        x += scaled(attended, self.multiplier)
        return x + scaled(self.mlp(self.post_attention_layernorm(x)), self.multiplier), cache, pending


def build(config: Any, compute: Compute) -> Decoder:
    kinds = configs.layer_types(config, (configs.FULL,))
    return _decoder(config, _attention(config), [llama.mlp(config, compute) for _ in kinds], compute)


def build_hybrid(config: Any, compute: Compute) -> Decoder:
    """Builds a dense Granite 4, whose config is that of the hybrid models."""
    if config.num_local_experts or set(config.layer_types) - {"attention", configs.FULL}:
        raise CheckpointError("Only dense Granite is supported, with num_local_experts 0 and no Mamba layers.")
    attention = _attention(config)
    if config.position_embedding_type != "rope":
        attention = dataclasses.replace(attention, rotary=NO_ROTATION)
    mlps = [GatedMLP(config.hidden_size, config.shared_intermediate_size, compute) for _ in config.layer_types]
    return _decoder(config, attention, mlps, compute)


def _attention(config: Any) -> AttentionConfig:
    return llama.attention(config, configs.FULL, scale=config.attention_multiplier)


def _decoder(config: Any, attention: AttentionConfig, mlps: list[GatedMLP], compute: Compute) -> Decoder:
    configs.require_silu(config)
    for field in MULTIPLIERS:
        if not getattr(config, field) > 0:
            raise CheckpointError(f"{field} must be positive.")
    layers = [Layer(config, attention, mlp, compute) for mlp in mlps]
    scales = {"embedding_scale": config.embedding_multiplier, "logit_scale": 1 / config.logits_scaling}
    return Decoder(config, layers, compute, **scales)
