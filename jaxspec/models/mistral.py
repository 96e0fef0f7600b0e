"""Mistral and Ministral: Llama with no biases, and by default with a sliding window in every layer."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder, attention_block


class ScaledAttention(SelfAttention):
    """Ministral 3's attention, whose queries grow with each multiple of the original context that lies before them."""

    def __init__(self, config: Any, attention: AttentionConfig, compute: Compute):
        super().__init__(config.hidden_size, attention, configs.norm(config, compute), compute)
        self.beta = config.rope_parameters["llama_4_scaling_beta"]
        self.original_context = config.rope_parameters["original_max_position_embeddings"]

    def attend(self, queries: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata) -> jax.Array:
        factors = 1 + self.beta * jnp.log1p(view.positions(queries.shape[1]) // self.original_context)
        return super().attend(queries * factors[..., None, None].astype(queries.dtype), kv_cache, view)


def attentions(config: Any, **traits: Any) -> list[AttentionConfig]:
    """Returns each layer's attention config."""
    return [configs.attention(config, kind, **traits) for kind in configs.layer_types(config, default=configs.SLIDING)]


def build(config: Any, compute: Compute) -> Decoder:
    configs.require_silu(config)
    hidden, norm = config.hidden_size, configs.norm(config, compute)

    def layer(attention: AttentionConfig) -> Block:
        if not config.rope_parameters.get("llama_4_scaling_beta"):
            return attention_block(config, attention, compute)
        mlp = GatedMLP(hidden, config.intermediate_size, compute)
        return Block(hidden, norm, ScaledAttention(config, attention, compute), mlp)

    return Decoder(config, [layer(attention) for attention in attentions(config)], compute)
