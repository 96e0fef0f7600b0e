"""The interface that the decode step needs from a model."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxspec.config import CacheConfig
from jaxspec.errors import OptionError
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.vocab_embedding import VocabEmbedding

Cache = Any  # A cache is a pytree of arrays, whose structure each family chooses.
Pending = Any  # This is what `commit` needs to apply the kept tokens of a forward pass to recurrent state.


class Audio(NamedTuple):
    """Encoded audio frames, which take the place of some tokens' embeddings."""

    frames: jax.Array  # [batch, width, hidden]
    is_frame: jax.Array  # bool [batch, width]

    def over(self, embeddings: jax.Array) -> jax.Array:
        """Returns the embeddings with the audio frames in place of those of the audio placeholder tokens."""
        return jnp.where(self.is_frame[..., None], self.frames.astype(embeddings.dtype), embeddings)


class Features(NamedTuple):
    """The hidden states of one forward pass."""

    hidden: jax.Array  # [batch, width, hidden]: the LM head's input, after the final norm
    taps: tuple[jax.Array, ...]  # [batch, width, hidden] each: the input of each layer in `Drafter.taps`


class Target(Protocol):
    """An NNX module that holds no state. Each call takes the cache and returns the updated one."""

    vocab_size: int
    max_context: int
    recurrent: bool  # This is true if the model has recurrent state, which only `commit` changes.

    @property
    def head(self) -> VocabEmbedding: ...

    def init_cache(self, cache_config: CacheConfig) -> Cache: ...

    def embed(self, tokens: jax.Array) -> jax.Array:
        """Returns the embeddings [batch, width, hidden] of tokens [batch, width]."""

    def __call__(
        self,
        tokens: jax.Array,
        cache: Cache,
        view: AttentionMetadata,
        taps: tuple[int, ...] = (),
        audio: Audio | None = None,
    ) -> tuple[Features, Cache, Pending]:
        """Runs a forward pass over tokens [batch, width].

        It may write keys and values, because those of rejected tokens are overwritten later. Updates that cannot be
        undone, such as those to recurrent state, must be returned in `Pending`.
        """

    def commit(self, cache: Cache, pending: Pending, view: AttentionMetadata, kept: jax.Array) -> Cache:
        """Applies the pending updates of a forward pass for the first kept [batch] tokens of each row."""


def check_target(target: Any) -> Target:
    """Returns a user's argument, if it is a target."""
    if not isinstance(getattr(target, "head", None), VocabEmbedding):
        raise OptionError(f"The target must be models.target from jaxspec.load, not a {type(target).__name__}.")
    return target
