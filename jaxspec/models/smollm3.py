"""SmolLM3: Llama with no RoPE in some layers."""

import dataclasses
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.layers.block import Block
from jaxspec.layers.rotary import NO_ROTATION
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, llama
from jaxspec.models.decoder import Decoder, attention_block


def build(config: Any, compute: Compute) -> Decoder:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        raise CheckpointError(f"no_rope_layers must have an entry for each of the {config.num_hidden_layers} layers.")

    def layer(index: int, kind: str) -> Block:
        attention = llama.attention(config, kind)
        if not config.no_rope_layers[index]:  # Despite the field's name, 1 means that the layer has RoPE.
            attention = dataclasses.replace(attention, rotary=NO_ROTATION)
        return attention_block(config, attention, compute, llama.mlp(config, compute))

    return Decoder(config, [layer(index, kind) for index, kind in enumerate(configs.layer_types(config))], compute)
