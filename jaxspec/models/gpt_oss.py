"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import Segment
from jaxspec.layers.attention import SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.experts import Experts
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute, abstract_weight, split_of
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder

SWIGLU_ALPHA = 1.702  # Older releases of transformers have no config field for this.
# A shard holds a multiple of this many units, so that it has whole MXFP4 groups and whole blocks for the GPU kernel.
SHARD_MULTIPLE = 64


class ClampedExperts(Experts):
    """The outputs of `up_proj` alternate between the gate and the up projection, as they are stored."""

    def __init__(self, config: Any, compute: Compute):
        hidden, inner, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        super().__init__(hidden, inner, count, config.num_experts_per_tok, compute)
        self.inner, self.limit, self.alpha = inner, config.swiglu_limit, getattr(config, "swiglu_alpha", SWIGLU_ALPHA)
        self.up_proj_bias = nnx.Param(abstract_weight(count, 2 * inner), split=split_of(self.up_proj))
        self.down_proj_bias = nnx.Param(abstract_weight(count, hidden))

    def _segments(self, inner: int) -> tuple[list[Segment], Segment]:
        """The last shards are padded, since the published 2880 units are 45 times 64."""
        shards = self.shards.count
        each = -(-inner // (shards * SHARD_MULTIPLE)) * SHARD_MULTIPLE if shards > 1 else inner
        return [Segment(shards * each, 2, each)], Segment(shards * each, 1, each)

    def _activate(self, up: jax.Array, experts: jax.Array) -> jax.Array:
        pairs = (up + self.up_proj_bias[...][experts]).reshape(len(up), -1, 2)
        gate, linear = jnp.minimum(pairs[..., 0], self.limit), jnp.clip(pairs[..., 1], -self.limit, self.limit)
        units = self.shards.index * gate.shape[1] + jnp.arange(gate.shape[1])
        return jnp.where(units < self.inner, (linear + 1) * gate * jax.nn.sigmoid(self.alpha * gate), 0)

    def _project_down(self, inner: jax.Array, experts: jax.Array, hidden: int) -> jax.Array:
        """The shards' terms are summed, so only the first has the bias."""
        has_bias = (experts[:, None] >= 0) & (self.shards.index == 0)
        return super()._project_down(inner, experts, hidden) + jnp.where(has_bias, self.down_proj_bias[...][experts], 0)


class MLP(nnx.Module):
    def __init__(self, config: Any, compute: Compute):
        self.router = Linear(config.hidden_size, config.num_local_experts, compute, bias=True, is_sensitive=True)
        self.experts = ClampedExperts(config, compute)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.experts(x, self.experts.route(self.router(x)))


class Layer(Block):
    def add_branches(
        self, x: jax.Array, mixer_input: jax.Array, cache: Any, view: AttentionMetadata
    ) -> tuple[jax.Array, Any, Any]:
        mixed, cache, pending = self.mixer(mixer_input, cache, view)
        x = view.zero_padding(x + mixed)  # Attention's bias would otherwise send the padding to experts.
        return x + self.mlp(self.post_attention_layernorm(x)), cache, pending


def layer(config: Any, kind: str, compute: Compute) -> Layer:
    """The config's `hidden_act` is not read, because it has no effect in transformers either."""
    hidden, norm, bias = config.hidden_size, configs.norm(config, compute), config.attention_bias
    attention = configs.attention(config, kind, qkv_bias=bias, output_bias=bias, sinks=True)
    return Layer(hidden, norm, SelfAttention(hidden, attention, norm, compute), MLP(config, compute))


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(config, [layer(config, kind, compute) for kind in configs.layer_types(config)], compute)
