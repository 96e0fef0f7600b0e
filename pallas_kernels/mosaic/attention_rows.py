"""Gathers and scatters the rows of an attention tile, which come from several tokens and heads."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxspec.pallas_kernels.mosaic.attention_plan import ROWS, Barriers, Plan, Task
from jaxspec.pallas_kernels.mosaic.backend import Ref


def load_queries(plan: Plan, task: Task, queries_ref: Ref, queries: Ref, barriers: Barriers) -> None:
    """Gathers the tile's rows in a plain buffer first, since a copy into a swizzled one moves 8 rows at a time."""
    columns, barrier = math.gcd(queries.shape[-1], 128), barriers.queries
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

    buffer = plgpu.SMEM((len(column_tiles), ROWS, columns), queries.dtype)
    plan.with_buffers(lambda staged: plan.in_one_warpgroup(lambda: gather(staged)), buffer)
    barriers.synchronise()


def load_sinks(plan: Plan, task: Task, sinks_ref: Ref) -> jax.Array:
    """Returns each row's sink [ROWS]. Mosaic GPU cannot gather, so this selects among the group's scalars."""
    row_heads, sinks = lax.rem(iota(8, axis=0), plan.group), jnp.zeros((ROWS, 8), jnp.float32)
    for head in range(plan.group):
        sinks = jnp.where(row_heads == head, sinks_ref[task.head_group * plan.group + head], sinks)
    return sinks.max(axis=1)


def store_rows(plan: Plan, task: Task, rows: jax.Array, output_ref: Ref) -> None:
    """Scatters the tile's rows to an array that is shaped like the queries."""
    first_token, steps = task.tile * plan.tokens, plan.tiling.column_steps

    def scatter(*buffers: Ref) -> None:
        staged = [buffer.at[plan.warpgroup] for buffer in buffers]
        for part, columns in zip(staged, steps, strict=True):
            part[...] = rows[:, columns].astype(part.dtype)
        plgpu.commit_smem()

        @pl.loop(first_token, jnp.minimum(first_token + plan.tokens, output_ref.shape[1]))
        def _(token: jax.Array) -> None:
            destination = output_ref.at[task.sequence, token, plan.heads(task), plan.columns(task)]
            for part, columns in zip(staged, steps, strict=True):
                source = part.at[pl.ds(lax.rem(token, plan.tokens) * plan.group, plan.group)]
                plgpu.copy_smem_to_gmem(source, destination.at[:, columns])

        plgpu.wait_smem_to_gmem(0)

    plan.with_buffers(
        scatter, *(plgpu.SMEM((plan.tiling.warpgroups, ROWS, steps[0].stop), output_ref.dtype) for _ in steps)
    )


def iota(columns: int, axis: int) -> jax.Array:
    """The compiler keeps equal entries of a two-dimensional iota in separate registers, so this broadcasts a vector."""
    shape = ROWS, columns
    vector = plgpu.broadcasted_iota(jnp.int32, (shape[axis],), 0, layout=plgpu.Layout.WGMMA.reduce(1 - axis))
    return lax.broadcast_in_dim(vector, shape, (axis,))
