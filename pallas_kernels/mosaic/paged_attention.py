"""Paged attention for Hopper, split over the KV length as `split_softmax` describes.

A task is a tile of up to 64 queries that share a sequence and a KV head, up to 128 columns of their output, and either
one split or all of them. A fixed number of programs take the tasks in turn, so that a split with no keys costs no
launch. Each program copies the next pages into shared memory while it computes on the present ones.

In latent attention a task has all the columns, so that one copy of a block serves as its keys and its values. So wide
an output fills the registers of two warpgroups. Both compute the scores, and each computes half of the columns.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels import split_softmax
from jaxspec.pallas_kernels.mosaic import attention_rows
from jaxspec.pallas_kernels.mosaic.attention_plan import BLOCK_SIZE, ROWS, Barriers, Plan, Task, choose_tiling
from jaxspec.pallas_kernels.mosaic.attention_rows import iota
from jaxspec.pallas_kernels.mosaic.backend import WGMMA_DTYPES, Ref, launch
from jaxspec.pallas_kernels.mosaic.vectors import load_vector
from jaxspec.pallas_kernels.split_softmax import Mask, Partial, Split, count_used_splits, per_row

WGMMA_OPERAND = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
FLOAT32_TILES = (plgpu.TilingTransform((8, 8)),)  # A warp reads one such tile at a time.
LARGEST_LATENT = 576  # The queries and two blocks of keys then fill shared memory.


def serves(
    queries: jax.Array, pages: jax.Array, *arrays: jax.Array, value_dim: int | None = None, **options: Any
) -> bool:
    _, _, kv_heads, page_size, dim = pages.shape
    if value_dim is None:
        has_sizes = dim in range(64, 513, 64) and queries.shape[2] <= ROWS * kv_heads
    else:
        has_sizes = dim in range(64, LARGEST_LATENT + 1, 64) and value_dim in range(128, dim, 128)
    return has_sizes and queries.dtype == pages.dtype and pages.dtype in WGMMA_DTYPES and page_size in (8, 16, 32, 64)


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
    _, _, kv_heads, page_size, _ = pages.shape
    capacity = page_table.shape[1] * page_size
    splits = split_softmax.count_splits(capacity, window)
    in_parallel = splits > 1 and split_softmax.runs_splits_in_parallel(batch, width)
    # A latent may have more query heads than a tile has rows. They then form several groups.
    group = max(size for size in range(1, ROWS + 1) if heads // kv_heads % size == 0)
    tiling, tokens = choose_tiling(dim, value_dim, in_parallel), min(width, ROWS // group)
    output = jax.ShapeDtypeStruct((batch, width, heads, value_dim or dim), queries.dtype)
    column_tiles = output.shape[-1] // (tiling.columns * tiling.warpgroups)
    # A sequence's tasks are consecutive, so that different programs take them.
    tasks = batch, pl.cdiv(width, tokens), splits if in_parallel else 1, heads // group, column_tiles
    plan = Plan(tiling, tasks, tokens, group, splits, in_parallel, scale, capacity, window, causal)

    partials = [
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [*[(*tasks[:-1], ROWS)] * 2, (splits, *output.shape)]
    ]
    merged = jax.ShapeDtypeStruct((plan.programs, tiling.warpgroups, ROWS, tiling.columns), jnp.float32)
    page_copies = functools.partial(plgpu.Barrier, num_arrivals=BLOCK_SIZE // page_size)
    barriers = Barriers(
        plgpu.Barrier(num_arrivals=tokens * dim // math.gcd(dim, 128)),
        page_copies(num_barriers=tiling.key_stages),
        None if plan.is_latent else page_copies(num_barriers=tiling.value_stages),
        plgpu.Barrier(num_arrivals=tiling.warpgroups) if plan.is_latent else None,
    )
    results = launch(
        functools.partial(_attention_kernel, plan),
        name="paged_attention",
        grid={"program": plan.programs},
        results=partials if in_parallel else [output] + [merged] * plan.is_latent,
        scratch=[plgpu.SMEM((1, ROWS, dim), queries.dtype, transforms=WGMMA_OPERAND), barriers],
        warpgroups=tiling.warpgroups,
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


def _attention_kernel(
    plan: Plan, queries_ref: Ref, pages_ref: Ref, table_ref: Ref, lengths: Any, sinks_ref: Ref | None, *refs: Any
) -> None:
    """Writes the output or, if each split is a task of its own, the three fields of its `Partial`."""
    *result_refs, queries, barriers = refs

    @pl.loop(lax.axis_index("program"), math.prod(plan.tasks), step=plan.programs)
    def _(index: jax.Array) -> None:
        task = plan.task(index)
        mask = plan.mask(lengths, task.sequence)
        used_splits = count_used_splits(plan.span(mask, task)[1], plan.splits)
        load_queries = functools.partial(attention_rows.load_queries, plan, task, queries_ref, queries, barriers)
        attend = functools.partial(_attend_to_split, plan, task, mask, queries, pages_ref, table_ref, barriers)

        if not plan.in_parallel:
            load_queries()
            merged = _merge_in_turn(plan, attend, used_splits, *result_refs[1:])
            sinks = None if sinks_ref is None else attention_rows.load_sinks(plan, task, sinks_ref)
            attention_rows.store_rows(plan, task, merged.result(sinks), result_refs[0])
            return

        @pl.when(task.split < used_splits)
        def _() -> None:
            shifts_ref, totals_ref, weighted_ref = result_refs
            load_queries()
            partial = attend(task.split)
            attention_rows.store_rows(plan, task, partial.weighted, weighted_ref.at[task.split])

            @pl.when((plan.warpgroup if plan.is_latent else task.column_tile) == 0)
            def _() -> None:
                shifts_ref[task[:-1]], totals_ref[task[:-1]] = partial.shift, partial.total


def _merge_in_turn(
    plan: Plan, attend: Callable[[jax.Array], Partial], splits: jax.Array, merged_ref: Ref | None = None
) -> Partial:
    """Merges all splits. The merged values stay in shared memory, as the registers are full.

    Latent attention fills shared memory too, so each of its warpgroups has a place in `merged_ref`, in global memory.
    """
    shape = ROWS, plan.tiling.columns

    def run(weighted: Ref) -> Partial:
        def load(columns: slice) -> jax.Array:
            if merged_ref is None:
                return weighted[:, columns]
            return plgpu.load(weighted.at[:, columns], layout=plgpu.Layout.WGMMA, optimized=False)  # type: ignore[call-arg]

        def add_split(split: jax.Array, rows: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            partial = attend(split)
            for columns in plan.tiling.column_steps:
                part = partial._replace(weighted=partial.weighted[:, columns])
                shift, total, weighted[:, columns] = Partial(*rows, load(columns)).merge(part)
            return shift, total

        shift, total, weighted[...] = Partial.empty(*shape)
        shift, total = lax.fori_loop(0, splits, add_split, (shift, total))
        return Partial(shift, total, load(slice(None)))

    if merged_ref is not None:
        return run(merged_ref.at[lax.axis_index("program"), plan.warpgroup])
    return pl.run_scoped(run, plgpu.SMEM(shape, jnp.float32, transforms=FLOAT32_TILES))


def _attend_to_split(
    plan: Plan,
    task: Task,
    mask: Mask,
    queries: Ref,
    pages_ref: Ref,
    table_ref: Ref,
    barriers: Barriers,
    split_number: jax.Array,
) -> Partial:
    tiling, (*_, page_size, dim), dtype = plan.tiling, pages_ref.shape, pages_ref.dtype
    split, (begin, end) = Split(split_number, plan.splits, BLOCK_SIZE), plan.span(mask, task)
    first_block, end_block = split.blocks_between(begin, end)
    row_tokens = task.tile * plan.tokens + lax.div(iota(BLOCK_SIZE, axis=0), plan.group)

    def fetch(block: jax.Array, part: int, columns: Any, buffer: Ref, barrier: Ref) -> None:
        """Starts to copy a block of keys or values. Its pages past the sequence's end are copies of the last one."""
        stage = lax.rem(block, buffer.shape[0])

        @pl.when((block < end_block) & (plan.warpgroup == 0))
        def _() -> None:
            offsets = range(0, BLOCK_SIZE, page_size)
            positions = [jnp.minimum(split.first_position(block) + offset, end - 1) for offset in offsets]
            page_ids = [table_ref[task.sequence, lax.div(position, page_size)] for position in positions]
            for offset, page_id in zip(offsets, page_ids, strict=True):
                page = pages_ref.at[page_id, part, 0 if plan.is_latent else task.head_group, :, columns]
                plgpu.copy_gmem_to_smem(page, buffer.at[stage, pl.ds(offset, page_size)], barrier.at[stage])

    def run(keys: Ref, values: Ref | None, weights: Ref) -> Partial:
        fetch_keys = functools.partial(fetch, part=0, columns=pl.ds(0, dim), buffer=keys, barrier=barriers.keys)
        fetch_values = functools.partial(
            fetch, part=1, columns=plan.columns(task), buffer=values, barrier=barriers.values
        )

        def add_block(block: jax.Array, partial: Partial) -> Partial:
            first_position = split.first_position(block)
            # The compiler cannot tell that this is 0. If it could, it would compute every matmul instruction's
            # addresses before the loop, and holding them would spill registers.
            zero = jnp.minimum(end - first_position, 0)
            key_stage = zero + lax.rem(block, tiling.key_stages)
            plgpu.barrier_wait(barriers.keys.at[key_stage])
            products = _matmul(queries.at[zero], keys.at[key_stage].transpose((1, 0)))
            if values is None:
                block_values = keys.at[key_stage, :, plan.columns(task)]
            else:
                fetch_keys(block + tiling.key_stages)
                value_stage = zero + lax.rem(block, tiling.value_stages)
                block_values = values.at[value_stage]

            def add_values(factor: jax.Array, block_weights: jax.Array) -> jax.Array:
                @plan.in_one_warpgroup
                def _() -> None:
                    weights[zero] = block_weights.astype(dtype)

                if values is not None:
                    plgpu.barrier_wait(barriers.values.at[value_stage])

                @pl.when(first_position + BLOCK_SIZE > end)  # Memory past the end may hold NaN, and 0 * NaN is NaN.
                def _() -> None:
                    barriers.synchronise()  # The other warpgroup may still be reading these columns as keys.
                    for columns in tiling.column_steps:
                        is_inside = first_position + iota(columns.stop - columns.start, axis=0) < end
                        block_values[:, columns] = jnp.where(is_inside, block_values[:, columns], 0)

                plgpu.commit_smem()
                barriers.synchronise()  # The weights are now there for both warpgroups.

                def add_step(columns: slice) -> jax.Array:
                    def add(weighted: jax.Array) -> jax.Array:
                        product = _matmul(weights.at[zero], block_values.at[:, columns])
                        return weighted * per_row(factor, weighted) + product

                    if len(tiling.column_steps) == 1:
                        return add(partial.weighted)
                    # The condition always holds. A branch keeps the compiler from starting the next product before
                    # this one is added, which would spill registers.
                    return lax.cond(
                        first_position - end != columns.stop, add, lambda same: same, partial.weighted[:, columns]
                    )

                sums = [add_step(columns) for columns in tiling.column_steps]
                barriers.synchronise()  # Both have now finished with the block and the weights.
                if values is None:
                    fetch_keys(block + tiling.key_stages)
                else:
                    fetch_values(block + tiling.value_stages)
                return jnp.concatenate(sums, axis=1)

            positions = first_position + iota(BLOCK_SIZE, axis=1)
            visible = (mask.begin(row_tokens) <= positions) & (positions < mask.end(row_tokens))
            return partial.add_block(products, visible, plan.scale, add_values)

        pl.loop(first_block, first_block + tiling.key_stages)(fetch_keys)
        if values is not None:
            pl.loop(first_block, first_block + tiling.value_stages)(fetch_values)
        return lax.fori_loop(first_block, end_block, add_block, Partial.empty(ROWS, tiling.columns))

    def operand(*shape: int) -> Any:
        return plgpu.SMEM(shape, dtype, transforms=WGMMA_OPERAND)

    values = None if plan.is_latent else operand(tiling.value_stages, BLOCK_SIZE, tiling.columns)
    return plan.with_buffers(run, operand(tiling.key_stages, BLOCK_SIZE, dim), values, operand(1, ROWS, BLOCK_SIZE))


def _merge_kernel(plan: Plan, partial_refs: Partial, lengths: Any, sinks_ref: Ref | None, output_ref: Ref) -> None:
    """Merges the splits of one head of one token. A split past the token's last key was never written."""
    sequence, token, head = (lax.axis_index(axis) for axis in ("sequence", "token", "head"))
    tile, head_group = lax.div(token, plan.tokens), lax.div(head, plan.group)
    row = lax.rem(token, plan.tokens) * plan.group + lax.rem(head, plan.group)

    def add_split(split: jax.Array, merged: Partial) -> Partial:
        weighted = load_vector(partial_refs.weighted.at[split, sequence, token, head])
        # Mosaic GPU cannot bitcast a scalar, so each dimension acts as a row with its own copy of these two.
        shift, total = (per_row(ref[sequence, tile, split, head_group, row], weighted) for ref in partial_refs[:2])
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
