"""A drafter's embedding and LM head."""

import jax
from flax import nnx

from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.models.base import Target


class Vocabulary(nnx.Module):
    """Uses the target's embedding or LM head where the drafter has none of its own."""

    def __init__(
        self,
        embed_tokens: VocabEmbedding | None = None,
        lm_head: VocabEmbedding | None = None,
        *,
        head_is_copy: bool = False,
    ):
        """`head_is_copy` says that `lm_head` is a quantised copy of the target's."""
        self.embed_tokens, self.lm_head, self.head_is_copy = embed_tokens, lm_head, head_is_copy

    def embed(self, target: Target, tokens: jax.Array) -> jax.Array:
        return (target if self.embed_tokens is None else self.embed_tokens).embed(tokens)

    def head(self, target: Target) -> VocabEmbedding:
        return target.head if self.lm_head is None else self.lm_head
