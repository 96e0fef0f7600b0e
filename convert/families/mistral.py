"""Maps the tensor names of Mixtral, and mends Mistral's config and tokenizer."""

from collections.abc import Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.files.expert_stacks import stack_experts
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.files.tokenizer import Overrides
from jaxspec.convert.names import RenamedMapping, WeightMapping
from jaxspec.errors import CheckpointError

EXPERT_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
TEXT_MODELS = "mistral", "ministral", "ministral3"
TEKKEN_SIZE = 131072  # The vocabulary of Mistral's Tekken tokenizer has this many tokens.


def mixtral_names(config: Any, stored: Collection[str]) -> WeightMapping:
    usual = llama.names(config, stored)
    if not any(".block_sparse_moe." in name for name in stored):  # transformers 5 holds the experts as Qwen3-MoE's.
        return usual
    return RenamedMapping(EXPERT_NAMES, usual.ignored, base=usual)


def fuse_experts(tensors: Tensors, adapted: Collection[str]) -> None:
    """Gives Mixtral's experts the layout of transformers 5, if an adapter was trained on that."""
    if not any(".mlp." in name for name in adapted):
        return
    rename = WeightMapping({stored: name for name, stored in EXPERT_NAMES.items()}).rename
    tensors.headers = {rename(name): header for name, header in tensors.headers.items()}
    for router in [name for name in tensors.headers if name.endswith(".mlp.gate.weight")]:
        stack_experts(tensors, router.replace("gate.weight", "experts"))


def check_text_model(fields: dict[str, Any]) -> dict[str, Any]:
    """Mistral 3's config may nest a text model of any type."""
    if (model_type := fields.get("model_type", "mistral")) not in TEXT_MODELS:
        raise CheckpointError(f"Its text model is a {model_type!r}, but only {', '.join(TEXT_MODELS)} are supported.")
    return find_ministral(fields)


def find_ministral(fields: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, a Mistral config that has `layer_types` is a Ministral's."""
    is_ministral = fields.get("model_type") == "mistral" and fields.get("layer_types")
    return fields | {"model_type": "ministral"} if is_ministral else fields


def tokenizer(config: Any) -> Overrides:
    """Some of Mistral's tokenizer.json files have a wrong regex. transformers mends it only beside such a config."""
    if config.vocab_size != TEKKEN_SIZE:
        return Overrides()
    return Overrides({"config.json": b'{"model_type": "mistral"}'}, {"fix_mistral_regex": True})
