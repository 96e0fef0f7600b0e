"""Qwen3.5, dense and MoE: mostly gated delta layers, with gated attention between them."""

from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.experts import SparseMLP
from jaxspec.layers.gated_delta import GatedDelta, GatedDeltaConfig
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import Norm
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, qwen3, qwen3_moe
from jaxspec.models.decoder import Decoder

RECURRENT = "linear_attention"


def norm(config: Any, compute: Compute) -> Norm:
    return configs.norm(config, compute, offset=1)


def attention(config: Any, compute: Compute) -> SelfAttention:
    # For text, the three axes of multimodal RoPE have the same position, so it reduces to ordinary RoPE.
    gated = qwen3.attention(config, configs.FULL, partial_rotary=True, gated=getattr(config, "attn_output_gate", True))
    return SelfAttention(config.hidden_size, gated, norm(config, compute), compute)


def delta_config(config: Any) -> GatedDeltaConfig:
    if (gate := getattr(config, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise CheckpointError(f"output_gate_type {gate!r} is not supported, only 'silu'.")
    return GatedDeltaConfig(
        key_heads=config.linear_num_key_heads,
        key_dim=config.linear_key_head_dim,
        heads=config.linear_num_value_heads,
        value_dim=config.linear_value_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
        epsilon=config.rms_norm_eps,
    )


def layer(config: Any, kind: str, compute: Compute) -> Block:
    configs.require_silu(config)
    hidden = config.hidden_size
    mixer = GatedDelta(hidden, delta_config(config), compute) if kind == RECURRENT else attention(config, compute)
    return Block(hidden, norm(config, compute), mixer, _mlp(config, compute))


def build(config: Any, compute: Compute) -> Decoder:
    layers = [layer(config, kind, compute) for kind in configs.layer_types(config, (configs.FULL, RECURRENT))]
    return Decoder(config, layers, compute, norm(config, compute))


def _mlp(config: Any, compute: Compute) -> GatedMLP | SparseMLP:
    if "moe" not in config.model_type:
        return GatedMLP(config.hidden_size, config.intermediate_size, compute)
    if not getattr(config, "norm_topk_prob", True):
        raise CheckpointError("norm_topk_prob must be true for this family.")
    return qwen3_moe.mlp(config, compute, config.shared_expert_intermediate_size)
