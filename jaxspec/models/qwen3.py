"""Qwen3: Llama with a norm on each head's queries and keys."""

from typing import Any

from jaxspec.layers.attention import AttentionConfig
from jaxspec.layers.block import Block
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, llama
from jaxspec.models.decoder import Decoder, attention_block


def attention(config: Any, kind: str, **traits: bool) -> AttentionConfig:
    return llama.attention(config, kind, qk_norm=True, **traits)


def layer(config: Any, kind: str, compute: Compute) -> Block:
    return attention_block(config, attention(config, kind), compute)


def build(config: Any, compute: Compute) -> Decoder:
    return Decoder(config, [layer(config, kind, compute) for kind in configs.layer_types(config)], compute)
