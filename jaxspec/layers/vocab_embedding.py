"""Embeddings and LM heads, sharded along the vocabulary."""

from typing import Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.distributed.sharding import Segment, Shards
from jaxspec.layers.weights import Compute, Matrix, TokenIds, abstract_weight
from jaxspec.ops.argmax import vocabulary_logits


class Head(Protocol):
    """An LM head, which scores the tokens of the target's vocabulary."""

    shards: Shards  # The vocabulary is split between these shards, and each scores its own part.
    trimmed_size: int  # If not 0, a drafter may score only this many of the lowest ids.

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        """Returns float32 logits [..., vocab_size], with -inf for the tokens that this shard does not score."""

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `noisy_argmax` of all shards' logits, without storing the logits."""


class VocabEmbedding(nnx.Module):
    """Holds one vector per token, and serves as an embedding, an LM head or both.

    A head that is `reduced_from` a larger vocabulary has `token_ids` [size], the target's id for each of its rows.
    """

    def __init__(
        self, size: int, hidden: int, compute: Compute, *, soft_cap: float | None = None, reduced_from: int = 0
    ):
        self.size, self.compute, self.soft_cap, self.shards = size, compute, soft_cap, compute.shards
        self.local_size = -(-size // self.shards.count)  # The last shard may end with padding.
        split = self.shards.split(0, Segment(self.local_size * self.shards.count, 1, self.local_size))
        self.weight = Matrix(abstract_weight(size, hidden), split=split, is_sensitive=True)
        trim = compute.trimming if not reduced_from and self.shards.count == 1 else None
        is_trimmed = trim and (min(size, trim.vocab_size) - trim.size) * hidden >= trim.min_saving
        self.trimmed_size = trim.size if trim and is_trimmed else 0
        self.token_ids = TokenIds.abstract_weight(size, reduced_from) if reduced_from else None

    def embed(self, tokens: jax.Array) -> jax.Array:
        """Returns embeddings [..., hidden]. Ids are clipped, as a target's vocabulary may have more padding ids."""
        shard_indices, rows = jnp.divmod(jnp.clip(tokens, 0, self.size - 1), self.local_size)
        vectors = self.compute.kernels.take_rows(self.weight.get_value(), rows).astype(self.compute.dtype)
        return self.shards.sum(jnp.where((shard_indices == self.shards.index)[..., None], vectors, 0))

    def local_logits(self, hidden: jax.Array, vocab_size: int) -> jax.Array:
        ids = self._own_ids(vocab_size)
        outputs = min(self.size, vocab_size) if ids is None else len(ids)
        products = self.compute.kernels.matmul(hidden.reshape(-1, hidden.shape[-1]), self.weight.get_value(), outputs)
        return vocabulary_logits(products, vocab_size, self.soft_cap, ids).reshape(*hidden.shape[:-1], vocab_size)

    def argmax(
        self, hidden: jax.Array, vocab_size: int, temperatures: jax.Array, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        shape, ids = hidden.shape[:-1], self._own_ids(vocab_size)
        winners, scores = self.compute.kernels.local_argmax(
            hidden.reshape(-1, hidden.shape[-1]),
            self.weight.get_value(),
            jnp.broadcast_to(temperatures, shape).ravel(),
            keys.reshape(-1, 2),
            vocab_size=min(self.size, vocab_size) if ids is None else vocab_size,
            soft_cap=self.soft_cap,
            token_ids=ids,
        )
        return self.shards.best(winners.reshape(shape), scores.reshape(shape))

    def _own_ids(self, vocab_size: int) -> jax.Array | None:
        """Returns the token id of each row in this shard, or None if a row's index is its id.

        A padding row gets the id `vocab_size`, so it is never chosen.
        """
        if self.shards.count == 1:
            return None if self.token_ids is None else self.token_ids[...]
        rows = self.shards.index * self.local_size + jnp.arange(self.local_size)
        return jnp.where(rows < self.size, rows if self.token_ids is None else self.token_ids[...][rows], vocab_size)
