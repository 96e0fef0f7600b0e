"""A drafter's LM head that scores only the lowest token ids, which in most tokenizers are the most frequent tokens."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.layers.vocab_embedding import Head

RECENT_TOKENS = 64
# The full head runs if more than this share of the recent tokens is outside the trimmed ids, as in another language.
MAX_MISS_RATE = 0.2


class TrimmedHead:
    """A `Head` for one batch. The batch's recent tokens [batch, RECENT_TOKENS] decide whether it is trimmed or full."""

    trimmed_size = 0

    def __init__(self, full_head: Head, recent: jax.Array, is_real: jax.Array):
        self.full_head, self.size, self.shards = full_head, full_head.trimmed_size, full_head.shards
        self.use_trimmed = ((recent >= self.size) & is_real).sum() <= MAX_MISS_RATE * is_real.sum()

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        def trimmed() -> jax.Array:
            logits = self.full_head.local_logits(hidden, self.size)
            return jnp.full((*hidden.shape[:-1], vocab_size), -jnp.inf).at[..., : self.size].set(logits)

        return lax.cond(self.use_trimmed, trimmed, lambda: self.full_head.local_logits(hidden, vocab_size))

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return lax.cond(
            self.use_trimmed,
            lambda: self.full_head.argmax(hidden, self.size, temperatures, keys),
            lambda: self.full_head.argmax(hidden, vocab_size, temperatures, keys),
        )
