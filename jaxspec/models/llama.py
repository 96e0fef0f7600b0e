"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from jaxspec.layers.block import Block
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder, attention_block


def layer(config: Any, kind: str, compute: Compute) -> Block:
    attention = configs.attention(config, kind, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    mlp = GatedMLP(config.hidden_size, config.intermediate_size, compute, bias=config.mlp_bias)
    return attention_block(config, attention, compute, mlp)


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(config, [layer(config, kind, compute) for kind in configs.layer_types(config)], compute)
