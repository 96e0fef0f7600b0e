"""A drafter's LM head that reads only its first rows. Tokenizers number their tokens roughly by frequency."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.layers.vocab_embedding import Head

RECENT_TOKENS = 64
MOST_MISSING = 0.2  # Of the recent tokens. Text in another language has more, and gets the whole head.


class TrimmedHead:
    """A `Head` for one batch, whose latest tokens [batch, RECENT_TOKENS] decide whether the trimming suits it."""

    trimmed_size = 0

    def __init__(self, whole: Head, recent: jax.Array, is_real: jax.Array):
        self.whole, self.size, self.shards = whole, whole.trimmed_size, whole.shards
        self.suits = ((recent >= self.size) & is_real).sum() <= MOST_MISSING * is_real.sum()

    def own_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        def trimmed() -> jax.Array:
            logits = self.whole.own_logits(hidden, self.size)
            return jnp.full((*hidden.shape[:-1], vocab_size), -jnp.inf).at[..., : self.size].set(logits)

        return lax.cond(self.suits, trimmed, lambda: self.whole.own_logits(hidden, vocab_size))

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return lax.cond(
            self.suits,
            lambda: self.whole.argmax(hidden, self.size, temperatures, keys),
            lambda: self.whole.argmax(hidden, vocab_size, temperatures, keys),
        )
