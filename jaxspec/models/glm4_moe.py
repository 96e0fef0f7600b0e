"""GLM-4.5, 4.6 and 4.7: DeepSeek-V3's experts, with grouped-query attention and RoPE on half of each head."""

from typing import Any

from jaxspec.layers.block import Block
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, deepseek_v3
from jaxspec.models.decoder import Decoder, attention_block


def layer(config: Any, compute: Compute, is_sparse: bool = True) -> Block:
    traits = {"qkv_bias": config.attention_bias, "qk_norm": config.use_qk_norm}
    attention = configs.attention(config, configs.FULL, partial_rotary=True, **traits)
    return attention_block(config, attention, compute, deepseek_v3.mlp(config, compute, is_sparse))


def build(config: Any, compute: Compute) -> Decoder:
    layers = [layer(config, compute, is_sparse) for is_sparse in deepseek_v3.sparse_layers(config)]
    return Decoder(config, layers, compute)
