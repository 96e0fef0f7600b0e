"""The gated delta layer: a recurrent mixer. Its state changes only in `commit`, by the tokens that were kept."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.cache import Layout, View
from jaxspec.errors import CheckpointError
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.weights import Compute, unfilled
from jaxspec.ops import delta_rule


@dataclasses.dataclass(frozen=True)
class GatedDeltaConfig:
    key_heads: int
    key_dim: int
    heads: int
    value_dim: int
    taps: int  # Of the convolution.
    epsilon: float

    @property
    def channels(self) -> int:
        """Queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim


class DeltaState(NamedTuple):
    recent: jax.Array  # [slots, taps - 1, channels]: the convolution's latest inputs
    memory: jax.Array  # float32 [slots, heads, key_dim, value_dim]

    def before(self, view: View) -> "DeltaState":
        """The batch's rows. A request that starts at position 0 ignores what its slot's last owner left."""

        def rows(stored: jax.Array) -> jax.Array:
            is_new = jnp.expand_dims(view.starts == 0, tuple(range(1, stored.ndim)))
            return jnp.where(is_new, 0, stored.at[view.slots].get(mode="clip"))

        return DeltaState(rows(self.recent), rows(self.memory))


class DeltaPending(NamedTuple):
    inputs: jax.Array  # [batch, taps - 1 + width, channels]: of the convolution
    keys: jax.Array  # [batch, heads, width, key_dim]
    updates: jax.Array  # [batch, heads, width, value_dim]
    decays: jax.Array  # [batch, heads, width, 1]


class GatedDelta(nnx.Module):
    recurrent = True

    def __init__(self, hidden: int, config: GatedDeltaConfig, compute: Compute):
        if config.heads % config.key_heads:
            raise CheckpointError("linear_num_key_heads must divide linear_num_value_heads.")
        self.config, self.dtype = config, compute.dtype
        heads, value_width = config.heads, config.heads * config.value_dim
        self.in_proj = Linear(hidden, config.channels + value_width + 2 * heads, compute)
        self.conv1d = nnx.Param(unfilled(config.channels, 1, config.taps))
        self.A_log, self.dt_bias = nnx.Param(unfilled(heads)), nnx.Param(unfilled(heads))
        self.norm = RMSNorm(config.value_dim, config.epsilon)
        self.out_proj = Linear(value_width, hidden, compute)

    def init_cache(self, layout: Layout) -> DeltaState:
        config = self.config
        return DeltaState(
            jnp.zeros((layout.slots, config.taps - 1, config.channels), self.dtype),
            jnp.zeros((layout.slots, config.heads, config.key_dim, config.value_dim), jnp.float32),
        )

    def __call__(self, x: jax.Array, state: DeltaState, view: View) -> tuple[jax.Array, DeltaState, DeltaPending]:
        config, (batch, width, _), before = self.config, x.shape, state.before(view)
        projected = self.in_proj(x)
        # A product over the block would carry one token's NaN to the tokens before it, as 0 * NaN.
        is_sound = jnp.isfinite(projected).all(axis=2, keepdims=True)
        projected = jnp.where(is_sound, projected, 0)
        poison = jnp.where(lax.cummax((~is_sound).astype(jnp.int32), axis=1) > 0, jnp.nan, 0)  # [batch, width, 1]

        ends = config.channels, projected.shape[2] - 2 * config.heads, projected.shape[2] - config.heads
        mixed, gates, strengths, steps = jnp.split(projected, ends, axis=2)
        inputs = jnp.concatenate([before.recent, mixed], axis=1)
        queries, keys, values = self._convolve(inputs)
        strengths = jax.nn.sigmoid(strengths.astype(jnp.float32)).mT[..., None]
        decays = (-jnp.exp(self.A_log[...]) * jax.nn.softplus(steps + self.dt_bias[...])).mT[..., None]
        outputs, updates = delta_rule.run(before.memory, queries, keys, values, strengths, decays)

        outputs = self.norm(outputs.swapaxes(1, 2)).reshape(batch, width, -1) * jax.nn.silu(gates)
        pending = DeltaPending(inputs, keys, updates, decays + poison[:, None])
        return self.out_proj((outputs + poison).astype(x.dtype)), state, pending

    def commit(self, state: DeltaState, pending: DeltaPending, view: View, kept: jax.Array) -> DeltaState:
        is_kept = view._replace(counts=kept).is_real(pending.keys.shape[2])[:, None, :, None]
        updates, decays = jnp.where(is_kept, pending.updates, 0), jnp.where(is_kept, pending.decays, 0)
        memory = delta_rule.advance(state.before(view).memory, pending.keys, updates, decays)
        latest = kept[:, None, None] + jnp.arange(self.config.taps - 1)[:, None]
        after = DeltaState(jnp.take_along_axis(pending.inputs, latest, axis=1), memory)
        return jax.tree.map(lambda stored, rows: stored.at[view.slots].set(rows, mode="drop"), state, after)

    def _convolve(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """[batch, taps - 1 + width, channels] to queries, keys and values, each [batch, heads, width, dim]."""
        config, weights = self.config, self.conv1d[...][:, 0]
        batch, width = len(inputs), inputs.shape[1] - config.taps + 1
        mixed = jax.nn.silu(sum(inputs[:, tap : tap + width] * weights[:, tap] for tap in range(config.taps)))
        readers, values = jnp.split(mixed, [2 * config.key_heads * config.key_dim], axis=2)
        readers = readers.reshape(batch, width, -1, config.key_dim).swapaxes(1, 2)
        readers *= lax.rsqrt((readers * readers).sum(axis=3, keepdims=True) + 1e-6)
        queries, keys = jnp.split(jnp.repeat(readers, config.heads // config.key_heads, axis=1), 2, axis=1)
        return queries * config.key_dim**-0.5, keys, values.reshape(batch, width, config.heads, -1).swapaxes(1, 2)
