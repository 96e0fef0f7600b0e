"""DeepSeek-V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts with a sigmoid router."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxspec.errors import CheckpointError
from jaxspec.layers.block import Block
from jaxspec.layers.experts import Experts
from jaxspec.layers.latent_attention import LatentAttention, LatentConfig
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.rotary import Rotary, yarn_mscale
from jaxspec.layers.weights import Compute, Constant, abstract_weight
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder


class Mixture(nnx.Module):
    """Routed experts, and a shared one that every token uses."""

    def __init__(self, config: Any, compute: Compute):
        configs.require(config, "scoring_func", "sigmoid")
        configs.require(config, "topk_method", "noaux_tc")
        hidden, inner, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
        self.router, self.gate = configs.sigmoid_router(config), Linear(hidden, count, compute, is_sensitive=True)
        self.e_score_correction_bias = Constant(abstract_weight(count))
        self.experts = Experts(hidden, inner, count, config.num_experts_per_tok, compute)
        shared = (config.n_shared_experts or 0) * inner
        self.shared_experts = GatedMLP(hidden, shared, compute) if shared else None

    def __call__(self, x: jax.Array) -> jax.Array:
        routed = self.experts(x, self.router.route(x, self.gate, self.e_score_correction_bias[...]))
        return routed if self.shared_experts is None else routed + self.shared_experts(x)


def mlp(config: Any, compute: Compute, is_sparse: bool) -> Callable[[jax.Array], jax.Array]:
    configs.require_silu(config)
    return Mixture(config, compute) if is_sparse else GatedMLP(config.hidden_size, config.intermediate_size, compute)


def sparse_layers(config: Any) -> list[bool]:
    """Returns whether each layer has experts."""
    configs.require(config, "moe_layer_freq", 1)
    if not (kinds := getattr(config, "mlp_layer_types", None)):
        return [index >= config.first_k_dense_replace for index in range(config.num_hidden_layers)]
    if len(kinds) != config.num_hidden_layers or set(kinds) - {"dense", "sparse"}:
        raise CheckpointError("mlp_layer_types must list each layer as 'dense' or 'sparse'.")
    return [kind == "sparse" for kind in kinds]


def layer(config: Any, compute: Compute, is_sparse: bool = True) -> Block:
    rope, key_dim = configs.rope_parameters(config), config.qk_nope_head_dim + config.qk_rope_head_dim
    is_scaled = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    latent = LatentConfig(
        heads=config.num_attention_heads,
        query_rank=config.q_lora_rank,
        latent_dim=config.kv_lora_rank,
        nope_dim=config.qk_nope_head_dim,
        rope_dim=config.qk_rope_head_dim,
        value_dim=config.v_head_dim,
        rotary=Rotary.from_parameters(rope, config.qk_rope_head_dim),
        interleaved=config.rope_interleave,
        scale=key_dim**-0.5 * (yarn_mscale(rope["factor"], rope["mscale_all_dim"]) ** 2 if is_scaled else 1),
        bias=config.attention_bias,
    )
    attention = LatentAttention(config.hidden_size, latent, compute)
    return Block(config.hidden_size, configs.norm(config, compute), attention, mlp(config, compute, is_sparse))


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(config, [layer(config, compute, is_sparse) for is_sparse in sparse_layers(config)], compute)
