"""The feed-forward block."""

import jax
from flax import nnx

from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute, Function
from jaxspec.ops.rows import Activation


class GatedMLP(nnx.Module):
    """Computes `down_proj(activation(gate_proj(x)) * up_proj(x))`, sharded along its `inner` units."""

    def __init__(
        self, hidden: int, inner: int, compute: Compute, *, bias: bool = False, activation: Activation = jax.nn.silu
    ):
        self.activation, self.kernels = Function(activation), compute.kernels
        units = compute.shards.segment(inner, "MLP units")
        self.gate_up_proj = Linear(hidden, [units, units], compute, bias=bias)
        self.down_proj = Linear([units], hidden, compute, bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(self.kernels.gate(self.gate_up_proj(x), self.activation.call))
