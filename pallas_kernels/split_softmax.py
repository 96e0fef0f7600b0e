"""How both backends' attention kernels split the keys, and the arithmetic of the online softmax over them.

The keys are cut into stripes of STRIPE positions, which are dealt to the splits in turn. So a key's split depends on
its position alone, a short sequence leaves most splits empty, and a long one gives each the same work. Every split is
summed from zero, and the splits are merged in order. One program may do all of that, or each split may have its own
program, followed by a merge kernel. The bits of a token's result are the same either way, and in any batch.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

STRIPE = 256
MAX_SPLITS = 16  # With 8 KV heads, one long sequence then has a program on nearly every multiprocessor of an H100.
LOWEST = float(jnp.finfo(jnp.float32).min)


def count_splits(capacity: int, window: int | None) -> int:
    """Returns the number of splits for sequences of up to `capacity` keys. A window covers only a few stripes."""
    return min(MAX_SPLITS, pl.cdiv(capacity, STRIPE), pl.cdiv(window, STRIPE) + 1 if window else MAX_SPLITS)


def runs_splits_in_parallel(batch: int, width: int) -> bool:
    """A large prompt chunk fills the GPU with its queries alone, and its partial results would be large.

    A packed chunk has rows of 16 tokens. So has a DFlash block, which therefore counts as a chunk in a large batch.
    """
    return width < 16 or batch * width <= 128


class Mask(NamedTuple):
    """Says which keys the new tokens of one sequence see. Tokens are counted from the first new one."""

    start: jax.Array
    real_tokens: jax.Array
    anchor: jax.Array | None
    capacity: int
    window: int | None
    causal: bool

    def begin(self, token: jax.Array) -> jax.Array:
        position = self.start + token if self.anchor is None else jnp.minimum(self.start + token, self.anchor)
        return jnp.maximum(position + 1 - self.window, 0) if self.window else token * 0

    def end(self, token: jax.Array) -> jax.Array:
        """Returns the position after the last key that the token sees, or 0 for padding."""
        end = self.start + (token + 1 if self.causal else self.real_tokens)
        return jnp.where(token < self.real_tokens, jnp.minimum(end, self.capacity), 0)

    def span(self, first_token: jax.Array, last_token: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the begin and the end of the keys that any token in this range sees."""
        last_real_token = jnp.maximum(jnp.minimum(last_token, self.real_tokens - 1), first_token)
        return self.begin(first_token), self.end(last_real_token)


class Split(NamedTuple):
    """Numbers the blocks of keys that belong to one split, from 0."""

    number: jax.Array
    splits: int
    block_size: int

    def blocks_between(self, begin: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the range of this split's blocks that hold a position from `begin` up to `end`."""
        first, last = self._keys_before(begin), self._keys_before(end)
        return lax.div(first, self.block_size), lax.div(last + self.block_size - 1, self.block_size)

    def first_position(self, block: jax.Array) -> jax.Array:
        key = block * self.block_size
        return (lax.div(key, STRIPE) * self.splits + self.number) * STRIPE + lax.rem(key, STRIPE)

    def _keys_before(self, position: jax.Array) -> jax.Array:
        rounds, rest = lax.div(position, self.splits * STRIPE), lax.rem(position, self.splits * STRIPE)
        return rounds * STRIPE + jnp.minimum(jnp.maximum(rest - self.number * STRIPE, 0), STRIPE)


def count_used_splits(end: jax.Array, splits: int) -> jax.Array:
    return jnp.minimum(lax.div(end + STRIPE - 1, STRIPE), splits)


class Partial(NamedTuple):
    """The softmax over some of the keys, before its division. A key's weight is 2 ** (its score in base 2 - shift).

    The shift is the largest score, cut to a whole number. Every rescaling is then an exact multiplication by a power
    of two, so it makes no difference which multiplications a compiler fuses with additions.
    """

    shift: jax.Array  # [rows]
    total: jax.Array  # [rows], the sum of the weights
    weighted: jax.Array  # [rows, columns], the sum of the values times their weights

    @classmethod
    def empty(cls, *shape: int) -> "Partial":
        rows = shape[0]
        return cls(jnp.full(rows, LOWEST, jnp.float32), jnp.zeros(rows, jnp.float32), jnp.zeros(shape, jnp.float32))

    def add_block(
        self, products: jax.Array, visible: jax.Array, scale: float, add_values: Callable[..., jax.Array]
    ) -> "Partial":
        """Adds a block of keys, given their products [rows, keys] with the queries.

        `add_values(factor, weights)` returns `self.weighted` times a factor [rows], plus the product of the weights and
        the block's values. A kernel may thus update a few columns at a time.
        """
        scores = jnp.where(visible, products * (scale * math.log2(math.e)), -jnp.inf)
        shift = jnp.maximum(self.shift, _truncate(scores.max(axis=1)))
        weights = jnp.exp2(scores - per_row(shift, scores))
        factor = self._factor_to(shift)
        return Partial(shift, self.total * factor + weights.sum(axis=1), add_values(factor, weights))

    def merge(self, other: "Partial") -> "Partial":
        shift = jnp.maximum(self.shift, other.shift)
        left, right = self._shifted_to(shift), other._shifted_to(shift)
        return Partial(shift, left.total + right.total, left.weighted + right.weighted)

    def result(self, sinks: jax.Array | None) -> jax.Array:
        """Returns the attention output, which is zero for a row that saw no key.

        The sinks [rows] join here, after the last merge, so each counts once. One whose weight overflows gives zeros.
        """
        total = self.total
        if sinks is not None:
            # The maximum keeps a compiler from fusing the multiplication with the subtraction in only some kernels.
            total += jnp.exp2(jnp.maximum(sinks * math.log2(math.e), LOWEST) - self.shift)
        return self.weighted * per_row(1 / jnp.where(total == 0, 1, total), self.weighted)

    def _shifted_to(self, shift: jax.Array) -> "Partial":
        factor = self._factor_to(shift)
        return Partial(shift, self.total * factor, self.weighted * per_row(factor, self.weighted))

    def _factor_to(self, shift: jax.Array) -> jax.Array:
        # This builds the power of two from its exponent bits, because `exp2` need not be exact. 2 ** -127 becomes 0.
        exponent = jnp.maximum(self.shift - shift, -127).astype(jnp.int32)
        return lax.bitcast_convert_type((exponent + 127) * 2**23, jnp.float32)


def per_row(x: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats x along the further axes of `like`. Mosaic GPU cannot broadcast an axis of size 1."""
    return lax.broadcast_in_dim(x, like.shape, tuple(range(x.ndim)))


def _truncate(x: jax.Array) -> jax.Array:
    """The two backends have no rounding operation in common. Every float32 from 2 ** 23 on is whole already."""
    return jnp.where(jnp.abs(x) < 2**23, x.astype(jnp.int32).astype(jnp.float32), x)
