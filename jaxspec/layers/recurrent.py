"""What recurrent mixers share: a short convolution and a matrix state, which change only in `commit`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.distributed.sharding import Segment, Shards
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.linear import Linear
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.ops import recurrence


class RecurrentState(NamedTuple):
    recent: jax.Array  # [slots, taps - 1, channels]: the convolution's latest inputs
    memory: jax.Array  # float32 [slots, heads, key_dim, value_dim]

    def before(self, view: AttentionMetadata, needed_with: jax.Array) -> "RecurrentState":
        """The batch's rows. A request that starts at position 0 ignores what its slot's last owner left."""
        # Without the barrier, XLA would copy every layer's rows at once, and keep them from the forward pass to commit.
        slots, starts, _ = lax.optimization_barrier((view.slots, view.starts, needed_with))

        def rows(stored: jax.Array) -> jax.Array:
            is_new = jnp.expand_dims(starts == 0, tuple(range(1, stored.ndim)))
            return jnp.where(is_new, 0, stored.at[slots].get(mode="clip"))

        return RecurrentState(rows(self.recent), rows(self.memory))

    @property
    def holds_history_in_slots(self) -> bool:
        return True

    def copy_slot(self, source: jax.Array, destination: jax.Array) -> "RecurrentState":
        return jax.tree.map(lambda stored: stored.at[destination].set(stored[source]), self)


class Changes(NamedTuple):
    """What each token does to the memory. See `recurrence.advance`."""

    keys: jax.Array
    updates: jax.Array
    decays: jax.Array


class Convolution(nnx.Module):
    """Causal and depthwise, followed by SiLU."""

    def __init__(self, channels: Sequence[Segment], taps: int, shards: Shards, *, bias: bool):
        self.channels, self.taps = sum(run.each * run.size for run in channels), taps
        whole, split = sum(run.units * run.size for run in channels), shards.split(0, *channels)
        self.weight = nnx.Param(abstract_weight(whole, 1, taps), split=split)
        self.bias = nnx.Param(abstract_weight(whole), split=split) if bias else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """[batch, taps - 1 + width, channels] to float32 [batch, width, channels]."""
        width, weights = inputs.shape[1] - self.taps + 1, self.weight[...][:, 0]
        mixed = sum(inputs[:, tap : tap + width] * weights[:, tap] for tap in range(self.taps))
        return jax.nn.silu(mixed if self.bias is None else mixed + self.bias[...])


class Recurrent(nnx.Module):
    """A subclass makes the two projections, and implements `mix`."""

    recurrent = True
    in_proj: Linear
    out_proj: Linear

    def __init__(self, conv1d: Convolution, first_channel: int, memory_shape: tuple[int, int, int], compute: Compute):
        """The convolution takes the projection's outputs from `first_channel` on. Sizes are one shard's."""
        self.conv1d, self.first_channel, self.memory_shape = conv1d, first_channel, memory_shape
        self.dtype = compute.dtype

    def mix(self, convolved: jax.Array, others: jax.Array, memory: jax.Array) -> tuple[jax.Array, Changes]:
        """From the convolved and the other projected channels, to the input of `out_proj`: all [batch, width, ...]."""
        raise NotImplementedError

    def init_cache(self, cache_config: CacheConfig) -> RecurrentState:
        recent = jnp.zeros((cache_config.slots, self.conv1d.taps - 1, self.conv1d.channels), self.dtype)
        return RecurrentState(recent, jnp.zeros((cache_config.slots, *self.memory_shape), jnp.float32))

    def __call__(
        self, x: jax.Array, state: RecurrentState, view: AttentionMetadata
    ) -> tuple[jax.Array, RecurrentState, tuple[jax.Array, Changes]]:
        projected, before = self.in_proj(x), state.before(view, x)
        # A product over the block would carry one token's NaN to the tokens before it, as 0 * NaN.
        is_sound = jnp.isfinite(projected).all(axis=2, keepdims=True)
        poison = jnp.where(lax.cummax((~is_sound).astype(jnp.int32), axis=1) > 0, jnp.nan, 0)  # [batch, width, 1]
        ends = self.first_channel, self.first_channel + self.conv1d.channels
        leading, channels, trailing = jnp.split(jnp.where(is_sound, projected, 0), ends, axis=2)

        inputs, others = jnp.concatenate([before.recent, channels], 1), jnp.concatenate([leading, trailing], 2)
        outputs, changes = self.mix(self.conv1d(inputs), others.astype(jnp.float32), before.memory)
        pending = inputs, changes._replace(decays=changes.decays + poison[:, None])
        return self.out_proj((outputs + poison).astype(x.dtype)), state, pending

    def commit(
        self, state: RecurrentState, pending: tuple[jax.Array, Changes], view: AttentionMetadata, kept: jax.Array
    ) -> RecurrentState:
        inputs, (keys, updates, decays) = pending
        is_kept = view._replace(counts=kept).is_real(keys.shape[2])[:, None, :, None]
        updates, decays = jnp.where(is_kept, updates, 0), jnp.where(is_kept, decays, 0)
        memory = recurrence.advance(state.before(view, decays).memory, keys, updates, decays)
        latest = kept[:, None, None] + jnp.arange(self.conv1d.taps - 1)[:, None]
        after = RecurrentState(jnp.take_along_axis(inputs, latest, axis=1), memory)
        return jax.tree.map(lambda stored, rows: stored.at[view.slots].set(rows, mode="drop"), state, after)


def by_head(x: jax.Array, size: int, heads: int) -> jax.Array:
    """[batch, width, groups * size] to [batch, heads, width, size]. Neighbouring heads share a group."""
    grouped = x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)
    return jnp.repeat(grouped, heads // grouped.shape[1], axis=1)
