"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from jaxspec.layers.weights import Compute
from jaxspec.targets.decoder import Decoder, DecoderConfig


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(DecoderConfig.from_transformers(config, qkv_bias=True), compute)
