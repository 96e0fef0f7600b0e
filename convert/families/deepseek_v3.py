"""Maps the tensor names of DeepSeek-V3, Kimi K2 and GLM. Their MTP heads are stored as layers after the last one."""

import re
from collections.abc import Callable, Collection
from typing import Any

from jaxspec.convert.families import llama
from jaxspec.convert.files.tokenizer import Overrides
from jaxspec.convert.names import COMMON_RENAMES, Plan, WeightMapping
from jaxspec.drafters import mtp
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.layers.block import Block
from jaxspec.layers.weights import Compute
from jaxspec.models import configs

HEAD_PARTS = {"embedding_norm": "enorm", "state_norm": "hnorm", "join": "eh_proj", "output_norm": "shared_head.norm"}
COPIES = r".*\.(embed_tokens|shared_head\.head)\.weight"  # Some heads store the target's embedding and LM head again.


def names(config: Any, stored: Collection[str]) -> WeightMapping:
    usual = llama.names(config, stored)
    return usual.extended(_layer_renames(config), *(rf"{re.escape(step)}\..*" for step in _steps(config, stored)))


def plan_head(
    layer: Callable[[Any, Compute], Block], config: Any, stored: Collection[str], compute: Compute
) -> Plan | None:
    """`layer` builds one of the target's layers with experts."""
    if not (prefixes := _steps(config, stored)):
        return None
    hidden, norm = config.hidden_size, configs.norm(config, compute)
    steps = [mtp.Step(hidden, [layer(config, compute)], norm, compute, state_first=False) for _ in prefixes]
    renames = COMMON_RENAMES | _layer_renames(config) | HEAD_PARTS
    renames |= {rf"^steps\.{step}(\.layers\.0)?\.": f"{prefix}." for step, prefix in enumerate(prefixes)}
    others = rf"(?!({'|'.join(map(re.escape, prefixes))})\.).*"
    mapping = WeightMapping(renames, (others, COPIES, llama.ROPE_BUFFERS))
    return Plan(mtp.MTP(hidden, steps, Vocabulary(), compute), mapping)


def list_dense_layers(fields: dict[str, Any]) -> dict[str, Any]:
    """Applies `first_k_dense_replace` to GLM-4.7-Flash, whose class in transformers reads only `mlp_layer_types`."""
    if fields.get("mlp_layer_types") or not {"first_k_dense_replace", "num_hidden_layers"} <= fields.keys():
        return fields
    dense, layers = fields["first_k_dense_replace"], range(fields["num_hidden_layers"])
    return fields | {"mlp_layer_types": ["dense" if index < dense else "sparse" for index in layers]}


def kimi_tokenizer(config: Any) -> Overrides:
    """Kimi's settings name a class in its own code. A tokenizer.json that the user adds must be read without it."""
    return Overrides(dropped_settings=("auto_map", "tokenizer_class"))


def _layer_renames(config: Any) -> dict[str, str]:
    renames = {r"\.e_score": ".gate.e_score", "kv_b_proj$": "kv_b_proj.weight"}
    return renames if getattr(config, "q_lora_rank", None) else renames | {"q_b_proj": "q_proj"}


def _steps(config: Any, stored: Collection[str]) -> list[str]:
    """Returns the stored name of each of the head's layers.

    A further layer counts only if it has a head's own tensors, so a wrong `num_hidden_layers` is still an error.
    """
    usual = llama.names(config, stored)
    steps: list[str] = []
    while True:
        step = usual.rename(f"layers.{config.num_hidden_layers + len(steps)}")
        if not any(f"{step}.{part}.weight" in stored for part in HEAD_PARTS.values()):
            return steps
        steps.append(step)
