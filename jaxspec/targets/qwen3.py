"""Qwen3: Llama with a norm on each head's queries and keys."""

from typing import Any

from jaxspec.layers.weights import Compute
from jaxspec.targets.decoder import Decoder, DecoderConfig


def build(config: Any, compute: Compute) -> Decoder:
    bias = config.attention_bias
    return Decoder(DecoderConfig.from_transformers(config, qk_norm=True, qkv_bias=bias, output_bias=bias), compute)
