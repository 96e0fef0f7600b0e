"""Layers that the audio towers share. Each takes one sequence [rows, width], and `valid` is False for padding rows."""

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
    """A linear layer that runs in the compute dtype and returns float32, so norms and residual sums stay in float32."""

    def __init__(self, inputs: int, outputs: int, compute: Compute, *, bias: bool = True):
        self.dtype, self.linear = compute.dtype, Linear(inputs, outputs, compute, bias=bias)

    def __call__(self, x: jax.Array, valid: jax.Array | bool = True) -> jax.Array:
        # Padding rows are set to zero, because the native matmul kernel skips rows of zeros.
        return self.linear(jnp.where(jnp.asarray(valid)[..., None], x, 0).astype(self.dtype)).astype(jnp.float32)


class Kernel(nnx.Module):
    """Holds a convolution's weight [outputs, inputs per group, *taps] and bias, in the checkpoint's layout."""

    def __init__(self, *shape: int, bias: bool = True):
        self.weight = nnx.Param(abstract_weight(*shape))
        self.bias = nnx.Param(abstract_weight(shape[0])) if bias else None

    def mix(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Applies the convolution as a matmul, from im2col patches [..., inputs * taps] to [..., outputs]."""
        weight = self.weight[...].reshape(self.weight.shape[0], -1)
        mixed = contract("ri,oi->ro", x.reshape(-1, x.shape[-1]), weight, dtype)
        return self._biased(mixed.reshape(*x.shape[:-1], -1))

    def per_channel(self, shifted: list[jax.Array]) -> jax.Array:
        """Applies a depthwise convolution. `shifted` holds one shifted copy of the input [..., channels] for each tap.

        XLA's own depthwise convolution is slow on a CPU.
        """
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

    def __call__(self, x: jax.Array, valid: jax.Array) -> jax.Array:
        return self.linear2(self.activation(self.linear1(x, valid)), valid)


def contract(subscripts: str, left: jax.Array, right: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Computes an einsum on operands cast to `dtype`, and accumulates in float32."""
    operands = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, *operands, precision=exact_precision(dtype), preferred_element_type=jnp.float32)


def map_heads(attend: Callable[..., jax.Array], *parts: jax.Array) -> jax.Array:
    """Applies `attend` to each head of arrays [rows, heads, dim], and joins the results as [rows, heads * dim].

    Running one head at a time keeps its scores in the CPU cache, and limits peak memory.
    """
    attended = lax.map(lambda head: attend(*head), [part.swapaxes(0, 1) for part in parts])
    return attended.swapaxes(0, 1).reshape(attended.shape[1], -1)


def softmax_attention(scores: jax.Array, values: jax.Array, visible: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Takes the softmax of scores [rows, keys] over the `visible` [keys], and multiplies it by values [keys, dim]."""
    scores = jnp.where(visible, scores, -jnp.inf)
    weights = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return contract("qk,kd->qd", weights, values, dtype) / weights.sum(axis=-1, keepdims=True)


def sinusoids(positions: np.ndarray, width: int) -> np.ndarray:
    """Returns position encodings [positions, width], with sines in the even columns and cosines in the odd ones."""
    frequencies = (10000.0 ** (-np.arange(0, width, 2) / width)).astype(np.float32)
    angles = positions.astype(np.float32)[:, None] * frequencies
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(len(positions), width)
