"""Reads the config of Gemma 4's assistant, and maps its tensor names."""

import numpy as np

from jaxspec.convert.drafters.pairing import Pairing
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import COMMON_RENAMES, Plan, WeightMapping
from jaxspec.drafters.gemma4_assistant import Gemma4Assistant
from jaxspec.layers.weights import Compute
from jaxspec.models import gemma4

NAME = "Gemma 4 assistant"
ORDERING, EMBEDDING, HEAD = "masked_embedding.token_ordering", "model.embed_tokens.weight", "lm_head.weight"


def recognises(fields: dict) -> bool:
    return fields.get("model_type") == "gemma4_assistant"


def plan(pairing: Pairing, compute: Compute) -> Plan:
    config, target = pairing.read_config(pairing.fields), pairing.target
    pairing.require_same("family", "gemma4_text", target.model_type)
    pairing.require_same("hidden size", config.backbone_hidden_size, target.hidden_size)
    pairing.require_same("vocabulary size", config.text_config.vocab_size, target.vocab_size)
    kv_sources = gemma4.kv_source_layers(target)
    for index, kind in enumerate(config.text_config.layer_types):
        pairing.require_same(f"use of {kind}", True, kind in kv_sources)
        own, source = gemma4.attention(config.text_config, index), gemma4.attention(target, kv_sources[kind])
        pairing.require_same(f"{kind} head size", own.head_dim, source.head_dim)
        pairing.require_same("sliding window", own.window, source.window)
        if own.rotary != source.rotary:
            pairing.require_same(f"{kind} RoPE", config.text_config.rope_parameters[kind], target.rope_parameters[kind])

    # The assistant embeds tokens with the target's embedding, so its own is used only as its LM head.
    head = EMBEDDING if config.tie_word_embeddings and HEAD not in pairing.stored else HEAD
    renames = {
        **COMMON_RENAMES,
        r"^(?=layers\.|norm\.)": "model.",
        r"^head\.weight": head,
        r"^head\.token_ids": ORDERING,
        r"^head\.": "masked_embedding.",
    }
    names = WeightMapping(renames, (EMBEDDING,), {"head.weight": _by_cluster} if config.use_ordered_embeddings else {})
    return Plan(Gemma4Assistant(config, target, compute), names)


def _by_cluster(head: np.ndarray, tensors: Tensors) -> np.ndarray:
    """Reorders the LM head's rows, so that the tokens of each cluster are contiguous."""
    return head[tensors.read_integers(ORDERING)]
