"""Multi-head latent attention (MLA), which caches one latent for each token in place of every head's key and value.

A head's key and value are linear in the latent. So the key's matrix is applied to the query, the value's matrix to the
attention output, and all heads attend to the cached latents themselves.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops.matmul import exact_precision

EPSILON = 1e-6  # transformers gives the two inner norms this epsilon, whatever the config's is.


@dataclasses.dataclass(frozen=True)
class LatentConfig:
    heads: int
    query_rank: int | None  # If this is None, the queries have one projection and no norm.
    latent_dim: int
    nope_dim: int  # A query or key has this many dimensions without RoPE, followed by `rope_dim` with it.
    rope_dim: int
    value_dim: int
    rotary: Rotary
    interleaved: bool  # If true, RoPE pairs neighbouring dimensions.
    scale: float
    bias: bool


class LatentAttention(nnx.Module):
    """Each shard holds some of the heads, and the whole latent cache."""

    recurrent = False

    def __init__(self, hidden: int, config: LatentConfig, compute: Compute):
        self.config, self.compute = config, compute
        rank, heads = config.query_rank, compute.shards.segment(config.heads, "attention heads")
        self.q_a_proj = Linear(hidden, rank, compute, bias=config.bias) if rank else None
        self.q_a_layernorm = RMSNorm(rank, EPSILON, compute) if rank else None
        self.q_b_proj = Linear(rank or hidden, [heads._replace(size=config.nope_dim + config.rope_dim)], compute)
        # Every head's keys and values depend on this small matrix.
        self.kv_a_proj_with_mqa = Linear(
            hidden, config.latent_dim + config.rope_dim, compute, bias=config.bias, is_sensitive=True
        )
        self.kv_a_layernorm = RMSNorm(config.latent_dim, EPSILON, compute)
        # Its key rows are multiplied in transposed form, so it is not a `Matrix`, which would be packed or quantised.
        rows = heads._replace(size=config.nope_dim + config.value_dim)
        self.kv_b_proj = nnx.Param(
            abstract_weight(rows.units * rows.size, config.latent_dim),
            split=compute.shards.split(0, rows),
            held_as=compute.dtype,
        )
        self.o_proj = Linear([heads._replace(size=config.value_dim)], hidden, compute, bias=config.bias)

    def init_cache(self, cache_config: CacheConfig) -> PagedKVCache:
        def allocate(pages: int) -> jax.Array:
            shape = pages, 1, 1, PAGE_SIZE, self.config.latent_dim + self.config.rope_dim
            return self.compute.kernels.allocate(shape, self.compute.dtype)

        return PagedKVCache.create(cache_config, allocate, window=None, overhang=0)

    def __call__(
        self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata
    ) -> tuple[jax.Array, PagedKVCache, None]:
        config, kernels, (batch, width, _) = self.config, self.compute.kernels, x.shape
        angles = config.rotary.at(view.positions(width))
        contract = functools.partial(jnp.einsum, precision=exact_precision(x.dtype))

        def rotate(part: jax.Array) -> jax.Array:
            # Queries and keys are reordered alike, from neighbouring pairs to halves, which changes no score.
            halves = part.reshape(*part.shape[:-1], -1, 2).mT.reshape(part.shape) if config.interleaved else part
            return kernels.rotate(halves, *angles)

        latents, key_rope = jnp.split(self.kv_a_proj_with_mqa(x)[:, :, None], [config.latent_dim], axis=-1)
        keys = jnp.concatenate([self.kv_a_layernorm(latents), rotate(key_rope)], axis=-1)
        kv_cache = kv_cache.with_pages(kernels.write_latents(kv_cache.pages, keys, *kv_cache.places(view, width)))

        by_head = self.kv_b_proj[...].astype(x.dtype).reshape(-1, config.nope_dim + config.value_dim, config.latent_dim)
        to_key, to_value = jnp.split(by_head, [config.nope_dim], axis=1)
        if self.q_a_proj is not None and self.q_a_layernorm is not None:
            x = self.q_a_layernorm(self.q_a_proj(x))
        nope, rope = jnp.split(self.q_b_proj(x).reshape(batch, width, len(by_head), -1), [config.nope_dim], axis=-1)
        queries = jnp.concatenate([contract("bwhn,hnc->bwhc", nope, to_key), rotate(rope)], axis=-1)

        paging = kv_cache.pages, kv_cache.table(view), view.starts, view.counts
        attended = kernels.paged_attention(queries, *paging, scale=config.scale, value_dim=config.latent_dim)
        return self.o_proj(contract("bwhc,hdc->bwhd", attended, to_value).reshape(batch, width, -1)), kv_cache, None

    def commit(self, kv_cache: PagedKVCache, pending: None, view: AttentionMetadata, kept: jax.Array) -> PagedKVCache:
        return kv_cache  # Rejected tokens lie past the sequence's length, where the next step overwrites them.
