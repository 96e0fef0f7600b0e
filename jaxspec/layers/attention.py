"""Grouped-query self-attention over the paged cache."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec import cache
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.rotary import Rotation
from jaxspec.layers.weights import Compute


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False


class Attention(nnx.Module):
    def __init__(self, hidden: int, config: AttentionConfig, epsilon: float, compute: Compute):
        self.config, self.compute = config, compute
        heads, kv_heads, dim = config.heads, config.kv_heads, config.head_dim
        self.qkv_proj = Linear(hidden, (heads + 2 * kv_heads) * dim, compute, bias=config.qkv_bias)
        self.o_proj = Linear(heads * dim, hidden, compute, bias=config.output_bias)
        self.q_norm = RMSNorm(dim, epsilon) if config.qk_norm else None
        self.k_norm = RMSNorm(dim, epsilon) if config.qk_norm else None

    def init_cache(self, layout: cache.Layout) -> jax.Array:
        shape = layout.pages_shape(self.config.kv_heads, self.config.head_dim)
        return self.compute.kernels.allocate(shape, self.compute.dtype)

    def __call__(
        self, x: jax.Array, pages: jax.Array, view: cache.View, rotate: Rotation
    ) -> tuple[jax.Array, jax.Array]:
        """x [batch, width, hidden] attended, and the pages with its keys and values written."""
        config = self.config
        projected = self.qkv_proj(x).reshape(*x.shape[:2], -1, config.head_dim)
        queries, keys, values = jnp.split(projected, [config.heads, config.heads + config.kv_heads], axis=2)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        pages = cache.write(pages, rotate(keys), values, view)
        attended = self.compute.kernels.paged_attention(
            rotate(queries),
            pages,
            view.page_table,
            view.starts,
            view.counts,
            scale=config.head_dim**-0.5,
            window=config.window,
        )
        return self.o_proj(attended.reshape(*x.shape[:2], -1)), pages
