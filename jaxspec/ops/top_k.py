"""A top-k for GPUs, where `lax.top_k` sorts the whole row once k is above 16."""

import jax
import jax.numpy as jnp
from jax import lax

GROUP = 16
MAX_K = 64  # Ranking takes (GROUP * k) ** 2 comparisons, so a larger k is left to `lax.top_k`.


def top_k_without_sort(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns `lax.top_k` of x [rows, size], with no sort and no loop.

    The k largest entries lie in the k groups with the largest maxima, and those groups are found recursively.
    For a row with a NaN, the indices are arbitrary but in range.
    """
    if not 0 < k <= MAX_K:
        return tuple(lax.top_k(x, k))  # type: ignore[return-value]
    rows, size = x.shape
    if size <= GROUP * k:
        values, indices = x, jnp.broadcast_to(jnp.arange(size), x.shape)
    else:
        groups = jnp.pad(x, ((0, 0), (0, -size % GROUP)), constant_values=-jnp.inf).reshape(rows, -1, GROUP)
        _, chosen = top_k_without_sort(groups.max(axis=2), k)
        indices = (chosen[..., None] * GROUP + jnp.arange(GROUP)).reshape(rows, -1)
        values = jnp.take_along_axis(x, indices, axis=1, mode="fill", fill_value=-jnp.inf)

    other, own = values[:, None, :], values[:, :, None]
    ranks = ((other > own) | ((other == own) & (indices[:, None, :] < indices[:, :, None]))).sum(axis=2)
    best = jnp.where(ranks[:, None, :] == jnp.arange(k)[:, None], indices[:, None, :], 0).max(axis=2)
    best = jnp.minimum(best, size - 1)
    return jnp.take_along_axis(x, best, axis=1, mode="promise_in_bounds"), best
