"""Products with, and lookups in, a weight matrix stored as [outputs, inputs]."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.numerics.quantization import Weight, parts

EXPERT_TILE_ROWS = 8


def matmul(x: jax.Array, weight: Weight, outputs: int) -> jax.Array:
    """x [rows, inputs] times the first `outputs` rows of the weight, as float32 [rows, outputs]."""
    values, scales = parts(weight)
    products = lax.dot_general(
        x,
        values.astype(x.dtype),
        (((1,), (1,)), ((), ())),
        precision=exact_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return (products if scales is None else products * scales)[:, :outputs]


def expert_matmul(x: jax.Array, stack: Weight, experts: jax.Array, outputs: int) -> jax.Array:
    """`matmul` of each row of x [rows, inputs] with its own matrix of the stack [experts, outputs, inputs].

    `experts` [rows] names the matrices; -1 gives a row of zeros. A matrix that no row names is not read.
    """
    tiles = ExpertTiles.plan(experts, len(parts(stack)[0]), EXPERT_TILE_ROWS)

    def multiply(tile: jax.Array, products: jax.Array) -> jax.Array:
        weight = jax.tree.map(lambda part: part[tiles.experts[tile]], stack)
        return products.at[tile].set(matmul(x[tiles.rows[tile]], weight, outputs))

    return tiles.ungroup(lax.fori_loop(0, tiles.used, multiply, jnp.zeros((*tiles.rows.shape, outputs))))


def take_rows(weight: Weight, rows: jax.Array) -> jax.Array:
    """The weight's rows at indices [...], as [..., inputs]."""
    values, scales = parts(weight)
    return values[rows] if scales is None else values[rows] * scales[rows][..., None]


def exact_precision(dtype: jnp.dtype) -> lax.Precision:
    """GPUs round float32 operands to 10 bits unless they are told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
