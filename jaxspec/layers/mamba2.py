"""The Mamba-2 layer. Its C, B and x are the queries, keys and values of `recurrence`."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.errors import CheckpointError
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import normalise
from jaxspec.layers.recurrent import Changes, Convolution, Recurrent, by_head
from jaxspec.layers.weights import Compute, Unrounded, unfilled
from jaxspec.ops import recurrence


@dataclasses.dataclass(frozen=True)
class Mamba2Config:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    taps: int  # Of the convolution.
    step_limits: tuple[float, float]
    epsilon: float
    conv_bias: bool
    projection_bias: bool


class Mamba2(Recurrent):
    def __init__(self, hidden: int, config: Mamba2Config, compute: Compute):
        if config.heads % config.groups:
            raise CheckpointError(f"n_groups ({config.groups}) must divide mamba_num_heads ({config.heads}).")
        self.config, heads, inner = config, config.heads, config.heads * config.head_dim
        conv1d = Convolution(inner + 2 * config.groups * config.state_size, config.taps, bias=config.conv_bias)
        super().__init__(conv1d, inner, (heads, config.state_size, config.head_dim), compute)
        self.in_proj = Linear(hidden, inner + conv1d.channels + heads, compute, bias=config.projection_bias)
        self.A_log, self.D, self.dt_bias = (Unrounded(unfilled(heads)) for _ in range(3))
        self.gain = nnx.Param(unfilled(inner))
        self.out_proj = Linear(inner, hidden, compute, bias=config.projection_bias)

    def mix(self, convolved: jax.Array, others: jax.Array, memory: jax.Array) -> tuple[jax.Array, Changes]:
        config, heads, inner = self.config, self.config.heads, self.config.heads * self.config.head_dim
        x, keys, queries = jnp.split(convolved, [inner, inner + config.groups * config.state_size], axis=2)
        keys, queries = (by_head(part, config.state_size, heads) for part in (keys, queries))
        gates, steps = jnp.split(others, [inner], axis=2)
        steps = jnp.clip(jax.nn.softplus(steps + self.dt_bias[...]), *config.step_limits)
        x, decays = by_head(x, config.head_dim, heads), by_head(-jnp.exp(self.A_log[...]) * steps, 1, heads)
        outputs, updates = recurrence.run(memory, queries, keys, x * by_head(steps, 1, heads), decays)
        gated = (outputs + self.D[...][:, None, None] * x).swapaxes(1, 2).reshape(gates.shape) * jax.nn.silu(gates)
        normed = normalise(gated.reshape(*gates.shape[:2], config.groups, -1), config.epsilon)
        return normed.reshape(gates.shape) * self.gain[...], Changes(keys, updates, decays)
