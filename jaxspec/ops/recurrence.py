"""A decaying matrix state, a block of tokens at a time. All arrays are float32, and lead with [batch, heads].

Token by token, with a state S [key_dim, value_dim]:

    S <- exp(decay) S;   S <- S + key^T update;   output = query S

In Mamba-2 the update is the value. In the delta rule it is strength (value - key S), so within a block the updates
depend on one another, through a triangular system. Either way, keys, updates and decays give the state after any
number of the tokens, which is how it rolls back.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 64
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def run(
    state: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decays: jax.Array,
    strengths: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each token's output and update, both [batch, heads, width, value_dim].

    Args:
        state: [batch, heads, key_dim, value_dim], before the first token.
        queries, keys: [batch, heads, width, key_dim].
        values: [batch, heads, width, value_dim].
        decays: [batch, heads, width, 1]. They are logarithms, so at most 0.
        strengths: [batch, heads, width, 1], for the delta rule.
    """
    inputs, width = (queries, keys, values, decays, strengths), keys.shape[2]
    if width <= BLOCK:
        return _run_block(state, *inputs)

    def split(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x, ((0, 0), (0, 0), (0, -width % BLOCK), (0, 0)))
        return jnp.moveaxis(padded.reshape(*x.shape[:2], -1, BLOCK, x.shape[3]), 2, 0)

    def next_block(state: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        _, keys, _, decays, _ = block
        outputs, updates = _run_block(state, *block)
        return advance(state, keys, updates, decays), (outputs, updates)

    _, results = lax.scan(next_block, state, jax.tree.map(split, inputs))
    outputs, updates = (jnp.moveaxis(x, 0, 2).reshape(*values.shape[:2], -1, values.shape[3]) for x in results)
    return outputs[:, :, :width], updates[:, :, :width]


def advance(state: jax.Array, keys: jax.Array, updates: jax.Array, decays: jax.Array) -> jax.Array:
    """The state after these tokens. One whose update and decay are zero leaves it alone."""
    later = np.triu(np.ones((keys.shape[2],) * 2, np.float32), 1)
    faded_keys = keys * jnp.exp(_product(later, decays))
    return state * jnp.exp(decays.sum(axis=2, keepdims=True)) + _product(faded_keys.mT, updates)


def _run_block(
    state: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decays: jax.Array,
    strengths: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    so_far = np.tril(np.ones((keys.shape[2],) * 2, np.float32))
    # From token j to token t. Summed directly: a difference of running sums loses a small decay behind a large one.
    fading = so_far * jnp.exp(_product(so_far, decays * np.tril(so_far, -1)))
    state_fading = jnp.exp(_product(so_far, decays))
    updates = values
    if strengths is not None:
        unexpected = strengths * (values - state_fading * _product(keys, state))
        updates = _product(_invert(strengths * _product(keys, keys.mT) * fading), unexpected)
    return state_fading * _product(queries, state) + _product(_product(queries, keys.mT) * fading, updates), updates


def _invert(lower: jax.Array) -> jax.Array:
    """The inverse of the identity plus the part of [..., size, size] below the diagonal.

    The inverses of the diagonal blocks double in size each round. Unlike a power series, this cannot overflow.
    """
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))

    def joining(half: int) -> jax.Array:
        return jnp.where((rows // half % 2 == 1) & (rows // half - columns // half == 1), lower, 0)

    inverse = jnp.eye(size) - joining(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _product(_product(inverse, joining(2**level)), inverse)
    return inverse
