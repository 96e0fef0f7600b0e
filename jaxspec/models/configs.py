"""Reads the fields of transformers' configs that have the same names in all families."""

import functools
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import AttentionConfig
from jaxspec.layers.norm import Norm, RMSNorm
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.weights import Compute

FULL, SLIDING = "full_attention", "sliding_attention"


def norm(config: Any, compute: Compute, offset: float = 0) -> Norm:
    return functools.partial(RMSNorm, epsilon=config.rms_norm_eps, compute=compute, offset=offset)


def require_silu(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"hidden_act {config.hidden_act!r} is not supported for this family, only 'silu'.")


def require_causal(config: Any) -> None:
    if not getattr(config, "is_causal", True):
        raise CheckpointError("is_causal is false, but a model with bidirectional attention cannot generate.")


def layer_types(config: Any, supported: tuple[str, ...] = (FULL, SLIDING)) -> list[str]:
    kinds = getattr(config, "layer_types", None) or [FULL] * config.num_hidden_layers
    if unknown := set(kinds) - set(supported):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported for this family.")
    return kinds


def context_limit(config: Any) -> int:
    if config.max_position_embeddings < 2:
        raise CheckpointError("max_position_embeddings must be at least 2.")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn" or rope.get("factor") is None:
        return config.max_position_embeddings
    return max(config.max_position_embeddings, int(rope["factor"] * rope["original_max_position_embeddings"]))


def attention(config: Any, kind: str, *, partial_rotary: bool = False, **traits: Any) -> AttentionConfig:
    """Returns the attention config for a layer of type `kind`. `traits` sets further `AttentionConfig` fields."""
    if getattr(config, "rope_interleaved", False):
        raise CheckpointError("rope_interleaved is not supported. Export the weights in transformers' layout.")
    rope = dict(config.rope_parameters.get(kind, config.rope_parameters))
    if rope["rope_type"] == "yarn" and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = Rotary.from_parameters(rope, head_dim, partial=partial_rotary)
    window = getattr(config, "sliding_window", None) if kind == SLIDING else None
    if window is not None and window < 1:
        raise CheckpointError(f"sliding_window must be at least 1, not {window}.")
    return AttentionConfig(config.num_attention_heads, config.num_key_value_heads, head_dim, rotary, window, **traits)
