"""Decides from a NeMo export's config whether it has an MTP head, and checks that against its tensors."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from jaxspec.convert.families import nemotron_h
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

SYMBOLS = {"*": "full_attention", "E": "moe", "M": "linear_attention", "-": "mlp"}


def head_config(
    fields: Mapping[str, Any], decoder_fields: Mapping[str, Any], config: Any, stored: Collection[str]
) -> Any:
    """The decoder's config with the head's pattern, or None for no head. `stored` names the decoder's tensors.

    An `mtp` block overrules the older `compute_mtp` switch. The decoder's own fields never turn a head on.
    """
    block, has_tensors = fields.get("mtp"), any(name.startswith("mtp.") for name in stored)
    if not isinstance(block, dict | None):
        raise CheckpointError(f"mtp must be a block of settings, not {block!r}.")
    # Exporters disagree on a block that does not say, so the tensors decide.
    enabled = fields.get("compute_mtp") if block is None else block.get("enabled", has_tensors)
    if not isinstance(enabled, bool | None):
        raise CheckpointError(f"its switch must be true or false, not {enabled!r}.")
    if not enabled:
        return None
    if config.model_type != "nemotron_h":
        raise CheckpointError(f"it enables a head, which only a nemotron_h decoder can have, not {config.model_type}.")
    if not has_tensors:
        raise CheckpointError("it enables a head, but no llm.mtp.* tensor is stored.")
    if block is None:
        return config
    _check_depth(block, nemotron_h.count_steps(stored))
    return _with_pattern(block.get("hybrid_override_pattern"), decoder_fields, config)


def _check_depth(block: Mapping[str, Any], stored_steps: int) -> None:
    """The block's depth counts training iterations, which a repeated layer serves with one stored step."""
    depth, repeated = block.get("num_nextn_predict_layers"), block.get("use_repeated_layer")
    if depth is not None and (not is_integer(depth) or depth < 1):
        raise CheckpointError(f"it enables a head with num_nextn_predict_layers = {depth!r}.")
    expected = 1 if repeated else depth
    if expected and stored_steps and stored_steps != expected:
        raise CheckpointError(
            f"num_nextn_predict_layers = {depth} and use_repeated_layer = {bool(repeated)} call for {expected} stored "
            f"steps, but there are {stored_steps}."
        )


def _with_pattern(pattern: Any, decoder_fields: Mapping[str, Any], config: Any) -> Any:
    if not pattern:
        return config
    if not isinstance(pattern, str) or set(pattern) - set(SYMBOLS):
        raise CheckpointError(f"its hybrid_override_pattern must be made of {''.join(SYMBOLS)}, not {pattern!r}.")
    # transformers writes a default list into every config, so that alone is no statement.
    has_list = decoder_fields.get("mtp_layers_block_type") and decoder_fields.get("num_nextn_predict_layers")
    stated = decoder_fields.get("mtp_hybrid_override_pattern") or (has_list and config.mtp_hybrid_override_pattern)
    if stated and stated != pattern:
        raise CheckpointError(f"its pattern is {pattern!r}, but the decoder's config says {stated!r}.")
    config = copy.copy(config)
    config.mtp_layers_block_type = [SYMBOLS[symbol] for symbol in pattern]
    return config
