"""Nemotron-H: each layer is one of Mamba-2, attention with no position encoding, an MLP or a mixture of experts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxspec.config import CacheConfig
from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Mixer
from jaxspec.layers.experts import Experts
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.linear import Linear
from jaxspec.layers.mamba2 import Mamba2, Mamba2Config
from jaxspec.layers.norm import Norm, RMSNorm
from jaxspec.layers.rotary import NO_ROTATION
from jaxspec.layers.weights import Compute, Constant, abstract_weight
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder


def norm(config: Any, compute: Compute) -> Norm:
    return functools.partial(RMSNorm, epsilon=config.layer_norm_epsilon, compute=compute)


def squared_relu(x: jax.Array) -> jax.Array:
    return jnp.square(jax.nn.relu(x))


class FeedForward(nnx.Module):
    """A `Mixer` that processes each token independently, and so needs no cache."""

    recurrent = False

    def feed(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def init_cache(self, cache_config: CacheConfig) -> None:
        return None

    def __call__(self, x: jax.Array, cache: None, view: AttentionMetadata) -> tuple[jax.Array, None, None]:
        return self.feed(x), None, None

    def commit(self, cache: None, pending: None, view: AttentionMetadata, kept: jax.Array) -> None:
        return None


class MLP(FeedForward):
    def __init__(self, config: Any, compute: Compute, inner: int | None = None):
        if config.mlp_hidden_act != "relu2":
            raise CheckpointError(f"mlp_hidden_act {config.mlp_hidden_act!r} is not supported, only 'relu2'.")
        hidden, units = config.hidden_size, compute.shards.segment(inner or config.intermediate_size, "MLP units")
        self.up_proj = Linear(hidden, [units], compute, bias=config.mlp_bias)
        self.down_proj = Linear([units], hidden, compute, bias=config.mlp_bias)

    def feed(self, x: jax.Array) -> jax.Array:
        return self.down_proj(squared_relu(self.up_proj(x)))


class Mixture(FeedForward):
    """A mixture of experts. With `moe_latent_size`, the routed experts work in a narrower space than the shared one."""

    def __init__(self, config: Any, compute: Compute):
        hidden, latent, count = config.hidden_size, config.moe_latent_size, config.n_routed_experts
        self.router = configs.sigmoid_router(config)
        self.gate = Linear(hidden, count, compute, is_sensitive=True)
        self.e_score_correction_bias = Constant(abstract_weight(count))
        sizes = latent or hidden, config.moe_intermediate_size, count, config.num_experts_per_tok
        self.experts = Experts(*sizes, compute, squared_relu, is_gated=False)
        self.shared_experts = MLP(config, compute, config.moe_shared_expert_intermediate_size)
        self.fc1_latent_proj = Linear(hidden, latent, compute, bias=config.mlp_bias) if latent else None
        self.fc2_latent_proj = Linear(latent, hidden, compute, bias=config.mlp_bias) if latent else None

    def feed(self, x: jax.Array) -> jax.Array:
        routing = self.router.route(x, self.gate, self.e_score_correction_bias[...])
        if self.fc1_latent_proj is None or self.fc2_latent_proj is None:
            return self.experts(x, routing) + self.shared_experts.feed(x)
        return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), routing)) + self.shared_experts.feed(x)


def _mamba(config: Any, compute: Compute) -> Mamba2:
    if config.mamba_hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"mamba_hidden_act {config.mamba_hidden_act!r} is not supported, only 'silu'.")
    shortest, longest = map(float, config.time_step_limit)
    mamba = Mamba2Config(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_size=config.ssm_state_size,
        kernel_size=config.conv_kernel,
        step_limits=(shortest, longest),
        epsilon=config.layer_norm_epsilon,
        conv_bias=config.use_conv_bias,
        projection_bias=config.use_bias,
    )
    return Mamba2(config.hidden_size, mamba, compute)


def _attention(config: Any, compute: Compute) -> SelfAttention:
    if config.sliding_window is not None:
        raise CheckpointError("sliding_window is not supported for this family.")
    # The family's configs have a rope_theta, but no implementation uses it.
    attention = AttentionConfig(config.num_attention_heads, config.num_key_value_heads, config.head_dim, NO_ROTATION)
    return SelfAttention(config.hidden_size, attention, norm(config, compute), compute)


MIXERS: dict[str, Any] = {"M": _mamba, "*": _attention, "E": Mixture, "-": MLP}


class Layer(nnx.Module):
    def __init__(self, config: Any, symbol: str, compute: Compute):
        self.norm = norm(config, compute)(config.hidden_size)
        self.mixer: Mixer = MIXERS[symbol](config, compute)

    @property
    def mlp(self) -> FeedForward | None:
        return self.mixer if isinstance(self.mixer, FeedForward) else None

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        mixed, cache, pending = self.mixer(self.norm(x), cache, view)
        return x + mixed, cache, pending


def build(config: Any, compute: Compute) -> Decoder:
    layers = [Layer(config, symbol, compute) for symbol in config.hybrid_override_pattern]
    return Decoder(config, layers, compute, norm(config, compute))
