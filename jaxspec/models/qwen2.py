"""Qwen2, Qwen2.5 and MiMo-7B: Llama with biases on queries, keys and values."""

from typing import Any

from jaxspec.layers.block import Block
from jaxspec.layers.weights import Compute
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder, attention_block


def layer(config: Any, kind: str, compute: Compute) -> Block:
    return attention_block(config, configs.attention(config, kind, qkv_bias=True), compute)


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(config, [layer(config, kind, compute) for kind in configs.layer_types(config)], compute)
