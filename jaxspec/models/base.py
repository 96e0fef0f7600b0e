"""What the step needs from a model."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.vocab_embedding import VocabEmbedding

Cache = Any  # A pytree of arrays, shaped as the family likes.
Pending = Any  # What `commit` needs in order to replay the kept tokens of a forward pass.


class Audio(NamedTuple):
    """Encoded audio frames, which take the place of some tokens' embeddings."""

    frames: jax.Array  # [batch, width, hidden]
    is_frame: jax.Array  # bool [batch, width]

    def over(self, embeddings: jax.Array) -> jax.Array:
        return jnp.where(self.is_frame[..., None], self.frames.astype(embeddings.dtype), embeddings)


class Features(NamedTuple):
    hidden: jax.Array  # [batch, width, hidden]: after the final norm
    taps: tuple[jax.Array, ...]  # Each [batch, width, hidden]: the residual stream entering a requested layer.


class Target(Protocol):
    """An NNX module whose state lives outside it, in a cache that goes in and comes out."""

    vocab_size: int
    max_context: int
    recurrent: bool  # Whether it has state that only `commit` changes.

    @property
    def head(self) -> VocabEmbedding: ...

    def init_cache(self, cache_config: CacheConfig) -> Cache: ...

    def embed(self, tokens: jax.Array) -> jax.Array:
        """[batch, width] to [batch, width, hidden]."""

    def __call__(
        self,
        tokens: jax.Array,
        cache: Cache,
        view: AttentionMetadata,
        taps: tuple[int, ...] = (),
        audio: Audio | None = None,
    ) -> tuple[Features, Cache, Pending]:
        """Runs [batch, width]. It may write only what a shorter length undoes; the rest waits in `Pending`."""

    def commit(self, cache: Cache, pending: Pending, view: AttentionMetadata, kept: jax.Array) -> Cache:
        """Makes the first kept [batch] tokens of that pass permanent."""
