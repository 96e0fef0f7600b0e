"""Layers that the towers share. They take one sequence [rows, width], of which the rows marked `live` are real."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops.matmul import exact_precision
from jaxspec.ops.rows import normalise

EPSILON = 1e-5


class Dense(nnx.Module):
    """A product in the compute type, with a float32 result: norms and residual sums stay in float32."""

    def __init__(self, inputs: int, outputs: int, compute: Compute, *, bias: bool = True):
        self.dtype, self.linear = compute.dtype, Linear(inputs, outputs, compute, bias=bias)

    def __call__(self, x: jax.Array, live: jax.Array | bool = True) -> jax.Array:
        # The native product skips rows of zeros, so padding costs it nothing.
        return self.linear(jnp.where(jnp.asarray(live)[..., None], x, 0).astype(self.dtype)).astype(jnp.float32)


class Kernel(nnx.Module):
    """A convolution's weight [outputs, inputs of a group, *taps] and bias, as they are stored."""

    def __init__(self, *shape: int, bias: bool = True):
        self.weight = nnx.Param(abstract_weight(*shape))
        self.bias = nnx.Param(abstract_weight(shape[0])) if bias else None

    def mix(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """[..., inputs * taps] to [..., outputs]: a convolution across channels, given the patches."""
        weight = self.weight[...].reshape(self.weight.shape[0], -1)
        mixed = contract("ri,oi->ro", x.reshape(-1, x.shape[-1]), weight, dtype)
        return self._biased(mixed.reshape(*x.shape[:-1], -1))

    def per_channel(self, shifted: list[jax.Array]) -> jax.Array:
        """A depthwise convolution, given the input [..., channels] as each tap sees it. XLA's own is slow on a CPU."""
        taps = self.weight[...].reshape(self.weight.shape[0], -1).T
        return self._biased(sum((x * tap for x, tap in zip(shifted[1:], taps[1:], strict=True)), shifted[0] * taps[0]))

    def _biased(self, x: jax.Array) -> jax.Array:
        return x if self.bias is None else x + self.bias[...]


class LayerNorm(nnx.Module):
    def __init__(self, size: int):
        self.weight, self.bias = nnx.Param(abstract_weight(size)), nnx.Param(abstract_weight(size))

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalise(x - x.mean(axis=-1, keepdims=True), EPSILON) * self.weight[...] + self.bias[...]


class FeedForward(nnx.Module):
    def __init__(
        self, width: int, inner: int, activation: Callable[[jax.Array], jax.Array], compute: Compute, bias: bool = True
    ):
        self.activation = activation
        self.linear1, self.linear2 = Dense(width, inner, compute, bias=bias), Dense(inner, width, compute, bias=bias)

    def __call__(self, x: jax.Array, live: jax.Array) -> jax.Array:
        return self.linear2(self.activation(self.linear1(x, live)), live)


def contract(subscripts: str, left: jax.Array, right: jax.Array, dtype: jnp.dtype) -> jax.Array:
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=exact_precision(dtype), preferred_element_type=jnp.float32)


def each_head(attend: Callable[..., jax.Array], *parts: jax.Array) -> jax.Array:
    """Applies `attend` to each head of arrays [rows, heads, dim], and joins the results as [rows, heads * dim].

    Taking heads in turn keeps one head's scores in the cache, and bounds the memory.
    """
    attended = lax.map(lambda head: attend(*head), [part.swapaxes(0, 1) for part in parts])
    return attended.swapaxes(0, 1).reshape(attended.shape[1], -1)


def blend(scores: jax.Array, values: jax.Array, visible: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Softmax of scores [rows, keys] over the `visible` [keys], times values [keys, dim]."""
    scores = jnp.where(visible, scores, -jnp.inf)
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return contract("qk,kd->qd", weights, values, dtype) / weights.sum(axis=-1, keepdims=True)


def sinusoids(positions: np.ndarray, width: int) -> np.ndarray:
    """[positions, width], with sines in the even columns and cosines in the odd."""
    frequencies = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = positions.astype(np.float32)[:, None] * frequencies
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(len(positions), width)
