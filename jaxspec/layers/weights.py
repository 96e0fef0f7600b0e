"""How layers declare their weights, and what they compute with."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.ops.kernels import Kernels


@dataclasses.dataclass(frozen=True)
class Compute:
    kernels: Kernels
    dtype: jnp.dtype  # Of activations and the cache. Weights keep their own.


class Matrix(nnx.Param):
    """A weight declared as [outputs, inputs] and held in the layout of `Kernels.pack`."""


def unfilled(*shape: int) -> Any:
    """A weight's shape, until loading gives it a value. It takes no memory, so any model builds at full size."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)
