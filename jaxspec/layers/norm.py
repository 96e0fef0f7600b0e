"""Normalisation."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.layers.weights import unfilled


def normalise(x: jax.Array, epsilon: float) -> jax.Array:
    """x over the root mean square of its last axis, in float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    """Its gain is `offset` plus the weight."""

    def __init__(self, size: int, epsilon: float, offset: float = 0):
        self.epsilon, self.offset = epsilon, offset
        self.weight = nnx.Param(unfilled(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        gain = self.offset + self.weight[...] if self.offset else self.weight[...]
        return (normalise(x, self.epsilon) * gain).astype(x.dtype)


Norm = Callable[[int], RMSNorm]  # A family's kind of norm: from a size to a layer.
