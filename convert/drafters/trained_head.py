"""Reads the folder that `jaxspec train` writes: an MTP head with a reduced vocabulary, and its target's details."""

import functools
from typing import Any

from jaxspec.convert.drafters.pairing import OtherTargetError, Pairing
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.drafters import mtp
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import CheckpointError
from jaxspec.layers.attention import AttentionConfig, SelfAttention
from jaxspec.layers.block import Block
from jaxspec.layers.mlp import GatedMLP
from jaxspec.layers.norm import RMSNorm
from jaxspec.layers.rotary import Rotary
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute
from jaxspec.utils.validation import is_integer

NAME, MODEL_TYPE = "trained MTP head", "jaxspec_mtp"
STATE_FOLDER = "training"  # This subfolder holds what a training run needs to resume.
# Nothing is renamed, so the modules' attribute names are part of the stored format.
NAMES = WeightMapping({}, verbatim=True)
TARGET_FIELDS = {"hidden_size": "hidden size", "vocab_size": "vocabulary size", "num_hidden_layers": "number of layers"}
SIZES = "num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "sliding_window"


def recognises(fields: dict) -> bool:
    return fields.get("model_type") == MODEL_TYPE


def describe(model: Any, layer: dict[str, Any] | None, draft_vocab_size: int) -> dict[str, Any]:
    """Returns the config of a head for the `Checkpoint` `model`.

    If `layer` is None, the head has the architecture of the checkpoint's own MTP head.
    """
    target = {"name": model.source.origin, "fingerprint": model.fingerprint}
    target |= {field: getattr(model.config, field) for field in TARGET_FIELDS}
    return {"model_type": MODEL_TYPE, "layer": layer, "draft_vocab_size": draft_vocab_size, "target": target}


def plan(pairing: Pairing, compute: Compute) -> Plan:
    made_for, model = pairing.block("target"), pairing.model
    for field, label in TARGET_FIELDS.items():
        pairing.require_same(label, made_for[field], getattr(model.config, field))
    if not model.source.headers_only and made_for["fingerprint"] != model.fingerprint:
        pairing.warning = (
            f"was trained for {made_for['name']}, whose weights differ from those of {model.name}. The output is "
            "unchanged, but fewer drafts may be accepted. `jaxspec train --init` adapts it."
        )
    return Plan(build(pairing.fields, model, compute), NAMES)


def build(fields: dict[str, Any], model: Any, compute: Compute) -> mtp.MTP:
    hidden, vocab_size = model.config.hidden_size, model.config.vocab_size
    if fields["layer"] is not None:
        steps, embedding = [_step(fields["layer"], hidden, compute)], None
    elif own := model.plan_head(compute):
        steps, embedding = own.module.steps, own.module.vocabulary.embed_tokens
    else:
        raise OtherTargetError("it is built like its target's own MTP head, and this one has none")
    if not is_integer(rows := fields["draft_vocab_size"]) or not 1 <= rows <= vocab_size:
        raise CheckpointError(f"draft_vocab_size must be from 1 to {vocab_size}, not {rows!r}.")
    soft_cap = getattr(model.config, "final_logit_softcapping", None)
    lm_head = VocabEmbedding(rows, hidden, compute, soft_cap=soft_cap, reduced_from=vocab_size)
    return mtp.MTP(hidden, steps, Vocabulary(embedding, lm_head), compute)


def _step(layer: dict[str, Any], hidden: int, compute: Compute) -> mtp.Step:
    heads, kv_heads, head_dim, inner, window = sizes = [layer[field] for field in SIZES]
    if not all(is_integer(size) and size > 0 for size in sizes):
        raise CheckpointError(f"its {', '.join(SIZES)} must be positive integers.")
    rope = {"rope_type": "default", **{field: layer[field] for field in ("rope_theta", "partial_rotary_factor")}}
    rotary = Rotary.from_parameters(rope, head_dim, partial=True)
    attention = AttentionConfig(heads, kv_heads, head_dim, rotary, window, qk_norm=True, keeps_pages=True)
    norm = functools.partial(RMSNorm, epsilon=float(layer["rms_norm_eps"]), compute=compute)
    block = Block(hidden, norm, SelfAttention(hidden, attention, norm, compute), GatedMLP(hidden, inner, compute))
    return mtp.Step(hidden, [block], norm, compute, state_first=False)
