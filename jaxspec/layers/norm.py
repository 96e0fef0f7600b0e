"""Normalisation."""

from collections.abc import Callable

import jax
from flax import nnx

from jaxspec.layers.weights import Compute, abstract_weight


class RMSNorm(nnx.Module):
    """Normalises by the root mean square, then multiplies by `offset + weight`."""

    def __init__(self, size: int, epsilon: float, compute: Compute, offset: float = 0):
        self.epsilon, self.offset, self.kernels = epsilon, offset, compute.kernels
        self.weight = nnx.Param(abstract_weight(size))

    def gain(self) -> jax.Array:
        return self.offset + self.weight[...] if self.offset else self.weight[...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.kernels.normalise(x, self.epsilon, self.gain())


Norm = Callable[[int], RMSNorm]  # This builds a model family's norm layer for a given size.
