"""Sampling noise as a pure function of (seed, sample index, predicted position, token id).

The hash is elementwise integer arithmetic, so XLA and the Pallas kernels run these same functions, and each vocabulary
tile can compute its own noise. cpu_kernels/argmax.h repeats them in C++.
"""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


def request_key(seed: int, sample_index: int) -> np.ndarray:
    """Returns the uint32 [2] key of one sample of one request."""
    return np.random.SeedSequence(seed % 2**64, spawn_key=(sample_index,)).generate_state(2)


def first_sample_keys(seeds: jax.Array) -> jax.Array:
    """Returns `request_key(seed, 0)` [batch, 2] for traced seeds: uint32 [batch, 2], with the low word first.

    These are the steps and constants of `SeedSequence`, which hashes its words into a pool of four and mixes them.
    """

    def hasher(start: int, factor: int) -> Callable[[jax.Array], jax.Array]:
        constants = (np.uint32(start * factor**power % 2**32) for power in itertools.count())
        pairs = itertools.pairwise(constants)

        def hash_next(word: jax.Array) -> jax.Array:
            mask, multiplier = next(pairs)
            return fold((word ^ mask) * multiplier)

        return hash_next

    def fold(x: jax.Array) -> jax.Array:
        return x ^ (x >> 16)

    hash_in, hash_out, zero = hasher(0x43B0D7E5, 0x931E8875), hasher(0x8B51F9DD, 0x58F38DED), 0 * seeds[:, 0]
    words = [*map(hash_in, (seeds[:, 0], seeds[:, 1], zero, zero)), zero]  # The fifth word is the sample index.
    for source, pooled in itertools.product(range(5), range(4)):
        if source != pooled:
            words[pooled] = fold(np.uint32(0xCA01F9DD) * words[pooled] - np.uint32(0x4973F715) * hash_in(words[source]))
    return jnp.stack([hash_out(word) for word in words[:2]], axis=1)


def position_keys(request_keys: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns a key [batch, width, 2] for each position [batch, width], from the requests' keys [batch, 2]."""
    counters = 2 * positions[..., None] + jnp.arange(2)
    return _random_bits(request_keys[:, None, :1], request_keys[:, None, 1:], counters)


def gumbel(
    key_low: jax.Array, key_high: jax.Array, token_ids: jax.Array, log1p: Callable[[jax.Array], jax.Array] = jnp.log1p
) -> jax.Array:
    """Returns standard Gumbel noise in float32, from the two words of a position's key. The arguments broadcast."""
    bits = _random_bits(key_low, key_high, token_ids)
    uniform = ((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31
    # Floats are most precise near 0. With log1p, those values become the largest noise, which decides the sample.
    return -jnp.log(-log1p(-jnp.minimum(uniform, 1 - 2.0**-24)))


def _random_bits(key_low: jax.Array, key_high: jax.Array, counter: jax.Array) -> jax.Array:
    return _mix(_mix(counter.astype(jnp.uint32) + key_low) ^ key_high)


def _mix(x: jax.Array) -> jax.Array:
    """Applies MurmurHash3's finaliser, a bijection of uint32 in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
