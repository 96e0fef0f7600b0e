"""The chunked scan of Mamba-2 and Gated DeltaNet. All arrays are float32, and their first axes are [batch, heads].

It computes this recurrence on a state S [key_dim, value_dim], for a block of tokens at a time:

    S <- exp(decay) S;   S <- S + key^T update;   output = query S

In Mamba-2 the update is the value. In the delta rule it is beta (value - key S), so within a block the updates
depend on one another, through a triangular system. Either way, the keys, updates and decays give the state after any
prefix of the tokens, which is how rejected drafts are rolled back.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BLOCK = 64
_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def run(
    state: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decays: jax.Array,
    betas: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's output and update, both [batch, heads, width, value_dim].

    Args:
        state: [batch, heads, key_dim, value_dim], before the first token.
        queries, keys: [batch, heads, width, key_dim].
        values: [batch, heads, width, value_dim].
        decays: [batch, heads, width, 1]. They are logarithms, so at most 0.
        betas: [batch, heads, width, 1], the delta rule's update strengths. Mamba-2 passes None.
    """
    inputs, width = (queries, keys, values, decays, betas), keys.shape[2]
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
    """Returns the state after these tokens. A token whose update and decay are zero leaves the state unchanged."""
    is_later = np.triu(np.ones((keys.shape[2],) * 2, np.float32), 1)
    decayed_keys = keys * jnp.exp(_matmul(is_later, decays))
    return state * jnp.exp(decays.sum(axis=2, keepdims=True)) + _matmul(decayed_keys.mT, updates)


def _run_block(
    state: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    decays: jax.Array,
    betas: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    causal = np.tril(np.ones((keys.shape[2],) * 2, np.float32))
    # Entry [t, j] is the decay from token j to token t. Each is summed directly, because a difference of cumulative
    # sums would lose a small decay that follows a large one.
    pair_decay = causal * jnp.exp(_matmul(causal, decays * np.tril(causal, -1)))
    state_decay = jnp.exp(_matmul(causal, decays))
    updates = values
    if betas is not None:
        deltas = betas * (values - state_decay * _matmul(keys, state))
        updates = _matmul(_invert(betas * _matmul(keys, keys.mT) * pair_decay), deltas)
    return state_decay * _matmul(queries, state) + _matmul(_matmul(queries, keys.mT) * pair_decay, updates), updates


def _invert(lower: jax.Array) -> jax.Array:
    """Returns the inverse of I + L, where L is the part of `lower` [..., size, size] below the diagonal.

    Each round merges the inverses of neighbouring diagonal blocks. Unlike a power series, this cannot overflow.
    """
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))

    def off_diagonal_blocks(half: int) -> jax.Array:
        return jnp.where((rows // half % 2 == 1) & (rows // half - columns // half == 1), lower, 0)

    inverse = jnp.eye(size) - off_diagonal_blocks(1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= _matmul(_matmul(inverse, off_diagonal_blocks(2**level)), inverse)
    return inverse
