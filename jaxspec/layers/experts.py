"""Mixture-of-experts layers. A forward pass reads only the experts that its non-padding tokens are routed to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.distributed.sharding import Segment
from jaxspec.errors import CheckpointError
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute, Function, Matrix, abstract_weight
from jaxspec.ops.rows import Activation


class Routing(NamedTuple):
    experts: jax.Array  # [tokens, per_token]
    shares: jax.Array  # float32 [tokens, per_token]: the routing weights


class Experts(nnx.Module):
    """Holds `count` expert MLPs of `inner` units each, for a `SparseMLP`. Each token is routed to `per_token` of them.

    An expert is a `GatedMLP` without biases, or `down_proj(activation(up_proj(x)))` if `is_gated` is false.
    """

    def __init__(
        self,
        hidden: int,
        inner: int,
        count: int,
        per_token: int,
        compute: Compute,
        activation: Activation = jax.nn.silu,
        *,
        is_gated: bool = True,
    ):
        if not 1 <= per_token <= count:
            raise CheckpointError(f"A token cannot be routed to {per_token} of {count} experts.")
        self.count, self.per_token, self.shards = count, per_token, compute.shards
        self.kernels, self.activation, self.is_gated = compute.kernels, Function(activation), is_gated
        # Every shard holds a slice of every expert, so the work is even whichever experts are chosen.
        up_outputs, down_inputs = self._segments(inner)
        self.up_width = sum(segment.each * segment.size for segment in up_outputs)
        up_shape = count, (2 if is_gated else 1) * inner, hidden
        self.up_proj = Matrix(abstract_weight(*up_shape), split=self.shards.split(1, *up_outputs))
        self.down_proj = Matrix(abstract_weight(count, hidden, inner), split=self.shards.split(2, down_inputs))

    def route(self, logits: jax.Array, *, renormalise: bool = True) -> Routing:
        """Returns each token's top experts and their weights, given the router's logits [..., count]."""
        weights, experts = lax.top_k(jax.nn.softmax(logits.reshape(-1, self.count).astype(jnp.float32)), self.per_token)
        return Routing(experts, weights / weights.sum(axis=1, keepdims=True) if renormalise else weights)

    def __call__(self, x: jax.Array, routing: Routing) -> jax.Array:
        """Returns the weighted sum of the experts' outputs for x [..., hidden]. All-zero padding uses no expert."""
        hidden = x.shape[-1]
        tokens = x.reshape(-1, hidden)
        experts = jnp.where((tokens != 0).any(axis=1, keepdims=True), routing.experts, -1).ravel()
        rows = jnp.repeat(tokens, self.per_token, axis=0)
        up = self.kernels.expert_matmul(rows, self.up_proj.get_value(), experts, self.up_width)
        outputs = self._project_down(self._activate(up, experts).astype(x.dtype), experts, hidden)
        output = (outputs.reshape(len(tokens), self.per_token, hidden) * routing.shares[..., None]).sum(axis=1)
        return self.shards.sum(output).reshape(x.shape).astype(x.dtype)

    # A family whose experts differ overrides the methods below. `experts` [rows] is -1 for a row of padding.

    def _segments(self, inner: int) -> tuple[list[Segment], Segment]:
        """Returns how the outputs of `up_proj` and the inputs of `down_proj` are sharded. A gate's rows come first."""
        units = self.shards.segment(inner, "units of an expert")
        return [units] * (2 if self.is_gated else 1), units

    def _activate(self, up: jax.Array, experts: jax.Array) -> jax.Array:
        """Returns this shard's inner units [rows, units], given float32 up [rows, up_width]."""
        return self.kernels.gate(up, self.activation.call) if self.is_gated else self.activation.call(up)

    def _project_down(self, inner: jax.Array, experts: jax.Array, hidden: int) -> jax.Array:
        """Returns this shard's term of the experts' outputs, as float32 [rows, hidden]."""
        return self.kernels.expert_matmul(inner, self.down_proj.get_value(), experts, hidden)


class SparseMLP(nnx.Module):
    """An MoE block: a linear router, its experts, and optionally a gated shared expert that runs on every token.

    Args:
        hidden: The size of the input and the output.
        experts: The routed experts. A token uses those with the largest softmax of the router `gate`.
        compute: How the layer runs.
        renormalise: Scale the chosen experts' routing weights to sum to 1.
        shared_inner: The units of `shared_expert`, whose output is scaled by the sigmoid of `shared_expert_gate`. With
            0 there is none.
    """

    def __init__(self, hidden: int, experts: Experts, compute: Compute, *, renormalise: bool, shared_inner: int = 0):
        self.experts, self.renormalise = experts, renormalise
        self.gate = Linear(hidden, experts.count, compute, is_sensitive=True)
        self.shared_expert = GatedMLP(hidden, shared_inner, compute) if shared_inner else None
        self.shared_expert_gate = Linear(hidden, 1, compute, is_sensitive=True) if shared_inner else None

    def __call__(self, x: jax.Array) -> jax.Array:
        output = self.experts(x, self.experts.route(self.gate(x), renormalise=self.renormalise))
        if self.shared_expert is None or self.shared_expert_gate is None:
            return output
        return output + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)
