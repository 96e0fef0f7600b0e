"""The base of the recurrent layers. Their convolution state and SSM state change only through `commit`."""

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
    conv_state: jax.Array  # [slots, kernel_size - 1, channels]: the convolution's latest inputs
    ssm_state: jax.Array  # float32 [slots, heads, key_dim, value_dim]

    def read(self, view: AttentionMetadata, wait_for: jax.Array) -> "RecurrentState":
        """Returns the state of each row of the batch. A row at position 0 gets zeros, whatever its slot holds."""
        # The barrier delays this gather until `wait_for` is computed. Without it, XLA would copy every layer's rows at
        # once, and keep them in memory from the forward pass until `commit`.
        slots, starts, _ = lax.optimization_barrier((view.slots, view.starts, wait_for))

        def rows(stored: jax.Array) -> jax.Array:
            is_new = jnp.expand_dims(starts == 0, tuple(range(1, stored.ndim)))
            return jnp.where(is_new, 0, stored.at[slots].get(mode="clip"))

        return RecurrentState(rows(self.conv_state), rows(self.ssm_state))

    @property
    def holds_history_in_slots(self) -> bool:
        return True

    def copy_slot(self, source: jax.Array, destination: jax.Array) -> "RecurrentState":
        return jax.tree.map(lambda stored: stored.at[destination].set(stored[source]), self)


class StateUpdates(NamedTuple):
    """Holds each token's change to the SSM state, which `recurrence.advance` applies."""

    keys: jax.Array
    updates: jax.Array
    decays: jax.Array


Pending = tuple[jax.Array, StateUpdates]  # `commit` takes the convolution's inputs and the changes to the SSM state.


class Convolution(nnx.Module):
    """A causal depthwise convolution, followed by SiLU."""

    def __init__(self, channels: Sequence[Segment], kernel_size: int, shards: Shards, *, bias: bool):
        self.channels, self.kernel_size = sum(segment.each * segment.size for segment in channels), kernel_size
        total_channels, split = sum(segment.units * segment.size for segment in channels), shards.split(0, *channels)
        self.weight = nnx.Param(abstract_weight(total_channels, 1, kernel_size), split=split)
        self.bias = nnx.Param(abstract_weight(total_channels), split=split) if bias else None

    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Convolves inputs [batch, kernel_size - 1 + width, channels], and returns float32 [batch, width, channels]."""
        width, weights = inputs.shape[1] - self.kernel_size + 1, self.weight[...][:, 0]
        mixed = sum(inputs[:, tap : tap + width] * weights[:, tap] for tap in range(self.kernel_size))
        return jax.nn.silu(mixed if self.bias is None else mixed + self.bias[...])


class Recurrent(nnx.Module):
    """A recurrent layer. A subclass creates `in_proj` and `out_proj`, and implements `mix`."""

    recurrent = True
    in_proj: Linear
    out_proj: Linear

    def __init__(
        self, conv1d: Convolution, first_channel: int, ssm_state_shape: tuple[int, int, int], compute: Compute
    ):
        """The convolution reads the outputs of `in_proj` from `first_channel` on. All sizes are for one shard.

        `ssm_state_shape` is the shape of one request's SSM state: [heads, key_dim, value_dim].
        """
        self.conv1d, self.first_channel, self.ssm_state_shape = conv1d, first_channel, ssm_state_shape
        self.dtype = compute.dtype

    def project(self, x: jax.Array) -> jax.Array:
        return self.in_proj(x)

    def mix(self, convolved: jax.Array, unconvolved: jax.Array, ssm_state: jax.Array) -> tuple[jax.Array, StateUpdates]:
        """Returns the input of `out_proj` [batch, width, ...] and each token's change to the state.

        `convolved` and `unconvolved` [batch, width, ...] are the outputs of `in_proj` that did and did not go through
        the convolution.
        """
        raise NotImplementedError

    def init_cache(self, cache_config: CacheConfig) -> RecurrentState:
        conv_state = jnp.zeros((cache_config.slots, self.conv1d.kernel_size - 1, self.conv1d.channels), self.dtype)
        return RecurrentState(conv_state, jnp.zeros((cache_config.slots, *self.ssm_state_shape), jnp.float32))

    def __call__(
        self, x: jax.Array, state: RecurrentState, view: AttentionMetadata
    ) -> tuple[jax.Array, RecurrentState, Pending | None]:
        projected = self.project(x)
        if view.continues is None:
            outputs, pending = self._run(projected, state.read(view, x))
            return self.out_proj(outputs.astype(x.dtype)), state, pending

        # A row of a packed chunk may start from the state that the row before it leaves. So the rows run in turn, and
        # each is committed at once, which is safe because no prompt token is ever rejected.
        def run_row(state: RecurrentState, inputs: tuple) -> tuple[RecurrentState, jax.Array]:
            row, row_view = jax.tree.map(lambda part: part[None], inputs)
            outputs, pending = self._run(row, state.read(row_view, row))
            return self.commit(state, pending, row_view, row_view.counts), outputs[0]

        state, outputs = lax.scan(run_row, state, (projected, view))
        return self.out_proj(outputs.astype(x.dtype)), state, None

    def _run(self, projected: jax.Array, previous: RecurrentState) -> tuple[jax.Array, Pending]:
        """Takes the output of `in_proj` [batch, width, ...], and returns the input of `out_proj`."""
        # A matmul over the block would spread one token's NaN to earlier tokens, because 0 * NaN is NaN. So a token
        # that is not finite is zeroed here, and NaN is added afterwards to that token and the later ones only.
        is_finite = jnp.isfinite(projected).all(axis=2, keepdims=True)
        nan_mask = jnp.where(lax.cummax((~is_finite).astype(jnp.int32), axis=1) > 0, jnp.nan, 0)  # [batch, width, 1]
        ends = self.first_channel, self.first_channel + self.conv1d.channels
        leading, channels, trailing = jnp.split(jnp.where(is_finite, projected, 0), ends, axis=2)

        inputs = jnp.concatenate([previous.conv_state, channels], 1)
        unconvolved = jnp.concatenate([leading, trailing], 2)
        outputs, changes = self.mix(self.conv1d(inputs), unconvolved.astype(jnp.float32), previous.ssm_state)
        return outputs + nan_mask, (inputs, changes._replace(decays=changes.decays + nan_mask[:, None]))

    def commit(
        self, state: RecurrentState, pending: Pending | None, view: AttentionMetadata, kept: jax.Array
    ) -> RecurrentState:
        """Advances each row's state over its first `kept` tokens, so that rejected drafts leave no trace."""
        if pending is None:
            return state
        inputs, (keys, updates, decays) = pending
        is_kept = view._replace(counts=kept).is_real(keys.shape[2])[:, None, :, None]
        updates, decays = jnp.where(is_kept, updates, 0), jnp.where(is_kept, decays, 0)
        ssm_state = recurrence.advance(state.read(view, decays).ssm_state, keys, updates, decays)
        latest = kept[:, None, None] + jnp.arange(self.conv1d.kernel_size - 1)[:, None]
        committed = RecurrentState(jnp.take_along_axis(inputs, latest, axis=1), ssm_state)
        return jax.tree.map(lambda stored, rows: stored.at[view.slots].set(rows, mode="drop"), state, committed)


def by_head(x: jax.Array, size: int, heads: int) -> jax.Array:
    """Reshapes [batch, width, groups * size] to [batch, heads, width, size], repeating each group for its heads."""
    grouped = x.reshape(*x.shape[:2], -1, size).swapaxes(1, 2)
    return jnp.repeat(grouped, heads // grouped.shape[1], axis=1)
