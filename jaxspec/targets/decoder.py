"""The dense pre-norm decoder that Llama and its relatives share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.cache import Layout, View
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.layers.attention import Attention, AttentionConfig
from jaxspec.layers.linear import TokenTable
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.rotary import Rotary, Rotation
from jaxspec.layers.weights import Compute
from jaxspec.targets.base import Features


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    max_context: int
    hidden: int
    intermediate: int
    layers: tuple[AttentionConfig, ...]
    rotary: Rotary
    epsilon: float
    mlp_bias: bool
    tied_head: bool

    @classmethod
    def from_transformers(cls, config: Any, *, mlp_bias: bool = False, **attention_traits: bool) -> "DecoderConfig":
        """From the fields that these families name alike, and a family's own `AttentionConfig` traits."""
        if config.hidden_act not in ("silu", "swish"):
            raise CheckpointError(f"hidden_act {config.hidden_act!r} is not supported for this family, only 'silu'.")
        if getattr(config, "rope_interleaved", False):
            raise CheckpointError("rope_interleaved is not supported. Export the weights in transformers' layout.")
        if config.max_position_embeddings < 2 or not config.rope_parameters["rope_theta"] > 0:
            raise CheckpointError("max_position_embeddings must be at least 2, and rope_theta positive.")
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise CheckpointError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}).")
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        if unknown := set(kinds) - set(windows):
            raise CheckpointError(f"layer_types {sorted(unknown)} are not supported for this family.")
        rope = dict(config.rope_parameters)
        if rope["rope_type"] == "yarn" and rope.get("factor") is None:
            rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"]) if rope["rope_type"] == "yarn" else 0
        return cls(
            vocab_size=config.vocab_size,
            max_context=max(config.max_position_embeddings, stretched),
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            layers=tuple(AttentionConfig(heads, kv_heads, head_dim, windows[k], **attention_traits) for k in kinds),
            rotary=Rotary.from_parameters(rope, head_dim),
            epsilon=config.rms_norm_eps,
            mlp_bias=mlp_bias,
            tied_head=config.tie_word_embeddings,
        )


class DecoderLayer(nnx.Module):
    def __init__(self, config: DecoderConfig, attention: AttentionConfig, compute: Compute):
        self.input_layernorm = RMSNorm(config.hidden, config.epsilon)
        self.self_attn = Attention(config.hidden, attention, config.epsilon, compute)
        self.post_attention_layernorm = RMSNorm(config.hidden, config.epsilon)
        self.mlp = GatedMLP(config.hidden, config.intermediate, compute, bias=config.mlp_bias)

    def __call__(self, x: jax.Array, pages: jax.Array, view: View, rotate: Rotation) -> tuple[jax.Array, jax.Array]:
        attended, pages = self.self_attn(self.input_layernorm(x), pages, view, rotate)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x)), pages


class Decoder(nnx.Module):
    """A `Target` whose cache is one array of pages per layer."""

    def __init__(self, config: DecoderConfig, compute: Compute):
        self.vocab_size, self.max_context, self.rotary = config.vocab_size, config.max_context, config.rotary
        self.embed_tokens = TokenTable(config.vocab_size, config.hidden, compute)
        self.layers = nnx.List([DecoderLayer(config, attention, compute) for attention in config.layers])
        self.norm = RMSNorm(config.hidden, config.epsilon)
        self.lm_head = None if config.tied_head else TokenTable(config.vocab_size, config.hidden, compute)

    @property
    def head(self) -> TokenTable:
        return self.embed_tokens if self.lm_head is None else self.lm_head

    def init_cache(self, layout: Layout) -> list[jax.Array]:
        return [layer.self_attn.init_cache(layout) for layer in self.layers]

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.embed_tokens.embed(tokens)

    def __call__(
        self, inputs: jax.Array, cache: list[jax.Array], view: View, taps: tuple[int, ...] = ()
    ) -> tuple[Features, list[jax.Array], None]:
        if not all(0 <= tap <= len(self.layers) for tap in taps):
            raise OptionError(f"The drafter reads layers {taps}, but the target has {len(self.layers)}.")
        width = inputs.shape[1]
        rotate = self.rotary.at(view.positions(width))
        # Zeros stay zeros through the layers, and the CPU kernels skip them: padding is free there.
        streams, written = [jnp.where(view.is_real(width)[..., None], inputs, 0)], []
        for layer, pages in zip(self.layers, cache, strict=True):
            x, pages = layer(streams[-1], pages, view, rotate)
            streams.append(x)
            written.append(pages)
        return Features(self.norm(streams[-1]), tuple(streams[tap] for tap in taps)), written, None

    def commit(self, cache: list[jax.Array], pending: None, view: View, kept: jax.Array) -> list[jax.Array]:
        return cache  # Rejected tokens lie past the sequence's length, where the next step overwrites them.
