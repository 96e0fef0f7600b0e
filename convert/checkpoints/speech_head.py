"""Decides from a NeMo export's config whether it has an MTP head, and checks that against its tensors."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

from jaxspec.convert.families import nemotron_h
from jaxspec.errors import CheckpointError
from jaxspec.utils.validation import is_integer

LAYER_TYPES = {"*": "full_attention", "E": "moe", "M": "linear_attention", "-": "mlp"}


def head_config(
    fields: Mapping[str, Any], decoder_fields: Mapping[str, Any], config: Any, stored: Collection[str]
) -> Any:
    """Returns the decoder's config with the MTP head's layer pattern, or None if the export has no head.

    `stored` holds the names of the decoder's tensors. An `mtp` block overrides the older `compute_mtp` flag. The
    decoder's own config fields never enable a head.
    """
    block, has_tensors = fields.get("mtp"), any(name.startswith("mtp.") for name in stored)
    if not isinstance(block, dict | None):
        raise CheckpointError(f"mtp must be a block of settings, not {block!r}.")
    # Exporters disagree on what a block without `enabled` means, so the stored tensors decide.
    enabled = fields.get("compute_mtp") if block is None else block.get("enabled", has_tensors)
    if not isinstance(enabled, bool | None):
        raise CheckpointError(f"mtp.enabled or compute_mtp must be true or false, not {enabled!r}.")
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
    """Checks the number of stored MTP steps against the `mtp` block.

    `num_nextn_predict_layers` counts the steps used in training. With a repeated layer, only one step is stored.
    """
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
    if not isinstance(pattern, str) or set(pattern) - set(LAYER_TYPES):
        raise CheckpointError(f"its hybrid_override_pattern must be made of {''.join(LAYER_TYPES)}, not {pattern!r}.")
    # transformers writes a default list into every config, so the list counts only if a layer count is set too.
    has_list = decoder_fields.get("mtp_layers_block_type") and decoder_fields.get("num_nextn_predict_layers")
    stated = decoder_fields.get("mtp_hybrid_override_pattern") or (has_list and config.mtp_hybrid_override_pattern)
    if stated and stated != pattern:
        raise CheckpointError(f"its pattern is {pattern!r}, but the decoder's config says {stated!r}.")
    config = copy.copy(config)
    config.mtp_layers_block_type = [LAYER_TYPES[symbol] for symbol in pattern]
    return config
