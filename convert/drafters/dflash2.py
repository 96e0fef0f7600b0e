"""Reads the configs and maps the tensor names of DFlash 2 drafts, in the original and the speculators layouts."""

from collections.abc import Collection

from jaxspec.convert.drafters import dflash
from jaxspec.convert.drafters.pairing import DRAFT_NAMES, Pairing
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters.dflash import DFlashConfig
from jaxspec.drafters.dflash2 import DFlash2, DFlash2Config
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.models.configs import SLIDING, layer_types

NAME = "DFlash 2 draft"
SPECULATORS_DEFAULTS = {
    "sliding_window_non_causal": True,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


def recognises(fields: dict) -> bool:
    if "speculators_model_type" in fields:
        return fields["speculators_model_type"] == "dflash2"
    return "DFlash2DraftModel" in str(fields.get("architectures"))


def plan(pairing: Pairing, compute: Compute) -> Plan:
    fields = (SPECULATORS_DEFAULTS if pairing.is_speculators else {}) | pairing.settings("dflash_config", "")
    backbone, vocabulary = dflash.read_backbone(pairing, fields, compute, has_default_taps=not pairing.is_speculators)
    hidden, vocab_size = backbone.layers.hidden_size, backbone.layers.vocab_size
    config = DFlash2Config(
        kernel_size=pairing.integer(fields, "conv_kernel_size", range(1, backbone.block_size + 1)),
        group_size=pairing.integer(fields, "conv_group_size", range(1, hidden + 1)),
        rank=pairing.integer(fields, "selector_rank", range(1, 2**16)),
        top_k=pairing.integer(fields, "selector_top_k", range(1, vocab_size + 1)),
    )
    if hidden % config.group_size:
        raise CheckpointError(f"conv_group_size ({config.group_size}) must divide hidden_size ({hidden}).")
    if vocabulary.lm_head is not None and vocabulary.lm_head.size != vocab_size:
        raise CheckpointError("it has a reduced vocabulary, which DFlash 2 does not define.")
    _check_window(backbone)
    return Plan(DFlash2(backbone, config, vocabulary, compute), _names(pairing.stored))


def _check_window(backbone: DFlashConfig) -> None:
    """The authors' window also limits how far ahead a token sees, and the attention kernels have no such limit."""
    sees_ahead = SLIDING in layer_types(backbone.layers) and SLIDING not in backbone.causal_kinds
    if sees_ahead and not backbone.anchored_window and backbone.layers.sliding_window < backbone.block_size:
        raise CheckpointError(
            f"a sliding_window ({backbone.layers.sliding_window}) below the block_size ({backbone.block_size}) is not "
            "supported in layers that are not causal."
        )


def _names(stored: Collection[str]) -> WeightMapping:
    renames = {r"^(?=\w+_codebook\.|hidden_projection\.)": "candidate_selector."}
    # The published codebooks have no ".weight", but `save_pretrained` of the authors' class adds it.
    if not any(name.endswith("_codebook.weight") for name in stored):
        renames[r"_codebook\.weight"] = "_codebook"
    return DRAFT_NAMES.extended(renames)
