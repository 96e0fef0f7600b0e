"""Lists the supported model families by the `model_type` of their config."""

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
    """Describes how to load a model family.

    Each function takes the transformers config of the text model. `names` and `plan_head` also take the names of the
    stored tensors.
    """

    architecture: str  # This is the class name in the config's `architectures`.
    build: Callable[[Any, Compute], Target]  # It returns an abstract model, whose weights have only shapes.
    names: Callable[[Any, Collection[str]], WeightMapping] = llama.names
    # `plan_head` returns the plan of the MTP head, or None if none is stored.
    plan_head: Callable[[Any, Collection[str], Compute], Plan | None] | None = None
    # If transformers has no config class for this family, the class of the model type `config_type` reads its config.
    config_type: str | None = None
    aliases: tuple[str, ...] = ()  # These other names are also accepted in `architectures`.


def _multimodal(model_type: str, class_stem: str, *functions: Any) -> dict[str, Family]:
    """Returns the entries of a multimodal family and its text model. Trainers save either with the other's class."""
    whole, text = f"{class_stem}ForConditionalGeneration", f"{class_stem}ForCausalLM"
    return {
        model_type: Family(whole, *functions)._replace(aliases=(text,)),
        f"{model_type}_text": Family(text, *functions)._replace(aliases=(whole,)),
    }


QWEN3_5 = build_qwen3_5, qwen3_5.names, qwen3_5.plan_head
FAMILIES = {
    "llama": Family("LlamaForCausalLM", build_llama),
    "qwen2": Family("Qwen2ForCausalLM", build_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", build_qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", build_qwen3_moe),
    **_multimodal("qwen3_5", "Qwen3_5", *QWEN3_5),
    **_multimodal("qwen3_5_moe", "Qwen3_5Moe", *QWEN3_5),
    "mimo": Family("MiMoForCausalLM", build_qwen2, mimo.names, mimo.plan_head, config_type="qwen2"),
    **_multimodal("gemma4", "Gemma4", Gemma4, gemma4.names),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        build_nemotron_h,
        nemotron_h.names,
        nemotron_h.plan_head,
        aliases=("NemotronHybridForCausalLM",),
    ),
}
