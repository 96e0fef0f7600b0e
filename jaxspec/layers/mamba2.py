"""The Mamba-2 layer. Its C, B and x are the queries, keys and values of `recurrence`."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.errors import CheckpointError
from jaxspec.layers.linear import Linear
from jaxspec.layers.recurrent import Convolution, Recurrent, StateUpdates, by_head
from jaxspec.layers.weights import Compute, Unrounded, abstract_weight
from jaxspec.ops import recurrence


@dataclasses.dataclass(frozen=True)
class Mamba2Config:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    kernel_size: int  # This is the convolution's.
    step_limits: tuple[float, float]
    epsilon: float
    conv_bias: bool
    projection_bias: bool


class Mamba2(Recurrent):
    def __init__(self, hidden: int, config: Mamba2Config, compute: Compute):
        if config.heads % config.groups:
            raise CheckpointError(f"n_groups ({config.groups}) must divide mamba_num_heads ({config.heads}).")
        self.config, self.shards = config, compute.shards
        heads = self.shards.segment(config.heads, "Mamba heads")
        groups = self.shards.segment(config.groups, "Mamba groups", config.state_size, may_replicate=True)
        inner, self.groups = heads._replace(size=config.head_dim), groups.each
        conv1d = Convolution([inner, groups, groups], config.kernel_size, self.shards, bias=config.conv_bias)
        super().__init__(conv1d, heads.each * inner.size, (heads.each, config.state_size, config.head_dim), compute)
        self.in_proj = Linear(hidden, [inner, inner, groups, groups, heads], compute, bias=config.projection_bias)
        head_split = self.shards.split(0, heads)
        self.A_log, self.D, self.dt_bias = (
            Unrounded(abstract_weight(config.heads), split=head_split) for _ in range(3)
        )
        self.gain = nnx.Param(abstract_weight(config.heads * config.head_dim), split=self.shards.split(0, inner))
        self.out_proj = Linear([inner], hidden, compute, bias=config.projection_bias)

    def mix(self, convolved: jax.Array, unconvolved: jax.Array, ssm_state: jax.Array) -> tuple[jax.Array, StateUpdates]:
        heads, state_size, head_dim = self.ssm_state_shape
        inner = heads * head_dim
        x, keys, queries = jnp.split(convolved, [inner, inner + self.groups * state_size], axis=2)
        keys, queries = (by_head(part, state_size, heads) for part in (keys, queries))
        gates, dt = jnp.split(unconvolved, [inner], axis=2)
        dt = jnp.clip(jax.nn.softplus(dt + self.dt_bias[...]), *self.config.step_limits)
        x, decays = by_head(x, head_dim, heads), by_head(-jnp.exp(self.A_log[...]) * dt, 1, heads)
        outputs, updates = recurrence.run(ssm_state, queries, keys, x * by_head(dt, 1, heads), decays)
        gated = (outputs + self.D[...][:, None, None] * x).swapaxes(1, 2).reshape(gates.shape) * jax.nn.silu(gates)
        return self._normalise_groups(gated) * self.gain[...], StateUpdates(keys, updates, decays)

    def _normalise_groups(self, x: jax.Array) -> jax.Array:
        grouped = x.reshape(*x.shape[:2], self.groups, -1)
        squares = jnp.mean(grouped * grouped, axis=-1, keepdims=True)
        if (shards_per_group := self.shards.count // self.config.groups) > 1:
            by_group = self.shards.gather(squares).reshape(-1, shards_per_group, *squares.shape).mean(axis=1)
            squares = by_group[self.shards.index // shards_per_group]
        return (grouped * lax.rsqrt(squares + self.config.epsilon)).reshape(x.shape)
