"""Maps the tensor names of Mixtral, and reads Mistral's config."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.names import RenamedMapping, WeightMapping

EXPERT_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
MODULE_NAMES = {stored: name for name, stored in EXPERT_NAMES.items()}


def mixtral_names(config: Any, stored: Collection[str]) -> WeightMapping:
    usual = llama.names(config, stored)
    if not any(".block_sparse_moe." in name for name in stored):  # transformers 5 holds the experts as Qwen3-MoE's.
        return usual
    return RenamedMapping(EXPERT_NAMES, usual.ignored, base=usual)


def find_ministral(fields: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, a Mistral config that has `layer_types` is a Ministral's."""
    is_ministral = fields.get("model_type") == "mistral" and fields.get("layer_types")
    return fields | {"model_type": "ministral"} if is_ministral else fields
