"""Reads the configs and maps the tensor names of DFlash drafts, in the original and the speculators layouts."""

from typing import Any

from jaxspec.convert.drafters.pairing import DRAFT_NAMES, Pairing
from jaxspec.convert.names import Plan
from jaxspec.drafters.dflash import DFlash, DFlashConfig
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.models.configs import FULL, SLIDING, layer_types

NAME = "DFlash draft"
MASK_FILE = "mask_embedding.pt"


def recognises(fields: dict) -> bool:
    if "speculators_model_type" in fields:
        return fields["speculators_model_type"] == "dflash"
    return "dflash_config" in fields or _has_dflash_class(fields)


def plan(pairing: Pairing, compute: Compute) -> Plan:
    fields = pairing.settings("dflash_config", "")
    if not pairing.is_speculators and fields.get("architectures") and not _has_dflash_class(fields):
        pairing.refuse(fields, architectures=None)
    is_original = not pairing.is_speculators
    # The authors' Gemma drafts expect Gemma's own scale, unless they state another. speculators trains without it.
    is_gemma = pairing.target.model_type.startswith("gemma")
    is_scaled = is_original and is_gemma and _scale(fields, "input_embedding_scale") == 1
    backbone = read_backbone(pairing, fields, compute, has_default_taps=is_original, keeps_targets_scale=is_scaled)
    return Plan(DFlash(*backbone, compute), DRAFT_NAMES)


def read_backbone(
    pairing: Pairing,
    fields: dict[str, Any],
    compute: Compute,
    *,
    has_default_taps: bool,
    keeps_targets_scale: bool = False,
) -> tuple[DFlashConfig, Vocabulary]:
    """Reads what all block drafts share. A borrowed embedding is unscaled, unless `keeps_targets_scale`."""
    layers = pairing.layer_config(("qwen3", "llama"))  # Both model types are built as Qwen3 layers.
    _refuse_variants(pairing, fields, layers.hidden_size)
    default_taps = _default_taps(layers.num_hidden_layers, pairing.target.num_hidden_layers)
    taps = pairing.taps(default_taps if has_default_taps else [])
    vocabulary = pairing.vocabulary(layers.hidden_size, DRAFT_NAMES, compute)
    embedding_scale = _scale(fields, "input_embedding_scale")
    if not keeps_targets_scale:
        embedding_scale /= pairing.borrowed_scale(vocabulary)
    config = DFlashConfig(
        layers,
        taps,
        block_size=pairing.integer(fields, "block_size", range(2, 1025)),
        mask_token=pairing.integer(fields, "mask_token_id", range(layers.vocab_size)),
        causal_kinds=_causal_kinds(pairing, fields, layers),
        anchored_window=pairing.is_speculators,
        from_anchor=pairing.switch(fields, "sample_from_anchor"),
        embedding_scale=embedding_scale,
        logit_scale=_scale(fields, "output_multiplier"),
        soft_cap=_scale(fields, "final_logit_softcapping") if fields.get("final_logit_softcapping") else None,
    )
    return config, vocabulary


def _has_dflash_class(fields: dict[str, Any]) -> bool:
    return "DFlashDraftModel" in str(fields.get("architectures"))


def _refuse_variants(pairing: Pairing, fields: dict[str, Any], hidden: int) -> None:
    pairing.refuse(fields, use_swa=False, swa_window_size=None, attention_sink_bias=False, attention_value_scale=1)
    pairing.refuse(fields, is_neox_style=True, logit_scale=1, target_hidden_size=hidden)
    pairing.refuse(fields, add_swa_attention_sink_bias=False, use_aux_hidden_state=True)
    pairing.source.fetch([MASK_FILE])
    if pairing.source.has(MASK_FILE):
        raise CheckpointError(f"{MASK_FILE}, which replaces the mask token's embedding, is not supported.")


def _default_taps(count: int, target_layers: int) -> list[int]:
    """Returns the evenly spaced target layers whose inputs a draft reads when its config names none."""
    if count == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (count - 1)) + 1 for index in range(count)]


def _scale(fields: dict[str, Any], name: str) -> float:
    if not isinstance(scale := fields.get(name, 1), int | float) or not 0 < scale < 1e30:
        raise CheckpointError(f"{name} must be a positive number, not {scale!r}.")
    return float(scale)


def _causal_kinds(pairing: Pairing, fields: dict[str, Any], layers: Any) -> tuple[str, ...]:
    for name in ("is_causal", "causal"):
        if name in fields:
            return (FULL, SLIDING) if pairing.switch(fields, name) else ()
    if SLIDING in layer_types(layers):
        pairing.note_disputed_default(fields, "sliding_window_non_causal")
    return () if pairing.switch(fields, "sliding_window_non_causal") else (SLIDING,)
