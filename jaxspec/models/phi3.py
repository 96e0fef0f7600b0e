"""Phi-3, Phi-3.5 and Phi-4: Mistral with RoPE on part of each head."""

from typing import Any

from jaxspec.layers.weights import Compute
from jaxspec.models import mistral
from jaxspec.models.decoder import Decoder, attention_block


def build(config: Any, compute: Compute) -> Decoder:
    attentions = mistral.attentions(config, partial_rotary=True)
    return Decoder(config, [attention_block(config, attention, compute) for attention in attentions], compute)
