"""The supported families, by the `model_type` of their config."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from jaxspec.convert.families import gemma4, llama, mimo, nemotron_h, qwen3_5
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.layers.weights import Compute
from jaxspec.models.base import Target
from jaxspec.models.gemma4 import Gemma4
from jaxspec.models.llama import build as build_llama
from jaxspec.models.nemotron_h import build as build_nemotron_h
from jaxspec.models.qwen2 import build as build_qwen2
from jaxspec.models.qwen3 import build as build_qwen3
from jaxspec.models.qwen3_5 import build as build_qwen3_5
from jaxspec.models.qwen3_moe import build as build_qwen3_moe


class Family(NamedTuple):
    """Its functions take the transformers config of the text model, and some the names of the stored tensors."""

    architecture: str  # The class that it reproduces.
    build: Callable[[Any, Compute], Target]  # A model with unfilled weights.
    names: Callable[[Any, Collection[str]], WeightMapping] = llama.names
    plan_head: Callable[[Any, Collection[str], Compute], Plan | None] | None = None  # Its MTP head, if one is stored.
    config_type: str | None = None  # Whose config class reads its config, where transformers has none for it.
    aliases: tuple[str, ...] = ()  # Other names of its architecture.


QWEN3_5 = build_qwen3_5, qwen3_5.names, qwen3_5.plan_head
FAMILIES = {
    "llama": Family("LlamaForCausalLM", build_llama),
    "qwen2": Family("Qwen2ForCausalLM", build_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", build_qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", build_qwen3_moe),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", *QWEN3_5),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", *QWEN3_5),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", *QWEN3_5),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", *QWEN3_5),
    "mimo": Family("MiMoForCausalLM", build_qwen2, mimo.names, mimo.plan_head, config_type="qwen2"),
    "gemma4": Family("Gemma4ForConditionalGeneration", Gemma4, gemma4.names),
    "gemma4_text": Family("Gemma4ForCausalLM", Gemma4, gemma4.names),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        build_nemotron_h,
        nemotron_h.names,
        nemotron_h.plan_head,
        aliases=("NemotronHybridForCausalLM",),
    ),
}
