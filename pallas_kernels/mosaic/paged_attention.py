"""Paged attention for Hopper, split over the KV length as `split_softmax` describes.

A task is a tile of up to 64 queries that share a sequence and a KV head, up to 128 columns of their output, and either
one split or all of them. A fixed number of programs take the tasks in turn, so that a split with no keys costs no
launch. Each program copies the next pages into shared memory while it computes on the present ones.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels import split_softmax
from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, WGMMA_ROWS, Ref, launch
from jaxspec.pallas_kernels.mosaic.vectors import load_vector
from jaxspec.pallas_kernels.split_softmax import Mask, Partial, Split, count_used_splits, per_row

ROWS = BLOCK_SIZE = WGMMA_ROWS  # A tile has this many rows of queries, and a block this many keys.
WGMMA_OPERAND = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
FLOAT32_TILES = (plgpu.TilingTransform((8, 8)),)  # A warp reads one such tile at a time.


class Tiling(NamedTuple):
    columns: int  # A task computes this many dimensions of the output.
    key_stages: int  # This many blocks of keys fit in shared memory at once.
    value_stages: int
    programs: int = 264  # This is two for each of an H100's multiprocessors.


def choose_tiling(dim: int, in_parallel: bool) -> Tiling:
    """More columns would spill registers. At head size 128, these stages let two programs share a multiprocessor.

    Even with one stage, the next keys load during the product with the values, and the reverse.
    """
    stages = (2, 2) if in_parallel else (2, 1)
    if dim == 512:
        stages = (2, 1) if in_parallel else (1, 1)
    return Tiling(math.gcd(dim, 128), *stages)


def serves(queries: jax.Array, pages: jax.Array, *arrays: jax.Array, **options: Any) -> bool:
    _, _, kv_heads, page_size, dim = pages.shape
    has_dtypes = queries.dtype == pages.dtype and pages.dtype in WGMMA_DTYPES
    return (
        has_dtypes
        and "value_dim" not in options
        and dim in range(64, 513, 64)
        and page_size in (8, 16, 32, 64)
        and queries.shape[2] <= ROWS * kv_heads
    )


@functools.partial(jax.jit, static_argnames=("scale", "window", "causal", "interpret"))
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
    interpret: bool = False,
) -> jax.Array:
    """See `jaxspec.ops.attention.paged_attention`."""
    batch, width, heads, dim = queries.shape
    _, _, kv_heads, page_size, _ = pages.shape
    capacity = page_table.shape[1] * page_size
    splits = split_softmax.count_splits(capacity, window)
    in_parallel = splits > 1 and split_softmax.runs_splits_in_parallel(batch, width)
    tiling, tokens = choose_tiling(dim, in_parallel), min(width, ROWS // (heads // kv_heads))
    # A sequence's tasks are consecutive, so that different programs take them.
    tasks = batch, pl.cdiv(width, tokens), splits if in_parallel else 1, kv_heads, dim // tiling.columns
    plan = _Plan(tiling, tasks, tokens, heads // kv_heads, splits, scale, capacity, window, causal)

    output = jax.ShapeDtypeStruct(queries.shape, queries.dtype)
    partial_shapes = [*[(*tasks[:-1], ROWS)] * 2, (splits, *queries.shape)]
    barriers = _Barriers(
        plgpu.Barrier(num_arrivals=tokens * dim // tiling.columns),
        plgpu.Barrier(num_arrivals=BLOCK_SIZE // page_size, num_barriers=tiling.key_stages),
        plgpu.Barrier(num_arrivals=BLOCK_SIZE // page_size, num_barriers=tiling.value_stages),
    )
    results = launch(
        functools.partial(_attention_kernel, plan),
        name="paged_attention",
        grid={"program": plan.programs},
        results=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in partial_shapes] if in_parallel else [output],
        scratch=[plgpu.SMEM((1, ROWS, dim), queries.dtype, transforms=WGMMA_OPERAND), barriers],
        interpret=interpret,
    )(queries, pages, page_table, (starts, counts, anchors), sinks)
    if in_parallel:
        results = launch(
            functools.partial(_merge_kernel, plan),
            name="merge_splits",
            grid={"sequence": batch, "token": width, "head": heads},
            results=[output],
            interpret=interpret,
        )(Partial(*results), (starts, counts, anchors), sinks)
    return results[0]


class _Task(NamedTuple):
    sequence: Any
    tile: Any
    split: Any
    kv_head: Any
    column_tile: Any


class _Plan(NamedTuple):
    """Holds what is known at compile time. Row r of a tile is its token r // group, and that token's head r % group."""

    tiling: Tiling
    tasks: tuple[int, ...]  # This is the number of values of each field of `_Task`.
    tokens: int  # A tile has this many tokens.
    group: int
    splits: int
    scale: float
    capacity: int
    window: int | None
    causal: bool

    @property
    def programs(self) -> int:
        return min(math.prod(self.tasks), self.tiling.programs)

    def task(self, index: jax.Array) -> _Task:
        strides = [math.prod(self.tasks[axis + 1 :]) for axis in range(len(self.tasks))]
        return _Task(*(lax.rem(lax.div(index, stride), size) for stride, size in zip(strides, self.tasks, strict=True)))

    def mask(self, length_refs: tuple[Ref, Ref, Ref | None], sequence: jax.Array) -> Mask:
        start, count, anchor = jax.tree.map(lambda ref: ref[sequence], length_refs)
        return Mask(start, count, anchor, self.capacity, self.window, self.causal)

    def span(self, mask: Mask, task: _Task) -> tuple[jax.Array, jax.Array]:
        return mask.span(task.tile * self.tokens, (task.tile + 1) * self.tokens - 1)

    def heads(self, task: _Task) -> Any:
        return pl.ds(task.kv_head * self.group, self.group)

    def columns(self, task: _Task) -> Any:
        return pl.ds(task.column_tile * self.tiling.columns, self.tiling.columns)


