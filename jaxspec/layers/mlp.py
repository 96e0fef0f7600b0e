"""The feed-forward block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute

Activation = Callable[[jax.Array], jax.Array]


def gated(gate_up: jax.Array, activation: Activation) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, axis=-1)
    return activation(gate) * up


class GatedMLP(nnx.Module):
    def __init__(
        self, hidden: int, inner: int, compute: Compute, *, bias: bool = False, activation: Activation = jax.nn.silu
    ):
        self.activation = activation
        units = compute.shards.run(inner, "MLP units")
        self.gate_up_proj = Linear(hidden, [units, units], compute, bias=bias)
        self.down_proj = Linear([units], hidden, compute, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(gated(self.gate_up_proj(x), self.activation))
