"""The decoder that all families share: an embedding, a stack of layers, a norm and an LM head."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.errors import OptionError
from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import Norm
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute, Matrix
from jaxspec.models import configs
from jaxspec.models.base import Audio, Features


def attention_block(
    config: Any, attention: AttentionConfig, compute: Compute, mlp: Callable[[jax.Array], jax.Array] | None = None
) -> Block:
    """Returns a Llama-style layer. It has a gated MLP unless `mlp` is given."""
    configs.require_silu(config)
    hidden, norm = config.hidden_size, configs.norm(config, compute)
    mlp = mlp or GatedMLP(hidden, config.intermediate_size, compute)
    return Block(hidden, norm, SelfAttention(hidden, attention, norm, compute), mlp)


def scaled(x: jax.Array, factor: float) -> jax.Array:
    """Multiplies x by a factor that is not first rounded to x's type."""
    return x if factor == 1 else (x * np.float32(factor)).astype(x.dtype)


class Decoder(nnx.Module):
    """An embedding, a stack of layers, a final norm and an LM head. Its cache has an entry for each layer's mixer.

    Args:
        config: The transformers config. It gives the sizes and the context limit, and says if the LM head is tied.
        layers: `Block`s, or modules that are called as a `Block` is and have its attributes `mixer` and `mlp`. The last
            layer's `mlp` keeps 8 bits in a 4-bit model.
        compute: How the model runs.
        norm: A function from a size to the final norm. The default is an `RMSNorm` with `config.rms_norm_eps`.
        cap: If this is given, the logits are soft-capped to `cap * tanh(logits / cap)`.
        embedding_scale: This multiplies the embeddings, but not a tied LM head.
        logit_scale: This multiplies the logits, before any cap.
    """

    def __init__(
        self,
        config: Any,
        layers: Sequence[Any],
        compute: Compute,
        norm: Norm | None = None,
        cap: float | None = None,
        *,
        embedding_scale: float = 1,
        logit_scale: float = 1,
    ):
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.vocab_size, self.max_context = config.vocab_size, configs.context_limit(config)
        self.recurrent = any(layer.mixer.recurrent for layer in layers)
        table = config.vocab_size, config.hidden_size, compute
        self.embed_tokens = VocabEmbedding(*table, soft_cap=cap)
        self.layers = nnx.List(layers)
        self.norm = (norm or configs.norm(config, compute))(config.hidden_size)
        self.lm_head = None if config.tie_word_embeddings else VocabEmbedding(*table, soft_cap=cap)
        # For its size, the last layer's MLP adds several times as much KL divergence in 4 bits as other matrices.
        for _, node in nnx.iter_graph([layer.mlp for layer in layers[-1:]]):
            if isinstance(node, Matrix):
                node.set_metadata(is_sensitive=True)

    @property
    def head(self) -> VocabEmbedding:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def init_cache(self, cache_config: CacheConfig) -> list[Any]:
        return [layer.mixer.init_cache(cache_config) for layer in self.layers]

    def embed(self, tokens: jax.Array) -> jax.Array:
        # As in transformers' Gemma, the scale is rounded to the activations' type.
        return self.embed_tokens.embed(tokens) * self.embedding_scale

    def __call__(
        self,
        tokens: jax.Array,
        cache: list[Any],
        view: AttentionMetadata,
        taps: tuple[int, ...] = (),
        audio: Audio | None = None,
    ) -> tuple[Features, list[Any], list[Any]]:
        if not all(0 <= tap <= len(self.layers) for tap in taps):
            raise OptionError(f"The drafter's taps are layers {taps}, but the target has {len(self.layers)} layers.")
        embeddings = view.zero_padding(audio.over(self.embed(tokens)) if audio else self.embed(tokens))
        outputs, new_cache, pending = zip(*self.run_layers(embeddings, tokens, cache, view), strict=True)
        residuals = embeddings, *outputs
        # Scaling the LM head's input leaves its kernels as they are.
        hidden = scaled(self.norm(residuals[-1]), self.logit_scale)
        return Features(hidden, tuple(residuals[tap] for tap in taps)), list(new_cache), list(pending)

    def run_layers(
        self, x: jax.Array, tokens: jax.Array, cache: list[Any], view: AttentionMetadata
    ) -> Iterator[tuple[jax.Array, Any, Any]]:
        """Yields each layer's output, its updated cache and its pending updates."""
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache, pending = layer(x, layer_cache, view)
            yield x, layer_cache, pending

    def commit(self, cache: list[Any], pending: list[Any], view: AttentionMetadata, kept: jax.Array) -> list[Any]:
        parts = zip(self.layers, cache, pending, strict=True)
        return [layer.mixer.commit(layer_cache, updates, view, kept) for layer, layer_cache, updates in parts]
