"""Mixtral: Mistral with experts in place of the MLP."""

from typing import Any

from jaxspec.layers.experts import Experts, SparseMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import mistral
from jaxspec.models.decoder import Decoder, attention_block


def build(config: Any, compute: Compute) -> Decoder:
    def mlp() -> SparseMLP:
        sizes = config.hidden_size, config.intermediate_size, config.num_local_experts, config.num_experts_per_tok
        return SparseMLP(config.hidden_size, Experts(*sizes, compute), compute, renormalise=True)

    layers = [attention_block(config, attention, compute, mlp()) for attention in mistral.attentions(config)]
    return Decoder(config, layers, compute)
