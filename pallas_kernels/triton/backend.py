"""Everything specific to Pallas's Triton backend, which is deprecated upstream. A port to another starts here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

Ref = Any
MIN_TILE = 16  # No side of a tensor-core matmul can be smaller than this.


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    grid: tuple[int, ...],
    results: Sequence[jax.ShapeDtypeStruct],
    warps: int,
    stages: int,
    interpret: bool,
) -> Callable[..., Any]:
    """Wraps a kernel in `pallas_call`. There are no block specs, so each program indexes the full arrays itself."""
    params = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, out_shape=results, grid=grid, name=name, compiler_params=params, interpret=interpret)


def load_tile(ref: Ref, rows: jax.Array, first_column: jax.Array | int, columns: int) -> jax.Array:
    """Loads ref[rows, first_column : first_column + columns], with zeros past the last column. Rows must exist."""
    if ref.shape[1] % columns == 0:
        return ref[rows, pl.ds(first_column, columns)]
    indices = (first_column + jnp.arange(columns))[None]
    inside = jnp.broadcast_to(indices < ref.shape[1], (len(rows), columns))
    return triton.load(ref.at[rows[:, None], indices], mask=inside, other=0)


def dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    """Contracts left's last axis with an axis of right, accumulating in float32 and never using TF32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right.astype(left.dtype), dimensions, precision, preferred_element_type=jnp.float32)


def tile_size(needed: int, largest: int) -> int:
    """Rounds `needed` up to a power of two, then limits it to at most `largest` and at least MIN_TILE."""
    return max(MIN_TILE, min(pl.next_power_of_2(needed), largest))
