"""Gemma 4's text model, in all four sizes."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import Attention, AttentionConfig
from jaxspec.layers.experts import Experts
from jaxspec.layers.kv_cache import AttentionMetadata, PagedKVCache
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute, Constant, abstract_weight
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder
from jaxspec.numerics.groups import LARGEST_GROUP
from jaxspec.ops.norm_rope_write import HeadLayout

gelu = jax.nn.gelu  # By default this is the tanh approximation, which Gemma uses.


def attention(config: Any, index: int, **traits: Any) -> AttentionConfig:
    """Returns a layer's attention config. Sliding and full layers differ in head size and RoPE."""
    kind, bias = config.layer_types[index], config.attention_bias
    return configs.attention(config.per_layer_config[index], kind, scale=1, qkv_bias=bias, output_bias=bias, **traits)


def first_shared_layer(config: Any) -> int:
    """Returns the index of the first layer that has no keys or values of its own. No later layer has any either."""
    return config.num_hidden_layers - config.num_kv_shared_layers


def kv_source_layers(config: Any) -> dict[str, int]:
    """Returns, for each layer type, the layer whose KV cache the KV-sharing layers and the assistant read."""
    return {kind: index for index, kind in enumerate(config.layer_types[: first_shared_layer(config)])}


class SharedAttention(Attention):
    """Attention that computes only queries, and reads the KV cache of its KV source layer."""

    def __init__(self, config: Any, attention: AttentionConfig, compute: Compute):
        super().__init__(config.hidden_size, attention, compute)
        # Smaller groups were measured only on projections that also compute keys and values.
        self.q_proj = self.projection(config.hidden_size, self.heads, largest_group=LARGEST_GROUP)
        self.q_norm = configs.norm(config, compute)(attention.head_dim)

    def init_cache(self, cache_config: CacheConfig, overhang: int = 0) -> Any:
        return None

    def __call__(self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata) -> tuple[jax.Array, None]:
        return self.o_proj(self.attend(self.prepare_queries(self.q_proj(x), view), kv_cache, view)), None


class OwnAttention(Attention):
    """Attention with a KV cache of its own.

    With `keys_as_values`, keys and values come from one projection, and differ only by their norms and RoPE.
    """

    def __init__(self, config: Any, attention: AttentionConfig, compute: Compute, keys_as_values: bool):
        super().__init__(config.hidden_size, attention, compute)
        kv_heads, norm = [self.kv_heads] * (1 if keys_as_values else 2), configs.norm(config, compute)
        self.qkv_proj = self.projection(config.hidden_size, self.heads, *kv_heads)
        self.layout = HeadLayout.of(self.heads.each, self.kv_heads.each, keys_as_values=keys_as_values)
        self.q_norm, self.k_norm = norm(attention.head_dim), norm(attention.head_dim)

    def __call__(self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata) -> tuple[jax.Array, PagedKVCache]:
        queries, kv_cache = self.store(self.qkv_proj.terms(x), self.layout, kv_cache, view, normalise_values=True)
        return self.o_proj(self.attend(queries, kv_cache, view)), kv_cache


class Mixture(nnx.Module):
    """A mixture of experts that runs in parallel with the layer's dense MLP."""

    def __init__(self, config: Any, compute: Compute):
        hidden, count, norm = config.hidden_size, config.num_experts, configs.norm(config, compute)
        self.epsilon = config.rms_norm_eps
        self.proj = Linear(hidden, count, compute, is_sensitive=True)
        self.scale, self.per_expert_scale = nnx.Param(abstract_weight(hidden)), nnx.Param(abstract_weight(count))
        self.experts = Experts(hidden, config.moe_intermediate_size, count, config.top_k_experts, compute, gelu)
        self.pre_feedforward_layernorm_2 = norm(hidden)
        self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(hidden), norm(hidden)

    def __call__(self, x: jax.Array, dense: jax.Array) -> jax.Array:
        """Runs the experts on the residual stream `x`, and adds their output to the MLP's output `dense`."""
        scaled = self.experts.kernels.normalise(x.astype(jnp.float32), self.epsilon, self.scale[...])
        routing = self.experts.route(self.proj((scaled * x.shape[-1] ** -0.5).astype(x.dtype)))
        routing = routing._replace(shares=routing.shares * self.per_expert_scale[...][routing.experts])
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), routing)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class LayerEmbeddings(nnx.Module):
    """Gives each layer a narrow embedding of its own for every token."""

    def __init__(self, config: Any, compute: Compute):
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise CheckpointError("vocab_size_per_layer_input must cover vocab_size.")
        self.size = config.hidden_size_per_layer_input
        width = config.num_hidden_layers * self.size
        self.embed_tokens_per_layer = VocabEmbedding(config.vocab_size_per_layer_input, width, compute)
        self.per_layer_model_projection = Linear(config.hidden_size, width, compute)
        self.per_layer_projection_norm = configs.norm(config, compute)(self.size)

    def __call__(self, x: jax.Array, tokens: jax.Array) -> jax.Array:
        """Returns the per-layer embeddings [batch, width, layers, size] of the tokens, whose main embeddings are x."""
        shape = *tokens.shape, -1, self.size
        projected = self.per_layer_model_projection(x).reshape(shape) * x.shape[-1] ** -0.5
        looked_up = self.embed_tokens_per_layer.embed(tokens).reshape(shape) * self.size**0.5
        return (self.per_layer_projection_norm(projected) + looked_up) * 2**-0.5


