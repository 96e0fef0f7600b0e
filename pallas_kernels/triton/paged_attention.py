"""Paged attention, split over the KV length as `split_softmax` describes.

A program takes one sequence, one KV head, a tile of the queries that share that head, and either one split of the keys
or all of them. Row r of a KV head's queries is token r // group, and that token's head r % group.

Latent attention loads a key in two tiles, since a tile's width is a power of two. The first tile is also the value.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxspec.pallas_kernels import split_softmax
from jaxspec.pallas_kernels.split_softmax import Mask, Partial, Split, count_used_splits
from jaxspec.pallas_kernels.triton.backend import Ref, dot, launch, load_tile, tile_size

LARGEST_HEAD = 1024  # A tile holds whole heads, and is at most this wide.


class Tiling(NamedTuple):
    queries: int
    keys: int
    dim: int  # This is the size of a value, padded to a power of two.
    warps: int
    stages: int = 2


def serves(queries: jax.Array, *arrays: jax.Array, **options: Any) -> bool:
    return queries.shape[-1] <= LARGEST_HEAD


def choose_tiling(dim: int, value_dim: int, dtype: jnp.dtype) -> Tiling:
    """Returns smaller tiles for larger heads, so that a program does not spill registers.

    The tile decides the order of a row's sums, so it must not depend on the number of queries.
    """
    is_latent = value_dim < dim
    dim = tile_size(max(value_dim, pl.cdiv(dim, 2)), LARGEST_HEAD)  # A key's second tile is never the wider one.
    if dtype == jnp.float32:  # Exact float32 matmuls run without tensor cores, with their operands in registers.
        return Tiling(16, 16, dim, warps=8, stages=2 if dim <= 64 else 1)
    side = tile_size(32, (16384 if is_latent else 8192) // dim)  # A latent has no tile of values to hold.
    return Tiling(side, 64, dim, warps=4) if dim <= 64 else Tiling(side, side, dim, warps=8)


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal", "value_dim", "interpret"))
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
    sinks: jax.Array | None = None,
    value_dim: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """See `jaxspec.ops.attention.paged_attention`."""
    batch, width, heads, dim = queries.shape
    (_, _, kv_heads, page_size, _), is_latent, value_dim = pages.shape, value_dim is not None, value_dim or dim
    capacity, group = page_table.shape[1] * page_size, heads // kv_heads
    tiling = choose_tiling(dim, value_dim, queries.dtype)
    splits = split_softmax.count_splits(capacity, window)
    in_parallel = splits > 1 and split_softmax.runs_splits_in_parallel(batch, width)
    plan = _Plan(tiling, width, group, kv_heads, page_size, splits, scale, capacity, window, causal, is_latent)
    tiles, lengths = pl.cdiv(width * group, tiling.queries), (starts, counts, anchors)

    output = jax.ShapeDtypeStruct((batch * width * heads, value_dim), queries.dtype)
    rows = batch, kv_heads, splits, tiles * tiling.queries
    partials = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (rows, rows, (*rows, tiling.dim))]
    results = launch(
        functools.partial(_attention_kernel, plan),
        name="paged_attention",
        grid=(tiles * splits if in_parallel else tiles, kv_heads, batch),
        results=partials if in_parallel else [output],
        warps=tiling.warps,
        stages=tiling.stages,
        interpret=interpret,
    )(queries.reshape(-1, dim), pages.reshape(-1, dim), page_table, lengths, sinks)
    if in_parallel:
        results = launch(
            functools.partial(_merge_kernel, plan),
            name="merge_splits",
            grid=(width * group, kv_heads, batch),
            results=[output],
            warps=4,
            stages=1,
            interpret=interpret,
        )(Partial(*results), lengths, sinks)
    return results[0].reshape(batch, width, heads, value_dim)


class _Plan(NamedTuple):
    """Holds what is known at compile time."""

    tiling: Tiling
    width: int
    group: int
    kv_heads: int
    page_size: int
    splits: int
    scale: float
    capacity: int
    window: int | None
    causal: bool
    is_latent: bool


class _Tile:
    """Locates a program's queries, and the keys that they see."""

    def __init__(self, plan: _Plan, length_refs: tuple[Ref, Ref, Ref | None], index: jax.Array, size: int):
        self.plan, self.kv_head, self.sequence = plan, pl.program_id(1), pl.program_id(2)
        start, count, anchor = jax.tree.map(lambda ref: ref[self.sequence], length_refs)
        self.mask = Mask(start, count, anchor, plan.capacity, plan.window, plan.causal)
        self.size, self.rows = size, pl.ds(index * size, size)
        rows = index * size + jnp.arange(size)
        self.tokens = rows // plan.group
        token_rows = self.sequence * plan.width + jnp.minimum(self.tokens, plan.width - 1)
        self.query_rows = (token_rows * plan.kv_heads + self.kv_head) * plan.group + rows % plan.group
        self.heads = self.kv_head * plan.group + rows % plan.group
        self.begin, self.end = self.mask.span(self.tokens.min(), self.tokens.max())
        self.used_splits = count_used_splits(self.end, plan.splits)

    def empty(self) -> Partial:
        return Partial.empty(self.size, self.plan.tiling.dim)

    def store_merged(self, partial_of: Callable[[jax.Array], Partial], sinks_ref: Ref | None, output_ref: Ref) -> None:
        """Merges the splits in order, and stores the output of the rows that exist."""
        merged = lax.fori_loop(0, self.used_splits, lambda split, rest: rest.merge(partial_of(split)), self.empty())
        columns = jnp.arange(self.plan.tiling.dim)[None]
        exists = (self.tokens < self.plan.width)[:, None] & (columns < output_ref.shape[1])
        # The interpreter writes the old value back where the mask is false, so those rows must lie out of range.
        rows = jnp.where(self.tokens < self.plan.width, self.query_rows, output_ref.shape[0])
        output = merged.result(None if sinks_ref is None else sinks_ref[self.heads])
        triton.store(output_ref.at[rows[:, None], columns], output.astype(output_ref.dtype), mask=exists)


