"""The grouped matmul of MoE layers, which multiplies each row by its expert's matrix.

A program multiplies a tile of rows that share an expert by a tile of that expert's outputs. The programs of unused
tiles return at once, so an expert with no rows is never read.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.numerics.quantization import Weight, values_and_scales
from jaxspec.pallas_kernels.triton.backend import Ref, launch
from jaxspec.pallas_kernels.triton.product import Tiling, choose_tiling, multiply_tile


@functools.partial(jax.jit, static_argnames=("outputs", "interpret"))
def expert_matmul(
    x: jax.Array, weights: Weight, experts: jax.Array, outputs: int, *, interpret: bool = False
) -> jax.Array:
    """See `jaxspec.ops.matmul.expert_matmul`."""
    (rows, inputs), (stack, scales) = x.shape, values_and_scales(weights)
    tiling = choose_tiling(pl.cdiv(rows, len(stack)), inputs, x.dtype)
    tiles = ExpertTiles.plan(experts, len(stack), tiling.rows)
    grid = (len(tiles.rows), pl.cdiv(outputs, tiling.outputs))
    (products,) = launch(
        functools.partial(_expert_matmul_kernel, tiling=tiling, matrix_rows=stack.shape[1]),
        name="expert_matmul",
        grid=grid,
        results=[jax.ShapeDtypeStruct((grid[0], tiling.rows, grid[1] * tiling.outputs), jnp.float32)],
        warps=4,
        stages=tiling.stages,
        interpret=interpret,
    )(x, stack.reshape(-1, inputs), tiles.rows, tiles.experts, tiles.used[None])
    products = tiles.ungroup(products)[:, :outputs]
    return products if scales is None else products * jnp.where(experts[:, None] >= 0, scales[experts, :outputs], 0)


def _expert_matmul_kernel(
    x_ref: Ref,
    stack_ref: Ref,  # [experts * matrix_rows, inputs]
    rows_ref: Ref,
    experts_ref: Ref,
    used_ref: Ref,
    products_ref: Ref,
    *,
    tiling: Tiling,
    matrix_rows: int,
) -> None:
    tile, first = pl.program_id(0), pl.program_id(1) * tiling.outputs

    @pl.when(tile < used_ref[0])
    def _() -> None:
        columns = experts_ref[tile] * matrix_rows + jnp.minimum(first + jnp.arange(tiling.outputs), matrix_rows - 1)
        products = multiply_tile(x_ref, rows_ref[tile, :], stack_ref, columns, tiling)
        products_ref[tile, :, pl.ds(first, tiling.outputs)] = products
