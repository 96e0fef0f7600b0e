"""Llama 2 and 3, and SmolLM2."""

from typing import Any

from jaxspec.layers.weights import Compute
from jaxspec.targets.decoder import Decoder, DecoderConfig


def build(config: Any, compute: Compute) -> Decoder:
    bias = config.attention_bias
    decoder = DecoderConfig.from_transformers(config, mlp_bias=config.mlp_bias, qkv_bias=bias, output_bias=bias)
    return Decoder(decoder, compute)
