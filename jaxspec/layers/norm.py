"""Normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.layers.weights import unfilled


class RMSNorm(nnx.Module):
    def __init__(self, size: int, epsilon: float):
        self.epsilon = epsilon
        self.weight = nnx.Param(unfilled(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return (normed * self.weight[...]).astype(x.dtype)
