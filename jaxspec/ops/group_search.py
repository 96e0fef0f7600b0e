"""Chooses the scale and zero point with which a group of weights loses least when it is rounded to 4 bits."""

import jax
import jax.numpy as jnp

# The search divides a group's range into each of these numbers of steps. More than 15 steps clip the outliers.
STEPS = tuple(14.5 + 0.25 * candidate for candidate in range(12))


@jax.jit
def search_groups(weights: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns codes [groups, size / 2], scales [groups] and zeros [groups], for weights [groups, size].

    Each candidate rounds the weights, and then fits its scale to them by least squares. The candidate that explains
    the greatest sum of squares wins. A weight that is not finite gives its group the scale NaN.
    """
    low, high = weights.min(axis=1, keepdims=True, initial=0), weights.max(axis=1, keepdims=True, initial=0)
    inverses = jnp.where(high > low, jnp.array(STEPS)[:, None, None] / (high - low), 0)  # [candidates, groups, 1]
    offsets = jnp.clip(jnp.round(7.5 - (high + low) / 2 * inverses), 0, 15)
    levels = jnp.clip(jnp.round(weights * inverses), -offsets, 15 - offsets)
    products = (levels * weights).sum(axis=2, keepdims=True)
    fitted = products / jnp.maximum((levels * levels).sum(axis=2, keepdims=True), 1)
    best = (fitted * products).argmax(axis=0, keepdims=True)
    scales, zeros = (jnp.take_along_axis(array, best, axis=0)[0] for array in (fitted, offsets))
    codes = jnp.clip(jnp.round(weights * jnp.where(scales > 0, 1 / scales, 0)) + zeros, 0, 15).astype(jnp.uint8)
    scales = jnp.where(jnp.isfinite(weights).all(axis=1), scales[:, 0], jnp.nan)
    return codes[:, ::2] | codes[:, 1::2] << 4, scales, zeros[:, 0].astype(jnp.uint8)
