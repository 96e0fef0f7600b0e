"""Paged attention, split over the KV length as in Flash-Decoding.

A program takes one sequence, one KV head, a tile of the queries that share that head, and one split of the keys that
the tile sees. It computes an online softmax over its keys. XLA then merges the splits.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxspec.pallas_kernels.triton.backend import Ref, dot, launch, load_tile, tile_size

LOWEST = float(jnp.finfo(jnp.float32).min)
TARGET_PROGRAMS = 256  # This is about two for each of an H100's 132 multiprocessors.
MAX_SPLITS = 32


class Tiling(NamedTuple):
    queries: int
    keys: int
    dim: int  # This is the head size, padded to a power of two.
    warps: int
    stages: int = 2


def choose_tiling(query_rows: int, dim: int, dtype: jnp.dtype) -> Tiling:
    """Returns smaller tiles for larger heads, so that a program does not spill registers."""
    dim = tile_size(dim, 1024)
    if dtype == jnp.float32:  # Exact float32 matmuls run without tensor cores, with their operands in registers.
        return Tiling(16, 16, dim, warps=8)
    return Tiling(tile_size(query_rows, min(64, 8192 // dim)), tile_size(64, 8192 // dim), dim, 4 if dim <= 128 else 8)


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal", "splits", "interpret"))
def paged_attention(
    queries: jax.Array,
    pages: jax.Array,
    page_table: jax.Array,
    starts: jax.Array,
    counts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    anchors: jax.Array | None = None,
    causal: bool = True,
    splits: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """See `jaxspec.ops.attention.paged_attention`. By default there are enough `splits` to fill the GPU."""
    batch, width, heads, dim = queries.shape
    _, _, kv_heads, page_size, _ = pages.shape
    group = heads // kv_heads
    tiling = choose_tiling(width * group, dim, queries.dtype)
    tiles = pl.cdiv(width * group, tiling.queries)
    if splits is None:
        max_splits = min(MAX_SPLITS, pl.cdiv(page_table.shape[1] * page_size, tiling.keys))
        splits = max(1, min(TARGET_PROGRAMS // (batch * kv_heads * tiles), max_splits))

    kernel = functools.partial(
        _attention_kernel, tiling=tiling, width=width, group=group, kv_heads=kv_heads, page_size=page_size,
        splits=splits, scale=scale, window=window, causal=causal,
    )  # fmt: skip
    partial_shape = (batch, kv_heads, splits, tiles * tiling.queries)
    shapes = (partial_shape, partial_shape, (*partial_shape, tiling.dim))
    maxima, sums, accs = launch(
        kernel,
        name="paged_attention",
        grid=(tiles * splits, kv_heads, batch),
        results=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(queries.reshape(-1, dim), pages.reshape(-1, dim), page_table, starts, counts, anchors)

    rescale = jnp.exp(maxima - maxima.max(axis=2, keepdims=True))
    row_sum = (rescale * sums).sum(axis=2)
    attended = (rescale[..., None] * accs).sum(axis=2) / jnp.where(row_sum == 0, 1, row_sum)[..., None]
    attended = attended[:, :, : width * group, :dim].reshape(batch, kv_heads, width, group, dim)
    return attended.transpose(0, 2, 1, 3, 4).reshape(queries.shape).astype(queries.dtype)


def _attention_kernel(
    queries_ref: Ref,  # [batch * width * heads, dim]
    pages_ref: Ref,  # [pages * 2 * kv_heads * page_size, dim]
    table_ref: Ref,
    starts_ref: Ref,
    counts_ref: Ref,
    anchors_ref: Ref | None,
    maxima_ref: Ref,
    sums_ref: Ref,
    accs_ref: Ref,
    *,
    tiling: Tiling,
    width: int,
    group: int,
    kv_heads: int,
    page_size: int,
    splits: int,
    scale: float,
    window: int | None,
    causal: bool,
) -> None:
    tile, split = pl.program_id(0) // splits, pl.program_id(0) % splits
    kv_head, sequence = pl.program_id(1), pl.program_id(2)
    start, count = starts_ref[sequence], counts_ref[sequence]

    rows = tile * tiling.queries + jnp.arange(tiling.queries)
    tokens = rows // group
    query_rows = ((sequence * width + jnp.minimum(tokens, width - 1)) * kv_heads + kv_head) * group + rows % group
    queries = load_tile(queries_ref, query_rows, 0, tiling.dim)

    ends = start + (tokens + 1 if causal else count)
    ends = jnp.where(tokens < count, jnp.minimum(ends, table_ref.shape[1] * page_size), 0)
    measured_from = start + tokens if anchors_ref is None else jnp.minimum(start + tokens, anchors_ref[sequence])
    begins = jnp.maximum(measured_from + 1 - window, 0) if window else jnp.zeros_like(tokens)
    end = ends.max()
    first_block, last_block = begins.min() // tiling.keys, pl.cdiv(end, tiling.keys)
    blocks_per_split = pl.cdiv(jnp.maximum(last_block - first_block, 0), splits)
    first_block += split * blocks_per_split

    def add_block(block: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        row_max, row_sum, acc = carry
        positions = block * tiling.keys + jnp.arange(tiling.keys)
        readable = jnp.minimum(positions, end - 1)  # The page table is never read past the sequence's end.
        page_ids = table_ref[sequence, lax.div(readable, page_size)]
        key_rows = (page_ids * 2 * kv_heads + kv_head) * page_size + lax.rem(readable, page_size)
        keys = load_tile(pages_ref, key_rows, 0, tiling.dim)
        values = load_tile(pages_ref, key_rows + kv_heads * page_size, 0, tiling.dim)
        visible = (begins[:, None] <= positions[None]) & (positions[None] < ends[:, None])
        scores = jnp.where(visible, dot(queries, keys, 1) * scale, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(axis=1))
        weights, rescale = jnp.exp(scores - new_max[:, None]), jnp.exp(row_max - new_max)
        block_output = dot(weights.astype(values.dtype), values, 0)
        return new_max, rescale * row_sum + weights.sum(axis=1), rescale[:, None] * acc + block_output

    zeros = jnp.zeros(tiling.queries, jnp.float32)
    initial = (zeros + LOWEST, zeros, jnp.zeros((tiling.queries, tiling.dim), jnp.float32))
    row_max, row_sum, acc = lax.fori_loop(
        first_block, jnp.minimum(first_block + blocks_per_split, last_block), add_block, initial
    )
    out_index = (sequence, kv_head, split, pl.ds(tile * tiling.queries, tiling.queries))
    maxima_ref[out_index], sums_ref[out_index], accs_ref[out_index] = row_max, row_sum, acc
