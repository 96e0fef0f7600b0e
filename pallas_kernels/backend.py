"""Everything specific to Pallas's Triton backend, which is deprecated upstream. A port starts here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

Ref = Any
MIN_TILE = 16  # The smallest side of a tensor-core product.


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
    """Every program of the grid gets the whole arrays, and finds its own part."""
    params = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, out_shape=results, grid=grid, name=name, compiler_params=params, interpret=interpret)


def load_tile(ref: Ref, rows: jax.Array, first_column: jax.Array | int, columns: int) -> jax.Array:
    """ref[rows, first_column : first_column + columns], with zeros past the last column. `rows` must be in range."""
    if ref.shape[1] % columns == 0:
        return ref[rows, pl.ds(first_column, columns)]
    indices = (first_column + jnp.arange(columns))[None]
    inside = jnp.broadcast_to(indices < ref.shape[1], (len(rows), columns))
    return triton.load(ref.at[rows[:, None], indices], mask=inside, other=0)


def dot(left: jax.Array, right: jax.Array, right_axis: int) -> jax.Array:
    """Contracts left's last axis with an axis of right, in float32 and never in TF32."""
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (right_axis,)), ((), ()))
    return lax.dot_general(left, right.astype(left.dtype), dimensions, precision, preferred_element_type=jnp.float32)


def tile_size(needed: int, largest: int) -> int:
    """A power of two that covers `needed` if it can."""
    return max(MIN_TILE, min(pl.next_power_of_2(needed), largest))
