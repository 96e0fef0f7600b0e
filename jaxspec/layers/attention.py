"""Grouped-query attention over the paged KV cache."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jaxspec.config import PAGE_SIZE, CacheConfig
from jaxspec.distributed.sharding import Segment
from jaxspec.errors import CheckpointError
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import Norm, RMSNorm
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops.norm_rope_write import HeadLayout

# A few of attention's inputs are tens of times larger than the rest, and magnify their weights' rounding errors, so
# only this many of a projection's 4-bit weights share a scale.
QKV_GROUP = 32


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_dim: int
    rotary: Rotary
    window: int | None = None
    scale: float | None = None  # This multiplies the attention scores. The default is 1 / sqrt(head_dim).
    causal: bool = True  # If false, the tokens of one forward pass all attend to one another.
    lead: int = 0  # `prepare_queries` adds this offset to the queries' positions for RoPE.
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # If true, each head has a learned logit that joins its softmax.
    gated: bool = False  # If true, the projection follows each head's query with a gate for that head's output.
    # If true, a sliding-window layer uses ordinary pages and no ring buffer, so that prefix caching needs no snapshot.
    keeps_pages: bool = False

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads % self.kv_heads:
            raise CheckpointError(
                f"num_key_value_heads ({self.kv_heads}) must divide num_attention_heads ({self.heads})."
            )


class Attention(nnx.Module):
    """Writes the KV cache and attends over it. A subclass projects the queries, keys and values."""

    recurrent = False
    q_norm: RMSNorm | None
    k_norm: RMSNorm | None

    def __init__(self, hidden: int, config: AttentionConfig, compute: Compute):
        self.config, self.compute = config, compute
        self.heads = compute.shards.segment(config.heads, "attention heads", config.head_dim)
        self.kv_heads = compute.shards.segment(config.kv_heads, "KV heads", config.head_dim, may_replicate=True)
        self.o_proj = Linear([self.heads], hidden, compute, bias=config.output_bias)
        by_head = compute.shards.split(0, self.heads._replace(size=1))
        self.sinks = nnx.Param(abstract_weight(config.heads), split=by_head) if config.sinks else None

    def projection(self, inputs: int, *outputs: Segment, largest_group: int = QKV_GROUP) -> Linear:
        linear = Linear(inputs, outputs, self.compute, bias=self.config.qkv_bias)
        linear.weight.set_metadata(largest_group=largest_group)
        return linear

    def split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:-1], -1, self.config.head_dim)

    def init_cache(self, cache_config: CacheConfig, overhang: int = 0) -> PagedKVCache:
        def allocate(pages: int) -> jax.Array:
            shape = pages, 2, self.kv_heads.each, PAGE_SIZE, self.config.head_dim
            return self.compute.kernels.allocate(shape, self.compute.dtype)

        return PagedKVCache.create(
            cache_config, allocate, None if self.config.keeps_pages else self.config.window, overhang
        )

    def store(
        self,
        terms: jax.Array,
        layout: HeadLayout,
        kv_cache: PagedKVCache,
        view: AttentionMetadata,
        normalise_values: bool = False,
    ) -> tuple[Any, PagedKVCache]:
        """Applies the head norms and RoPE to the result of `Linear.terms`, and caches the keys and values.

        Returns the queries, ready for `attend`, and the updated cache.
        """
        width = terms.shape[2]
        queries, pages = self.compute.kernels.norm_rope_write(
            self.split_heads(terms),
            kv_cache.pages,
            kv_cache.places(view, width),
            self.config.rotary.at(view.positions(width)),
            tuple(None if norm is None else norm.gain() for norm in (self.q_norm, self.k_norm)),
            layout=layout,
            dtype=self.compute.dtype,
            epsilon=0 if self.k_norm is None else self.k_norm.epsilon,
            normalise_values=normalise_values,
        )
        return queries, kv_cache.with_pages(pages)

    def prepare_queries(self, projected: jax.Array, view: AttentionMetadata) -> jax.Array:
        """Applies the norm and RoPE to queries [batch, width, heads * dim] that have a projection of their own."""
        queries = self.split_heads(projected)
        angles = self.config.rotary.at(view.positions(queries.shape[1]) + self.config.lead)
        return self.compute.kernels.rotate(queries if self.q_norm is None else self.q_norm(queries), *angles)

    def attend(self, queries: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata) -> jax.Array:
        """Returns the output [batch, width, heads * dim] for queries [batch, width, heads, dim]."""
        config = self.config
        attended = self.compute.kernels.paged_attention(
            queries,
            kv_cache.pages,
            kv_cache.table(view),
            view.starts,
            view.counts,
            scale=config.scale or config.head_dim**-0.5,
            window=config.window,
            anchors=view.anchors,
            causal=config.causal,
            sinks=None if self.sinks is None else self.sinks[...],
        )
        return attended.reshape(*queries.shape[:2], -1)

    def commit(self, kv_cache: PagedKVCache, pending: None, view: AttentionMetadata, kept: jax.Array) -> PagedKVCache:
        return kv_cache  # Rejected tokens lie past the sequence's length, where the next step overwrites them.


class SelfAttention(Attention):
    """Grouped-query attention with a fused QKV projection, sharded by heads.

    Args:
        hidden: The size of the output, and by default of the input.
        config: The result of `jaxspec.nn.attention_config`.
        norm: A function from a size to an `RMSNorm`. It builds the query and key norms, if `config` asks for them.
        compute: How the layer runs.
        inputs: The size of the input, if it is not `hidden`.
    """

    def __init__(self, hidden: int, config: AttentionConfig, norm: Norm, compute: Compute, inputs: int | None = None):
        super().__init__(hidden, config, compute)
        queries = self.heads._replace(size=config.head_dim * (1 + config.gated))
        self.qkv_proj = self.projection(inputs or hidden, queries, self.kv_heads, self.kv_heads)
        self.q_norm = norm(config.head_dim) if config.qk_norm else None
        self.k_norm = norm(config.head_dim) if config.qk_norm else None

    def project(self, x: jax.Array) -> jax.Array:
        """Returns [terms, batch, width, outputs], whose sum holds the queries, the keys and the values."""
        return self.qkv_proj.terms(x)

    def __call__(
        self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata
    ) -> tuple[jax.Array, PagedKVCache, None]:
        terms = self.project(x)
        layout = HeadLayout.of(self.heads.each, self.kv_heads.each, gated=self.config.gated)
        queries, kv_cache = self.store(terms, layout, kv_cache, view)
        attended = self.attend(queries, kv_cache, view)
        if self.config.gated:
            gates = self.split_heads(terms.sum(axis=0))[:, :, 1 : layout.keys.start : 2].astype(x.dtype)
            attended *= jax.nn.sigmoid(gates).reshape(attended.shape)
        return self.o_proj(attended), kv_cache, None
