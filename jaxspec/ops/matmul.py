"""Matmuls and embedding lookups, for weights stored as [outputs, inputs]."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.numerics.expert_tiles import ExpertTiles
from jaxspec.numerics.groups import Grouped
from jaxspec.numerics.quantization import Weight, values_and_scales

EXPERT_TILE_ROWS = 8


def matmul(x: jax.Array, weight: Weight, outputs: int) -> jax.Array:
    """Multiplies x [rows, inputs] by the weight's first `outputs` rows, and returns float32 [rows, outputs]."""
    values, scales = values_and_scales(weight)
    products = lax.dot_general(
        x,
        values.astype(x.dtype),
        (((1,), (1,)), ((), ())),
        precision=exact_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
    return (products if scales is None else products * scales)[:, :outputs]


def split_matmul(x: jax.Array, weight: Weight, terms: int) -> jax.Array:
    """Returns float32 [terms, rows, outputs], the products over equal parts of the inputs. Their sum is `matmul`."""
    values, scales = values_and_scales(weight)
    parts = (array.reshape(len(array), terms, -1) for array in (x, values.astype(x.dtype)))
    products = jnp.einsum(
        "rtk,otk->tro", *parts, precision=exact_precision(x.dtype), preferred_element_type=jnp.float32
    )
    return products if scales is None else products * scales


def expert_matmul(x: jax.Array, stack: Weight, experts: jax.Array, outputs: int) -> jax.Array:
    """Multiplies each row of x [rows, inputs] by its expert's matrix in the stack [experts, outputs, inputs].

    `experts` [rows] gives each row's expert, and -1 gives a row of zeros. The matrix of an unused expert is not read.
    """
    tiles = ExpertTiles.plan(experts, len(jax.tree.leaves(stack)[0]), EXPERT_TILE_ROWS)

    def multiply(tile: jax.Array, products: jax.Array) -> jax.Array:
        return products.at[tile].set(matmul(x[tiles.rows[tile]], _take(stack, tiles.experts[tile]), outputs))

    return tiles.ungroup(lax.fori_loop(0, tiles.used, multiply, jnp.zeros((*tiles.rows.shape, outputs))))


def take_rows(weight: Weight, rows: jax.Array) -> jax.Array:
    """Returns the weight's rows at indices [...], as [..., inputs]."""
    values, scales = values_and_scales(_take(weight, rows))
    return values if scales is None else values * scales[..., None]


def _take(weight: Weight, indices: jax.Array) -> Weight:
    """Indexes the first axis, before anything is widened."""
    if isinstance(weight, Grouped):
        return weight.map_rows(lambda part: part[indices])
    return jax.tree.map(lambda part: part[indices], weight)


def exact_precision(dtype: jnp.dtype) -> lax.Precision:
    """Returns the matmul precision for a dtype. By default a GPU would round float32 operands to TF32."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
