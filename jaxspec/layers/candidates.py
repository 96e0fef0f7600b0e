"""Sampling among a few candidate tokens, which are given as ids and logits of the same shape [..., candidates]."""

import math

import jax
import jax.numpy as jnp

from jaxspec.distributed.sharding import Shards
from jaxspec.numerics import noise
from jaxspec.ops.kernels import Kernels


def largest(logits: jax.Array, count: int, shards: Shards, kernels: Kernels) -> tuple[jax.Array, jax.Array]:
    """Returns the ids and values of the largest of all shards' logits [..., vocab]. Shards exchange only their own."""
    shape = *logits.shape[:-1], count
    values, ids = kernels.top_k(logits.reshape(math.prod(shape[:-1]), -1), count)
    if shards.count > 1:
        values, ids = (jnp.concatenate(list(shards.gather(part)), axis=1) for part in (values, ids))
        values, indices = kernels.top_k(values, count)
        ids = jnp.take_along_axis(ids, indices, axis=1)
    return ids.reshape(shape), values.reshape(shape)


def dense_logits(ids: jax.Array, logits: jax.Array, vocab_size: int) -> jax.Array:
    """Returns logits [..., vocab_size], with -inf for the tokens that are not candidates."""
    *shape, count = ids.shape
    ids, logits = ids.reshape(-1, count), logits.reshape(-1, count)
    dense = jnp.full((len(ids), vocab_size), -jnp.inf).at[jnp.arange(len(ids))[:, None], ids].set(logits)
    return dense.reshape(*shape, vocab_size)


def noisy_argmax(
    ids: jax.Array, logits: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `ops.argmax.noisy_argmax` of the `dense_logits`. A candidate gets the noise of its token id."""
    scores = logits + temperatures[..., None] * noise.gumbel(keys[..., :1], keys[..., 1:], ids)
    best = scores.max(axis=-1)
    # XLA may compute the scores twice and round them differently, so that none equals `best`.
    # The argmax therefore always counts as a candidate.
    is_argmax = jnp.arange(scores.shape[-1]) == scores.argmax(axis=-1, keepdims=True)
    winners = jnp.where(is_argmax | (scores == best[..., None]), ids, vocab_size).min(axis=-1)
    return jnp.where(best > -jnp.inf, winners, 0), best
