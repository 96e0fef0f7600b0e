"""OLMo 2 and 3: each branch is normalised after it runs, and queries and keys are normalised across all heads."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import Segment
from jaxspec.layers.attention import SelfAttention
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.models import configs, llama
from jaxspec.models.decoder import Decoder


class NormAcrossHeads(nnx.Module):
    """An RMSNorm over a whole projection, of which each shard holds some heads."""

    def __init__(self, heads: Segment, epsilon: float, compute: Compute):
        self.epsilon, self.compute = epsilon, compute
        self.weight = nnx.Param(abstract_weight(heads.units * heads.size), split=compute.shards.split(0, heads))

    def __call__(self, x: jax.Array) -> jax.Array:
        # Replicated KV heads all have the same number of copies, which leaves the mean square as it is.
        whole = jnp.concatenate(self.compute.shards.gather(x), axis=-1, dtype=jnp.float32)
        parts = self.compute.kernels.normalise(whole, self.epsilon).reshape(*x.shape[:-1], -1, x.shape[-1])
        return (parts[..., self.compute.shards.index, :] * self.weight[...]).astype(x.dtype)


class Attention(SelfAttention):
    def __init__(self, config: Any, kind: str, compute: Compute):
        super().__init__(config.hidden_size, llama.attention(config, kind), configs.norm(config, compute), compute)
        self.query_norm = NormAcrossHeads(self.heads, config.rms_norm_eps, compute)
        self.key_norm = NormAcrossHeads(self.kv_heads, config.rms_norm_eps, compute)

    def project(self, x: jax.Array) -> jax.Array:
        width = self.kv_heads.each * self.kv_heads.size
        queries, keys, values = jnp.split(self.qkv_proj(x), [self.qkv_proj.outputs - n * width for n in (2, 1)], -1)
        return jnp.concatenate([self.query_norm(queries), self.key_norm(keys), values], axis=-1)[None]


class Layer(nnx.Module):
    def __init__(self, config: Any, kind: str, compute: Compute):
        hidden, norm = config.hidden_size, configs.norm(config, compute)
        self.mixer, self.mlp = Attention(config, kind, compute), GatedMLP(hidden, config.intermediate_size, compute)
        self.post_attention_layernorm, self.post_feedforward_layernorm = norm(hidden), norm(hidden)

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        attended, cache, pending = self.mixer(x, cache, view)
        x += self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(x)), cache, pending


def build(config: Any, compute: Compute) -> Decoder:
    configs.require_silu(config)
    return Decoder(config, [Layer(config, kind, compute) for kind in configs.layer_types(config)], compute)
