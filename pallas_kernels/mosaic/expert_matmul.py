"""The grouped matmul of MoE layers, which multiplies each row by its expert's matrix.

XLA gathers the rows into tiles that share an expert. A program multiplies one such tile by a tile of that expert's
outputs. The programs of unused tiles return at once, so an expert with no rows is never read.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.numerics.quantization import Weight, values_and_scales
from jaxspec.pallas_kernels.mosaic.backend import Ref, launch
from jaxspec.pallas_kernels.mosaic.product import PIECE_ROWS, Tiling, can_multiply, multiply_tile, pad_to_pieces

MAX_ROWS = 64


def serves(x: jax.Array, weights: Weight, experts: jax.Array, outputs: int) -> bool:
    return can_multiply(x, weights)


def choose_tiling(rows_per_expert: int) -> Tiling:
    """Leaves room for twice the average number of rows, so that few experts need a second tile."""
    return Tiling(min(PIECE_ROWS * pl.cdiv(2 * rows_per_expert, PIECE_ROWS), MAX_ROWS))


@functools.partial(jax.jit, static_argnames=("outputs", "interpret"))
def expert_matmul(
    x: jax.Array, weights: Weight, experts: jax.Array, outputs: int, *, interpret: bool = False
) -> jax.Array:
    """See `jaxspec.ops.matmul.expert_matmul`."""
    stack, scales = values_and_scales(weights)
    tiling = choose_tiling(pl.cdiv(len(x), len(stack)))
    tiles = ExpertTiles.plan(experts, len(stack), tiling.rows)
    row_tiles, output_tiles = len(tiles.rows), pl.cdiv(outputs, tiling.outputs)
    (products,) = launch(
        functools.partial(_expert_matmul_kernel, tiling=tiling),
        name="expert_matmul",
        grid={"row_tile": row_tiles, "output_tile": output_tiles},
        results=[jax.ShapeDtypeStruct((row_tiles, output_tiles * tiling.outputs, tiling.rows), jnp.float32)],
        interpret=interpret,
    )(pad_to_pieces(x[tiles.rows.ravel()]), stack, tiles.experts, tiles.used[None])
    products = tiles.ungroup(products.swapaxes(1, 2))[:, :outputs]
    return products if scales is None else products * jnp.where(experts[:, None] >= 0, scales[experts, :outputs], 0)


def _expert_matmul_kernel(
    x_ref: Ref,  # [tiles * tiling.rows, inputs]
    stack_ref: Ref,
    experts_ref: Ref,
    used_ref: Ref,
    products_ref: Ref,
    *,
    tiling: Tiling,
) -> None:
    row_tile, output_tile = lax.axis_index("row_tile"), lax.axis_index("output_tile")

    @pl.when(row_tile < used_ref[0])
    def _() -> None:
        products = multiply_tile(x_ref, row_tile, stack_ref.at[experts_ref[row_tile]], output_tile, tiling)
        products_ref[row_tile, pl.ds(output_tile * tiling.outputs, tiling.outputs)] = products
