"""Products with, and lookups in, a weight matrix stored as [outputs, inputs]."""

import jax
import jax.numpy as jnp
from jax import lax


def matmul(x: jax.Array, weight: jax.Array, outputs: int) -> jax.Array:
    """x [rows, inputs] times the first `outputs` rows of the weight, as float32 [rows, outputs]."""
    return lax.dot_general(
        x,
        weight.astype(x.dtype),
        (((1,), (1,)), ((), ())),
        precision=exact_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )[:, :outputs]


def take_rows(weight: jax.Array, rows: jax.Array) -> jax.Array:
    """The weight's rows at indices [...], as [..., inputs]."""
    return weight[rows]


def exact_precision(dtype: jnp.dtype) -> lax.Precision:
    """GPUs round float32 operands to 10 bits unless they are told not to."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT
