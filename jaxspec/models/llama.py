"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from jaxspec.layers.attention import AttentionConfig
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder, attention_block


def attention(config: Any, kind: str, **traits: Any) -> AttentionConfig:
    return configs.attention(config, kind, qkv_bias=config.attention_bias, output_bias=config.attention_bias, **traits)


def mlp(config: Any, compute: Compute) -> GatedMLP:
    return GatedMLP(config.hidden_size, config.intermediate_size, compute, bias=config.mlp_bias)


def build(config: Any, compute: Compute) -> Decoder:
    kinds = configs.layer_types(config)
    layers = [attention_block(config, attention(config, kind), compute, mlp(config, compute)) for kind in kinds]
    return Decoder(config, layers, compute)
