"""The layers from which a model family is built, for `jaxspec.register_family`.

A layer is a Flax NNX module whose weights have only shapes until the engine loads them. Each weight is read from the
tensor that its attribute path names. Activations are [batch, width, hidden].
"""

from typing import Any

from flax import nnx

from jaxspec.distributed.sharding import Segment
from jaxspec.errors import OptionError
from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.experts import Experts, SparseMLP
from jaxspec.layers.linear import Linear
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.weights import Compute, abstract_weight
from jaxspec.models import configs
from jaxspec.models.decoder import Decoder
from jaxspec.utils import validation

__all__ = [
    "Block",
    "Compute",
    "Decoder",
    "Experts",
    "GatedMLP",
    "Linear",
    "RMSNorm",
    "SelfAttention",
    "SparseMLP",
    "attention_config",
    "sharded",
    "weight",
]


def attention_config(
    config: Any,
    layer_type: str = configs.FULL,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    scale: float | None = None,
    partial_rotary: bool = False,
) -> AttentionConfig:
    """Returns the settings of a `SelfAttention`, with the head counts, head size and RoPE that `config` states.

    Args:
        config: The transformers config. RoPE settings that jaxspec does not implement are refused.
        layer_type: "full_attention", or "sliding_attention" for a window of `config.sliding_window` tokens. It also
            selects the RoPE settings, if the config has some for each layer type.
        qkv_bias: The query, key and value projections have biases.
        output_bias: The output projection has a bias.
        qk_norm: Each head's queries and keys are normalised before RoPE, by `q_norm` and `k_norm`.
        scale: This multiplies the attention scores. The default is 1 / sqrt(head_dim).
        partial_rotary: RoPE rotates only the first `partial_rotary_factor` of each head. Without this, a factor below
            1 is refused.
    """
    return configs.attention(
        config,
        validation.one_of("layer_type", layer_type, (configs.FULL, configs.SLIDING)),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        scale=None if scale is None else validation.real("scale", scale, 0, float("inf"), above=True),
        partial_rotary=partial_rotary,
    )


def sharded(size: int, compute: Compute) -> tuple[Segment, ...]:
    """Returns a size for one side of a `Linear`, which `tensor_parallel` divides equally between the devices.

    Use it as the outputs of one `Linear` and as the inputs of the next. Each device holds only its own part of the
    activations between them, so only elementwise functions may be applied there.
    """
    return (compute.shards.segment(validation.integer("size", size, 1), "units of a layer"),)


def weight(*shape: int) -> nnx.Param:
    """Declares a small weight, such as a gain. It is held in float32 on every device, and is never quantised.

    Assign it to an attribute of a module, and read it as `self.name[...]`. Cast what is computed from it back to the
    activations' dtype. For a matrix that multiplies activations, use `Linear`.
    """
    if not shape:
        raise OptionError("A weight needs at least one axis, as in weight(1).")
    return nnx.Param(abstract_weight(*(validation.integer("Each size of a weight", size, 1) for size in shape)))