class _Barriers(NamedTuple):
    """Each of these signals that a buffer's copies have arrived."""

    queries: Any
    keys: Any  # There is one for each stage.
    values: Any


def _attention_kernel(
    plan: _Plan, queries_ref: Ref, pages_ref: Ref, table_ref: Ref, lengths: Any, sinks_ref: Ref | None, *refs: Any
) -> None:
    """Writes the output or, if each split is a task of its own, the three fields of its `Partial`."""
    *result_refs, queries, barriers = refs

    @pl.loop(lax.axis_index("program"), math.prod(plan.tasks), step=plan.programs)
    def _(index: jax.Array) -> None:
        task = plan.task(index)
        mask = plan.mask(lengths, task.sequence)
        used_splits = count_used_splits(plan.span(mask, task)[1], plan.splits)
        load_queries = functools.partial(_load_queries, plan, task, queries_ref, queries, barriers.queries)
        attend = functools.partial(_attend_to_split, plan, task, mask, queries, pages_ref, table_ref, barriers)

        if len(result_refs) == 1:
            load_queries()
            merged = _merge_in_turn(attend, used_splits, plan.tiling.columns)
            sinks = None if sinks_ref is None else _load_sinks(plan, task, sinks_ref)
            _store_rows(plan, task, merged.result(sinks), *result_refs)
            return

        @pl.when(task.split < used_splits)
        def _() -> None:
            shifts_ref, totals_ref, weighted_ref = result_refs
            load_queries()
            partial = attend(task.split)
            _store_rows(plan, task, partial.weighted, weighted_ref.at[task.split])

            @pl.when(task.column_tile == 0)
            def _() -> None:
                shifts_ref[task[:-1]], totals_ref[task[:-1]] = partial.shift, partial.total


