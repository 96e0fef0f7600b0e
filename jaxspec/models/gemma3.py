"""Gemma 3's text model: norms before and after each branch, and a RoPE base for each layer type."""

from typing import Any

import jax

from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.kv_cache import AttentionMetadata
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.weights import Compute
from jaxspec.models import configs, llama
from jaxspec.models.decoder import Decoder


class Layer(Block):
    def __init__(self, config: Any, kind: str, compute: Compute):
        hidden, norm = config.hidden_size, configs.norm(config, compute, offset=1)
        attention = llama.attention(config, kind, qk_norm=True, scale=config.query_pre_attn_scalar**-0.5)
        mlp = GatedMLP(hidden, config.intermediate_size, compute, activation=jax.nn.gelu)
        super().__init__(hidden, norm, SelfAttention(hidden, attention, norm, compute), mlp)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(hidden), norm(hidden)

    def __call__(self, x: jax.Array, cache: Any, view: AttentionMetadata) -> tuple[jax.Array, Any, Any]:
        attended, cache, pending = self.mixer(self.input_layernorm(x), cache, view)
        x += self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), cache, pending


def build(config: Any, compute: Compute) -> Decoder:
    configs.require(config, "hidden_activation", "gelu_pytorch_tanh")
    configs.require(config, "attn_logit_softcapping", None)
    if config.use_bidirectional_attention:
        raise CheckpointError("use_bidirectional_attention is not supported: such a model cannot generate.")
    if compute.dtype == "float16":
        raise CheckpointError('Gemma 3\'s activations overflow in float16. Set dtype="bfloat16".')
    layers = [Layer(config, kind, compute) for kind in configs.layer_types(config)]
    norm, cap = configs.norm(config, compute, offset=1), config.final_logit_softcapping
    return Decoder(config, layers, compute, norm, cap, embedding_scale=config.hidden_size**0.5)