class EmbeddingBranch(nnx.Module):
    """Gates a layer's per-layer embedding by the residual stream, and projects it to the hidden size."""

    def __init__(self, config: Any, compute: Compute):
        hidden, size = config.hidden_size, config.hidden_size_per_layer_input
        self.per_layer_input_gate = Linear(hidden, size, compute)
        self.per_layer_projection = Linear(size, hidden, compute)
        self.post_per_layer_input_norm = configs.norm(config, compute)(hidden)

    def __call__(self, x: jax.Array, embedding: jax.Array) -> jax.Array:
        return self.post_per_layer_input_norm(self.per_layer_projection(gelu(self.per_layer_input_gate(x)) * embedding))


class Layer(nnx.Module):
    def __init__(self, config: Any, mixer: SharedAttention | OwnAttention, compute: Compute):
        if config.hidden_activation != "gelu_pytorch_tanh":
            raise CheckpointError(f"hidden_activation {config.hidden_activation!r} is not supported for this family.")
        if config.use_bidirectional_attention == "all":
            raise CheckpointError('use_bidirectional_attention "all" is not supported: such a model cannot generate.')
        hidden, norm = config.hidden_size, configs.norm(config, compute)
        widths = 2 if config.use_double_wide_mlp and isinstance(mixer, SharedAttention) else 1
        self.input_layernorm, self.post_attention_layernorm = norm(hidden), norm(hidden)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(hidden), norm(hidden)
        self.mixer = mixer
        self.mlp = GatedMLP(hidden, widths * config.intermediate_size, compute, activation=gelu)
        self.mixture = Mixture(config, compute) if config.enable_moe_block else None
        self.branch = EmbeddingBranch(config, compute) if config.hidden_size_per_layer_input else None
        self.layer_scalar = Constant(abstract_weight(1))

    def __call__(
        self, x: jax.Array, kv_cache: PagedKVCache, view: AttentionMetadata, embedding: jax.Array | None = None
    ) -> tuple[jax.Array, PagedKVCache | None]:
        """Returns the output [batch, width, hidden] and the updated KV cache, which is None in a KV-sharing layer."""
        attended, new_kv_cache = self.mixer(self.input_layernorm(x), kv_cache, view)
        x += self.post_attention_layernorm(attended)
        mlp_output = self.mlp(self.pre_feedforward_layernorm(x))
        x += self.post_feedforward_layernorm(mlp_output if self.mixture is None else self.mixture(x, mlp_output))
        if self.branch is not None and embedding is not None:
            x += self.branch(x, embedding)
        return x * self.layer_scalar[...].astype(x.dtype), new_kv_cache


class Gemma4(Decoder):
    def __init__(self, config: Any, compute: Compute):
        kinds, kv_sources, layers = configs.layer_types(config), kv_source_layers(config), []
        if missing := set(kinds) - set(kv_sources):
            raise CheckpointError(f"num_kv_shared_layers leaves no layer to compute keys for {', '.join(missing)}.")
        for index, kind in enumerate(kinds):
            mixer: SharedAttention | OwnAttention
            if index < first_shared_layer(config):
                keys_as_values = config.attention_k_eq_v and kind == configs.FULL
                mixer = OwnAttention(config, attention(config, index), compute, keys_as_values)
            else:
                mixer = SharedAttention(config, attention(config, index), compute)
            layers.append(Layer(config, mixer, compute))
        super().__init__(
            config, layers, compute, cap=config.final_logit_softcapping, embedding_scale=config.hidden_size**0.5
        )
        self.kv_source_layers = tuple(kv_sources[kind] for kind in kinds)
        self.layer_embeddings = LayerEmbeddings(config, compute) if config.hidden_size_per_layer_input else None

    def run_layers(
        self, x: jax.Array, tokens: jax.Array, cache: list[Any], view: AttentionMetadata
    ) -> Iterator[tuple[jax.Array, Any, Any]]:
        embeddings = None if self.layer_embeddings is None else self.layer_embeddings(x, tokens)
        kv_caches = list(cache)
        for index, layer in enumerate(self.layers):
            kv_cache = kv_caches[index] or kv_caches[self.kv_source_layers[index]]
            x, kv_caches[index] = layer(x, kv_cache, view, None if embeddings is None else embeddings[:, :, index])
            yield x, kv_caches[index], None
