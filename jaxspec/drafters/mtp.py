"""A multi-token prediction (MTP) head, either stored in the target's checkpoint or trained for it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.drafters.shifted import Shifted
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.linear import Linear
from jaxspec.layers.norm import Norm
from jaxspec.layers.weights import Compute


class Step(nnx.Module):
    """One MTP module. It projects a token's embedding and a hidden state to one vector, and runs its layers on it."""

    def __init__(self, hidden: int, layers: Sequence[Any], norm: Norm, compute: Compute, *, state_first: bool):
        self.embedding_norm, self.state_norm, self.state_first = norm(hidden), norm(hidden), state_first
        self.join = Linear(2 * hidden, hidden, compute)
        self.layers, self.output_norm = nnx.List(layers), norm(hidden)

    def __call__(
        self, embeddings: jax.Array, states: jax.Array, cache: list, view: AttentionMetadata
    ) -> tuple[jax.Array, list]:
        halves = [self.embedding_norm(embeddings), self.state_norm(states)]
        x = self.join(jnp.concatenate(halves[::-1] if self.state_first else halves, axis=-1))
        kv_caches = list(cache)
        for index, layer in enumerate(self.layers):
            x, kv_caches[index], _ = layer(x, kv_caches[index], view)
        return self.output_norm(x), kv_caches


class MTP(Shifted):
    """As in transformers, the embedding at position 0 is not zeroed, and hidden states are fed back normalised."""

    def __init__(self, hidden: int, steps: Sequence[Step], vocabulary: Vocabulary, compute: Compute):
        super().__init__(hidden, vocabulary, compute, len(steps))
        self.steps = nnx.List(steps)

    def init_caches(self, layout: CacheConfig) -> list[list]:
        return [[layer.mixer.init_cache(layout) for layer in step.layers] for step in self.steps]

    def forward(
        self, step: int, embeddings: jax.Array, states: jax.Array, cache: list, view: AttentionMetadata
    ) -> tuple[jax.Array, list]:
        return self.steps[step](embeddings, states, cache, view)