def _attention_kernel(
    plan: _Plan,
    queries_ref: Ref,  # [batch * width * heads, dim]
    pages_ref: Ref,  # [pages * (1 if latent else 2) * kv_heads * page_size, dim]
    table_ref: Ref,
    lengths: Any,
    sinks_ref: Ref | None,
    *result_refs: Ref,
) -> None:
    """Writes the output or, if each split has a program of its own, the three fields of its `Partial`."""
    programs_per_tile = 1 if len(result_refs) == 1 else plan.splits
    tiling, page_size, own_split = plan.tiling, plan.page_size, pl.program_id(0) % programs_per_tile
    tile = _Tile(plan, lengths, pl.program_id(0) // programs_per_tile, tiling.queries)
    heads_per_page, rest = plan.kv_heads * (1 if plan.is_latent else 2), queries_ref.shape[1] - tiling.dim
    column_tiles = [(0, tiling.dim)] + ([(tiling.dim, tile_size(rest, tiling.dim))] if rest > 0 else [])

    def attend(split_number: jax.Array) -> Partial:
        split = Split(split_number, plan.splits, tiling.keys)
        queries = [load_tile(queries_ref, tile.query_rows, *columns) for columns in column_tiles]
        begins, ends = tile.mask.begin(tile.tokens)[:, None], tile.mask.end(tile.tokens)[:, None]

        def add_block(block: jax.Array, partial: Partial) -> Partial:
            positions = split.first_position(block) + jnp.arange(tiling.keys)
            readable = jnp.minimum(positions, tile.end - 1)  # Nothing is read past the sequence's end.
            page_ids = table_ref[tile.sequence, lax.div(readable, page_size)]
            key_rows = (page_ids * heads_per_page + tile.kv_head) * page_size + lax.rem(readable, page_size)
            keys = [load_tile(pages_ref, key_rows, *columns) for columns in column_tiles]
            # A latent's columns past its value reach only columns of the output that are not stored.
            values = (
                keys[0] if plan.is_latent else load_tile(pages_ref, key_rows + plan.kv_heads * page_size, 0, tiling.dim)
            )
            visible = (begins <= positions[None]) & (positions[None] < ends)
            products = functools.reduce(jnp.add, (dot(*pair, 1) for pair in zip(queries, keys, strict=True)))

            def add_values(factor: jax.Array, weights: jax.Array) -> jax.Array:
                return partial.weighted * factor[:, None] + dot(weights.astype(values.dtype), values, 0)

            return partial.add_block(products, visible, plan.scale, add_values)

        return lax.fori_loop(*split.blocks_between(tile.begin, tile.end), add_block, tile.empty())

    if len(result_refs) == 1:
        tile.store_merged(attend, sinks_ref, *result_refs)
        return

    @pl.when(own_split < tile.used_splits)
    def _() -> None:
        for ref, field in zip(result_refs, attend(own_split), strict=True):
            ref[tile.sequence, tile.kv_head, own_split, tile.rows] = field


def _merge_kernel(plan: _Plan, partial_refs: Partial, lengths: Any, sinks_ref: Ref | None, output_ref: Ref) -> None:
    """Merges the splits of one head of one token."""
    tile = _Tile(plan, lengths, pl.program_id(0), size=1)

    def load(split: jax.Array) -> Partial:
        return Partial(*(ref[tile.sequence, tile.kv_head, split, tile.rows] for ref in partial_refs))

    tile.store_merged(load, sinks_ref, output_ref)
