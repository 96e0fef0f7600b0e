"""Qwen3-Next: Qwen3.5-MoE, with the gated delta layer's projection stored in another order."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.layers.block import Block, Mixer
from jaxspec.layers.gated_delta import GatedDelta, GatedDeltaConfig
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3_5, qwen3_moe
from jaxspec.models.decoder import Decoder


class GroupedDelta(GatedDelta):
    """Its projection gives [q, k, v, z] for each key head in turn, and then [b, a] for each.

    The outputs are reordered and the weights are not, so adapters, quantised files and saving need no special case.
    """

    def __init__(self, hidden: int, config: GatedDeltaConfig, compute: Compute):
        super().__init__(hidden, config, compute)
        heads, key_heads = config.heads // config.key_heads, compute.shards.segment(config.key_heads, "key heads")
        self.key_heads = key_heads.each
        self.sizes = (
            (config.key_dim, config.key_dim, heads * config.value_dim, heads * config.value_dim),
            (heads, heads),
        )
        self.in_proj = Linear(hidden, [key_heads._replace(size=sum(sizes)) for sizes in self.sizes], compute)

    def project(self, x: jax.Array) -> jax.Array:
        rows, parts = x.shape[:-1], []
        both = jnp.split(self.in_proj(x), [self.key_heads * sum(self.sizes[0])], axis=-1)
        for outputs, sizes in zip(both, self.sizes, strict=True):
            parts += jnp.split(outputs.reshape(*rows, self.key_heads, -1), np.cumsum(sizes[:-1]), axis=-1)
        return jnp.concatenate([part.reshape(*rows, -1) for part in parts], axis=-1)


def layer(config: Any, kind: str, compute: Compute, is_sparse: bool = True) -> Block:
    hidden = config.hidden_size
    mixer: Mixer
    if kind == qwen3_5.RECURRENT:
        mixer = GroupedDelta(hidden, qwen3_5.delta_config(config), compute)
    else:
        mixer = qwen3_5.attention(config, compute)
    shared = config.shared_expert_intermediate_size
    mlp = qwen3_moe.mlp(config, compute, shared) if is_sparse else GatedMLP(hidden, config.intermediate_size, compute)
    return Block(hidden, qwen3_5.norm(config, compute), mixer, mlp)


def build(config: Any, compute: Compute) -> Decoder:
    configs.require_silu(config)
    kinds = configs.layer_types(config, (configs.FULL, qwen3_5.RECURRENT))
    layers = [layer(config, kind, compute, qwen3_moe.is_sparse(config, index)) for index, kind in enumerate(kinds)]
    return Decoder(config, layers, compute, qwen3_5.norm(config, compute))
