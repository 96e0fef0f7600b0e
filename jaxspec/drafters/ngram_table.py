"""A hash table from n-grams to the token that last followed each. Its cost does not depend on the context's length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxspec.config import CacheConfig
from jaxspec.drafters.base import MAX_UNROLLED_ITERATIONS, Verified
from jaxspec.sampling.sequences import Sequences

# Each kind of match has a length, is from the same request or from any, and was right this often in a replay of
# SmolLM2-360M's answers to Spec-Bench questions.
MATCHES = (
    (1, False, 0.13),
    (2, False, 0.18),
    (1, True, 0.24),
    (4, False, 0.33),
    (2, True, 0.49),
    (8, False, 0.58),
    (4, True, 0.68),
    (8, True, 0.87),
)
LENGTHS, IS_OWN, RATES = map(np.array, zip(*MATCHES, strict=True))
LONGEST = int(LENGTHS.max())
CONFIDENCES = np.array([0, *RATES], np.float32)  # Kind 0 is no match, and kind k is MATCHES[k - 1].
MOST_ENTRIES = 2**20  # These take 8 MB, and hold about the latest 100,000 tokens.
# A kind's hash is a weighted sum of its tokens. The tokens before its n-gram have the weight 0.
_ODD = np.random.RandomState(0).randint(0, 2**32, (len(MATCHES), LONGEST + 1), np.uint32) | np.uint32(1)
TOKEN_WEIGHTS, OWNER_WEIGHTS = _ODD[:, 1:] * (np.arange(LONGEST, 0, -1) <= LENGTHS[:, None]), _ODD[:, 0]


class NGramTable(NamedTuple):
    """A new entry replaces the one in its place. That, or a collision of hashes, costs a draft and nothing else."""

    entries: jax.Array  # uint32 [size, 2]: an n-gram's hash, and the token after it
    is_shared: jax.Array  # bool []: whether a request may match the text of other requests

    @classmethod
    def empty(cls, layout: CacheConfig) -> "NGramTable":
        size = min(MOST_ENTRIES, 128 * layout.slots * layout.max_context)
        return cls(jnp.zeros((size, 2), jnp.uint32), jnp.asarray(layout.reuse_prefixes))

    def record(self, rows: Sequences, verified: Verified) -> "NGramTable":
        """Stores the token that followed each of the kept tokens, under each n-gram that ends there."""
        view, offsets = verified.view, np.arange(verified.tokens.shape[1])
        text = jnp.concatenate([_tokens_before(rows, view.starts, LONGEST - 1), verified.tokens], axis=1)
        hashes = self._hashes(text[:, offsets[:, None] + np.arange(LONGEST)], rows.serial[:, None])
        places = jnp.where((offsets < view.counts[:, None])[..., None], self._places(hashes), len(self.entries))
        following = jnp.broadcast_to(verified.following[..., None].astype(jnp.uint32), hashes.shape)
        return self._replace(entries=self.entries.at[places].set(jnp.stack([hashes, following], -1), mode="drop"))

    def continue_rows(self, rows: Sequences, depth: int) -> tuple[jax.Array, jax.Array]:
        """Returns tokens [batch, depth] to follow each row, and the kind of match [batch, depth] that gave each."""

        def look_up(window: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            found = self.entries[self._places(hashes := self._hashes(window, rows.serial))]  # [batch, kinds, 2]
            kind = jnp.where(found[..., 0] == hashes, 1 + np.arange(len(MATCHES)), 0).max(axis=1)
            token = jnp.take_along_axis(found[..., 1], kind[:, None] - 1, axis=1, mode="clip").astype(jnp.int32)
            return jnp.concatenate([window[:, 1:], token], axis=1), (token[:, 0], kind)

        window = _tokens_before(rows, rows.length, LONGEST)
        _, (tokens, kinds) = lax.scan(look_up, window, length=depth, unroll=MAX_UNROLLED_ITERATIONS)
        return tokens.T, kinds.T

    def _hashes(self, windows: jax.Array, serials: jax.Array) -> jax.Array:
        """Takes the latest tokens [..., LONGEST] and their requests' serials [...]. Returns uint32 [..., kinds]."""
        owners = jnp.where(IS_OWN | ~self.is_shared, serials[..., None], 0).astype(jnp.uint32)
        sums = (windows[..., None, :].astype(jnp.uint32) * TOKEN_WEIGHTS).sum(axis=-1) + (owners + 1) * OWNER_WEIGHTS
        mixed = (sums ^ sums >> 16) * np.uint32(0x9E3779B1)
        return mixed ^ mixed >> 15

    def _places(self, hashes: jax.Array) -> jax.Array:
        return (hashes % len(self.entries)).astype(jnp.int32)


def _tokens_before(rows: Sequences, ends: jax.Array, count: int) -> jax.Array:
    """Returns the tokens [batch, count] before the positions ends [batch], with -1 before the start of a row."""
    return jnp.where(ends[:, None] + np.arange(-count, 0) >= 0, rows.read(ends - count, count), -1)
