"""RMSNorm, gated activations and RoPE. Each row's result depends on that row alone."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

Activation = Callable[[jax.Array], jax.Array]


def normalise(x: jax.Array, epsilon: float, gain: jax.Array | None = None) -> jax.Array:
    """Divides x by the root mean square of its last axis, in float32, and multiplies it by `gain` if that is given."""
    x32 = x.astype(jnp.float32)
    normalised = x32 * lax.rsqrt(jnp.mean(x32 * x32, axis=-1, keepdims=True) + epsilon)
    return (normalised if gain is None else normalised * gain).astype(x.dtype)


def gate(gate_up: jax.Array, activation: Activation) -> jax.Array:
    """Returns activation(gate) * up for the halves of [..., 2 * size]. It takes `jax.nn.silu` or `jax.nn.gelu`."""
    gates, up = jnp.split(gate_up, 2, axis=-1)
    return activation(gates) * up


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates the first 2 * pairs dimensions of x [batch, width, heads, dim] by angles [batch, width, 1, pairs]."""
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)
