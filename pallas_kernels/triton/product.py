"""Computes one tile of a matmul, for the local argmax and expert matmul kernels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxspec.pallas_kernels.triton.backend import Ref, dot, load_tile, tile_size


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    stages: int = 3


def choose_tiling(rows: int, inputs: int, dtype: jnp.dtype) -> Tiling:
    if dtype == jnp.float32:  # Exact float32 matmuls run without tensor cores, with their operands in registers.
        return Tiling(16, 64, 16)
    return Tiling(tile_size(rows, 64), 64, tile_size(inputs, 128))


def multiply_tile(x_ref: Ref, rows: jax.Array, weight_ref: Ref, columns: jax.Array, tiling: Tiling) -> jax.Array:
    """Multiplies x[rows] by weight[columns], and returns float32 [tiling.rows, tiling.outputs]."""

    def add_block(block: jax.Array, sums: jax.Array) -> jax.Array:
        x = load_tile(x_ref, rows, block * tiling.inputs, tiling.inputs)
        return sums + dot(x, load_tile(weight_ref, columns, block * tiling.inputs, tiling.inputs), 1)

    zeros = jnp.zeros((tiling.rows, tiling.outputs), jnp.float32)
    return lax.fori_loop(0, pl.cdiv(x_ref.shape[1], tiling.inputs), add_block, zeros)
