"""EAGLE-3: a head that reads the hidden states of several target layers, and often has a reduced vocabulary."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.drafters.shifted import Shifted
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.attention import SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute, replace
from jaxspec.models import configs
from jaxspec.models.base import Features
from jaxspec.models.decoder import attention_block


@dataclasses.dataclass(frozen=True)
class Eagle3Config:
    layers: Any  # This is the transformers config of the draft layers.
    taps: tuple[int, ...]
    target_hidden: int
    norm_before_residual: bool  # If true, the residual stream starts from the normalised hidden state.
    norm_before_fc: bool  # If true, the tapped hidden states are concatenated and then normalised.
    fc_norm: bool  # If true, each tapped hidden state has its own norm.
    norm_output: bool  # If true, the hidden state is normalised before it is fed back for the next draft.
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool


class Eagle3(Shifted):
    def __init__(self, config: Eagle3Config, vocabulary: Vocabulary, compute: Compute):
        hidden, norm = config.layers.hidden_size, configs.norm(config.layers, compute)
        super().__init__(hidden, vocabulary, compute)
        self.taps, self.norm_before_residual = config.taps, config.norm_before_residual
        self.norm_output = config.norm_output
        tapped = len(config.taps) * config.target_hidden
        self.input_norm = norm(tapped) if config.norm_before_fc else None
        self.fc_norm = nnx.List([norm(config.target_hidden) for _ in config.taps if config.fc_norm])
        self.fc, self.hidden_norm, self.norm = Linear(tapped, hidden, compute), norm(hidden), norm(hidden)

        def layer(kind: str) -> Block:
            biases = {"qkv_bias": config.qkv_bias, "output_bias": config.output_bias}
            attention = configs.attention(config.layers, kind, qk_norm=config.qk_norm, **biases)
            mlp = GatedMLP(hidden, config.layers.intermediate_size, compute, bias=config.mlp_bias)
            return attention_block(config.layers, attention, compute, mlp)

        first: Any
        first, *rest = [layer(kind) for kind in configs.layer_types(config.layers)]
        # The first layer's attention takes the embedding and the hidden state concatenated, so it is twice as wide.
        wide = SelfAttention(hidden, first.mixer.config, norm, compute, inputs=2 * hidden)
        self.layers: Any = nnx.List([replace(first, mixer=wide), *rest])

    def init_caches(self, layout: CacheConfig) -> list[list[PagedKVCache]]:
        return [[layer.mixer.init_cache(layout) for layer in self.layers]]

    def from_target(self, features: Features) -> jax.Array:
        taps = [norm(tap) for norm, tap in zip(self.fc_norm, features.taps, strict=False)] or features.taps
        joined = jnp.concatenate(taps, axis=-1)
        return self.fc(joined if self.input_norm is None else self.input_norm(joined))

    def forward(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: list[PagedKVCache], view: AttentionMetadata
    ) -> tuple[jax.Array, list[PagedKVCache]]:
        first, normed, caches = self.layers[0], self.hidden_norm(states), list(cache)
        joined = jnp.concatenate([first.input_layernorm(embeddings), normed], axis=-1)
        x, caches[0], _ = first.add_branches(normed if self.norm_before_residual else states, joined, caches[0], view)
        for index in range(1, len(caches)):
            x, caches[index], _ = self.layers[index](x, caches[index], view)
        return self.norm(x) if self.norm_output else x, caches

    def to_head(self, outputs: jax.Array) -> jax.Array:
        return outputs if self.norm_output else self.norm(outputs)
