"""The Gated DeltaNet layer, which is Qwen3.5's linear attention."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.errors import CheckpointError
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.recurrent import Convolution, Recurrent, StateUpdates, by_head
from jaxspec.layers.weights import Compute, Unrounded, abstract_weight
from jaxspec.ops import recurrence


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    kernel_size: int  # This is the convolution's.
    epsilon: float


class GatedDelta(Recurrent):
    def __init__(self, hidden: int, config: GatedDeltaConfig, compute: Compute):
        if config.heads % config.key_heads:
            raise CheckpointError("linear_num_key_heads must divide linear_num_value_heads.")
        shards = compute.shards
        heads = shards.segment(config.heads, "recurrent heads")
        keys = shards.segment(config.key_heads, "recurrent key heads", config.key_dim, may_replicate=True)
        values, self.key_width = heads._replace(size=config.value_dim), keys.each * config.key_dim
        conv1d = Convolution([keys, keys, values], config.kernel_size, shards, bias=False)
        super().__init__(conv1d, 0, (heads.each, config.key_dim, config.value_dim), compute)
        self.in_proj = Linear(hidden, [keys, keys, values, values, heads, heads], compute)
        self.A_log, self.dt_bias = (
            Unrounded(abstract_weight(config.heads), split=shards.split(0, heads)) for _ in range(2)
        )
        self.norm = RMSNorm(config.value_dim, config.epsilon, compute)
        self.out_proj = Linear([values], hidden, compute)

    def mix(self, convolved: jax.Array, unconvolved: jax.Array, ssm_state: jax.Array) -> tuple[jax.Array, StateUpdates]:
        heads, key_dim, value_dim = self.ssm_state_shape
        queries, keys, values = jnp.split(convolved, [self.key_width, 2 * self.key_width], axis=2)
        queries, keys = (_l2_normalise(by_head(x, key_dim, heads)) for x in (queries, keys))
        gates, betas, dt = jnp.split(unconvolved, [heads * value_dim, heads * value_dim + heads], axis=2)
        decays = by_head(-jnp.exp(self.A_log[...]) * jax.nn.softplus(dt + self.dt_bias[...]), 1, heads)
        values, betas = by_head(values, value_dim, heads), by_head(jax.nn.sigmoid(betas), 1, heads)
        outputs, updates = recurrence.run(ssm_state, queries * key_dim**-0.5, keys, values, decays, betas)
        outputs = self.norm(outputs.swapaxes(1, 2)).reshape(gates.shape) * jax.nn.silu(gates)
        return outputs, StateUpdates(keys, updates, decays)


def _l2_normalise(x: jax.Array) -> jax.Array:
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