def _merge_in_turn(attend: Callable[[jax.Array], Partial], splits: jax.Array, columns: int) -> Partial:
    """Merges all splits. The merged values stay in shared memory, as the registers are full."""

    def run(weighted: Ref) -> Partial:
        def add_split(split: jax.Array, rows: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            partial = attend(split)
            shift, total, weighted[...] = Partial(*rows, weighted[...]).merge(partial)
            return shift, total

        shift, total, weighted[...] = Partial.empty(ROWS, columns)
        shift, total = lax.fori_loop(0, splits, add_split, (shift, total))
        return Partial(shift, total, weighted[...])

    return pl.run_scoped(run, plgpu.SMEM((ROWS, columns), jnp.float32, transforms=FLOAT32_TILES))


def _attend_to_split(
    plan: _Plan,
    task: _Task,
    mask: Mask,
    queries: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    barriers: _Barriers,
    split_number: jax.Array,
) -> Partial:
    tiling, (*_, page_size, dim), dtype = plan.tiling, pages_ref.shape, pages_ref.dtype
    split, (begin, end) = Split(split_number, plan.splits, BLOCK_SIZE), plan.span(mask, task)
    first_block, end_block = split.blocks_between(begin, end)
    row_tokens = task.tile * plan.tokens + lax.div(_iota(BLOCK_SIZE, axis=0), plan.group)

    def fetch(block: jax.Array, part: int, columns: Any, buffer: Ref, barrier: Ref) -> None:
        """Starts to copy a block of keys or values. Its pages past the sequence's end are copies of the last one."""
        stage = lax.rem(block, buffer.shape[0])

        @pl.when(block < end_block)
        def _() -> None:
            offsets = range(0, BLOCK_SIZE, page_size)
            positions = [jnp.minimum(split.first_position(block) + offset, end - 1) for offset in offsets]
            page_ids = [table_ref[task.sequence, lax.div(position, page_size)] for position in positions]
            for offset, page_id in zip(offsets, page_ids, strict=True):
                page = pages_ref.at[page_id, part, task.kv_head, :, columns]
                plgpu.copy_gmem_to_smem(page, buffer.at[stage, pl.ds(offset, page_size)], barrier.at[stage])

    def run(keys: Ref, values: Ref, weights: Ref) -> Partial:
        fetch_keys = functools.partial(fetch, part=0, columns=pl.ds(0, dim), buffer=keys, barrier=barriers.keys)
        fetch_values = functools.partial(
            fetch, part=1, columns=plan.columns(task), buffer=values, barrier=barriers.values
        )

        def add_block(block: jax.Array, partial: Partial) -> Partial:
            first_position = split.first_position(block)
            # The compiler cannot tell that this is 0. If it could, it would compute every matmul instruction's
            # addresses before the loop, and holding them would spill registers.
            zero = jnp.minimum(end - first_position, 0)
            key_stage, value_stage = (zero + lax.rem(block, buffer.shape[0]) for buffer in (keys, values))
            plgpu.barrier_wait(barriers.keys.at[key_stage])
            products = _matmul(queries.at[zero], keys.at[key_stage].transpose((1, 0)))
            fetch_keys(block + tiling.key_stages)

            def weigh_values(block_weights: jax.Array) -> jax.Array:
                weights[zero] = block_weights.astype(dtype)
                plgpu.barrier_wait(barriers.values.at[value_stage])

                @pl.when(first_position + BLOCK_SIZE > end)  # Memory past the end may hold NaN, and 0 * NaN is NaN.
                def _() -> None:
                    is_inside = first_position + _iota(tiling.columns, axis=0) < end
                    values[value_stage] = jnp.where(is_inside, values[value_stage], 0)

                plgpu.commit_smem()
                weighted = _matmul(weights.at[zero], values.at[value_stage])
                fetch_values(block + tiling.value_stages)
                return weighted

            positions = first_position + _iota(BLOCK_SIZE, axis=1)
            visible = (mask.begin(row_tokens) <= positions) & (positions < mask.end(row_tokens))
            return partial.add_block(products, visible, plan.scale, weigh_values)

        pl.loop(first_block, first_block + tiling.key_stages)(fetch_keys)
        pl.loop(first_block, first_block + tiling.value_stages)(fetch_values)
        return lax.fori_loop(first_block, end_block, add_block, Partial.empty(ROWS, tiling.columns))

    shapes = [(tiling.key_stages, BLOCK_SIZE, dim), (tiling.value_stages, BLOCK_SIZE, tiling.columns)]
    shapes += [(1, ROWS, BLOCK_SIZE)]
    return pl.run_scoped(run, *(plgpu.SMEM(shape, dtype, transforms=WGMMA_OPERAND) for shape in shapes))


def _load_queries(plan: _Plan, task: _Task, queries_ref: Ref, queries: Ref, barrier: Ref) -> None:
    """Gathers the tile's rows in a plain buffer first, since a copy into a swizzled one moves 8 rows at a time."""
    columns = plan.tiling.columns
    column_tiles = [pl.ds(first, columns) for first in range(0, queries.shape[-1], columns)]

    def gather(staged: Ref) -> None:
        @pl.loop(0, plan.tokens)
        def _(token: jax.Array) -> None:
            source_token = jnp.minimum(task.tile * plan.tokens + token, queries_ref.shape[1] - 1)
            for index, column_tile in enumerate(column_tiles):
                source = queries_ref.at[task.sequence, source_token, plan.heads(task), column_tile]
                plgpu.copy_gmem_to_smem(source, staged.at[index, pl.ds(token * plan.group, plan.group)], barrier)

        plgpu.barrier_wait(barrier)
        for index, column_tile in enumerate(column_tiles):
            rows = plgpu.load(staged.at[index], layout=plgpu.Layout.WGMMA, optimized=False)  # type: ignore[call-arg]
            queries[0, :, column_tile] = rows
        plgpu.commit_smem()

    pl.run_scoped(gather, plgpu.SMEM((len(column_tiles), ROWS, columns), queries.dtype))


def _load_sinks(plan: _Plan, task: _Task, sinks_ref: Ref) -> jax.Array:
    """Returns each row's sink [ROWS]. Mosaic GPU cannot gather, so this selects among the group's scalars."""
    row_heads, sinks = lax.rem(_iota(8, axis=0), plan.group), jnp.zeros((ROWS, 8), jnp.float32)
    for head in range(plan.group):
        sinks = jnp.where(row_heads == head, sinks_ref[task.kv_head * plan.group + head], sinks)
    return sinks.max(axis=1)


def _store_rows(plan: _Plan, task: _Task, rows: jax.Array, output_ref: Ref) -> None:
    """Scatters the tile's rows to an array that is shaped like the queries."""
    first_token = task.tile * plan.tokens

    def scatter(staged: Ref) -> None:
        staged[...] = rows.astype(staged.dtype)
        plgpu.commit_smem()

        @pl.loop(first_token, jnp.minimum(first_token + plan.tokens, output_ref.shape[1]))
        def _(token: jax.Array) -> None:
            source = staged.at[pl.ds(lax.rem(token, plan.tokens) * plan.group, plan.group)]
            plgpu.copy_smem_to_gmem(source, output_ref.at[task.sequence, token, plan.heads(task), plan.columns(task)])

        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(scatter, plgpu.SMEM(rows.shape, output_ref.dtype))


def _merge_kernel(plan: _Plan, partial_refs: Partial, lengths: Any, sinks_ref: Ref | None, output_ref: Ref) -> None:
    """Merges the splits of one head of one token. A split past the token's last key was never written."""
    sequence, token, head = (lax.axis_index(axis) for axis in ("sequence", "token", "head"))
    tile, kv_head = lax.div(token, plan.tokens), lax.div(head, plan.group)
    row = lax.rem(token, plan.tokens) * plan.group + lax.rem(head, plan.group)

    def add_split(split: jax.Array, merged: Partial) -> Partial:
        weighted = load_vector(partial_refs.weighted.at[split, sequence, token, head])
        # Mosaic GPU cannot bitcast a scalar, so each dimension acts as a row with its own copy of these two.
        shift, total = (per_row(ref[sequence, tile, split, kv_head, row], weighted) for ref in partial_refs[:2])
        return merged.merge(Partial(shift, total, weighted))

    used_splits = count_used_splits(plan.mask(lengths, sequence).end(token), plan.splits)
    merged = lax.fori_loop(0, used_splits, add_split, Partial.empty(output_ref.shape[-1]))
    sinks = None if sinks_ref is None else per_row(sinks_ref[head], merged.total)
    output_ref[sequence, token, head] = merged.result(sinks).astype(output_ref.dtype)


def _matmul(left: Ref, right: Ref) -> jax.Array:
    """Returns the product once the tensor cores have finished, so that both buffers may then be refilled."""

    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, left, right)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[1]), jnp.float32))


def _iota(columns: int, axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, columns), axis, layout=plgpu.Layout.WGMMA)
