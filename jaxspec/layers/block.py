"""The pre-norm residual layer that most targets and drafters are made of."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.norm import Norm


class Mixer(Protocol):
    """An attention or recurrent layer, which mixes information between tokens. Its methods mirror `Target`'s."""

    recurrent: bool

    def init_cache(self, cache_config: CacheConfig) -> Any: ...

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata, /) -> tuple[jax.Array, Any, Any]: ...

    def commit(self, cache: Any, pending: Any, view: AttentionMetadata, kept: jax.Array, /) -> Any: ...


class Block(nnx.Module):
    """A pre-norm residual layer: `x += mixer(input_layernorm(x))`, then `x += mlp(post_attention_layernorm(x))`.

    Args:
        hidden: The size of the residual stream.
        norm: A function from a size to a norm layer, such as `RMSNorm` with its other arguments bound.
        mixer: The layer that mixes information between tokens, such as a `SelfAttention`.
        mlp: A module that maps [..., hidden] to [..., hidden], and treats each token independently.
    """

    def __init__(self, hidden: int, norm: Norm, mixer: Mixer, mlp: Callable[[jax.Array], jax.Array]):
        self.input_layernorm, self.mixer = norm(hidden), mixer
        self.post_attention_layernorm, self.mlp = norm(hidden), mlp

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        """Returns the output [batch, width, hidden], the updated cache, and the pending state that `commit` needs."""
        return self.add_branches(x, self.input_layernorm(x), cache, view)

    def add_branches(
        self, x: jax.Array, mixer_input: jax.Array, cache: Any, view: AttentionMetadata
    ) -> tuple[jax.Array, Any, Any]:
        """Adds the outputs of the mixer and the MLP to the residual stream x."""
        mixed, cache, pending = self.mixer(mixer_input, cache, view)
        x += mixed
        return x + self.mlp(self.post_attention_layernorm(x)), cache, pending
