"""The feed-forward block."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute


class GatedMLP(nnx.Module):
    def __init__(self, hidden: int, intermediate: int, compute: Compute, *, bias: bool = False):
        self.gate_up_proj = Linear(hidden, 2 * intermediate, compute, bias=bias)
        self.down_proj = Linear(intermediate, hidden, compute, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up_proj(x), 2, axis=-1)
        return self.down_proj(jax.nn.silu(gate) * up)
