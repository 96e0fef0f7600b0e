"""Reads the fields of transformers' configs that have the same names in all families."""

import functools
from typing import Any

from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import AttentionConfig
from jaxspec.layers.norm import Norm, RMSNorm
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.sigmoid_router import SigmoidRouter
from jaxspec.layers.weights import Compute

FULL, SLIDING = "full_attention", "sliding_attention"


def norm(config: Any, compute: Compute, offset: float = 0) -> Norm:
    return functools.partial(RMSNorm, epsilon=config.rms_norm_eps, compute=compute, offset=offset)


def require_silu(config: Any) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise CheckpointError(f"hidden_act {config.hidden_act!r} is not supported for this family, only 'silu'.")


def require(config: Any, field: str, supported: Any) -> None:
    """Raises if the config has this field with another value."""
    if (value := getattr(config, field, supported)) != supported:
        raise CheckpointError(f"{field} {value!r} is not supported for this family, only {supported!r}.")


def require_causal(config: Any) -> None:
    if not getattr(config, "is_causal", True):
        raise CheckpointError("is_causal is false, but a model with bidirectional attention cannot generate.")


def layer_types(config: Any, supported: tuple[str, ...] = (FULL, SLIDING), default: str = FULL) -> list[str]:
    kinds = getattr(config, "layer_types", None) or [default] * config.num_hidden_layers
    if unknown := set(kinds) - set(supported):
        raise CheckpointError(f"layer_types {sorted(unknown)} are not supported for this family.")
    return kinds


def rope_parameters(config: Any, kind: str = FULL) -> dict[str, Any]:
    """Returns the RoPE settings of a layer of type `kind`, with those that follow from the rest of the config."""
    stated = getattr(config, "rope_parameters", None) or {}
    rope = dict(stated.get(kind, stated))
    if rope.get("rope_type") in ("yarn", "longrope") and rope.get("factor") is None:
        rope["factor"] = config.max_position_embeddings / rope["original_max_position_embeddings"]
    return rope | {"is_long": getattr(config, "uses_long_factor", False)}  # `Checkpoint.choose_context` sets this.


def short_context(config: Any) -> int | None:
    """Returns the context that LongRoPE's short factors serve, or None for any other RoPE."""
    rope = rope_parameters(config)
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def context_limit(config: Any) -> int:
    if config.max_position_embeddings < 2:
        raise CheckpointError("max_position_embeddings must be at least 2.")
    rope = rope_parameters(config)
    if (short := short_context(config)) and not rope["is_long"]:
        return min(short, config.max_position_embeddings)
    if rope.get("rope_type") != "yarn":
        return config.max_position_embeddings
    return max(config.max_position_embeddings, int(rope["factor"] * rope["original_max_position_embeddings"]))


def sigmoid_router(config: Any) -> SigmoidRouter:
    count, groups, kept = config.n_routed_experts, config.n_group or 1, config.topk_group or 1
    if not 1 <= kept <= groups or count % groups or count < 2 * groups:
        raise CheckpointError("n_group must split the experts into equal groups, of which topk_group are kept.")
    return SigmoidRouter(config.num_experts_per_tok, groups, kept, config.norm_topk_prob, config.routed_scaling_factor)


def attention(config: Any, kind: str, *, partial_rotary: bool = False, **traits: Any) -> AttentionConfig:
    """Returns the attention config for a layer of type `kind`. `traits` sets further `AttentionConfig` fields."""
    if getattr(config, "rope_interleaved", False):
        raise CheckpointError("rope_interleaved is not supported. Export the weights in transformers' layout.")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = Rotary.from_parameters(rope_parameters(config, kind), head_dim, partial=partial_rotary)
    window = getattr(config, "sliding_window", None) if kind == SLIDING else None
    if window is not None and window < 1:
        raise CheckpointError(f"sliding_window must be at least 1, not {window}.")
    return AttentionConfig(config.num_attention_heads, config.num_key_value_heads, head_dim, rotary, window, **traits)
