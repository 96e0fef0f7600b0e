"""Lists the supported model families by the `model_type` of their config, and lets a user add one."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.convert.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mimo,
    mistral,
    nemotron_h,
    olmo,
    phi3,
    qwen3_5,
    qwen3_next,
    smollm3,
)
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.files.tokenizer import Overrides
from jaxspec.convert.files.upstream import transformers
from jaxspec.convert.names import Plan, RenamedMapping, WeightMapping
from jaxspec.errors import OptionError, brief
from jaxspec.layers.weights import Compute
from jaxspec.models.base import Target
from jaxspec.models.decoder import Decoder
from jaxspec.models.deepseek_v3 import build as build_deepseek_v3
from jaxspec.models.deepseek_v3 import layer as deepseek_v3_layer
from jaxspec.models.gemma3 import build as build_gemma3
from jaxspec.models.gemma4 import Gemma4
from jaxspec.models.glm4_moe import build as build_glm4_moe
from jaxspec.models.glm4_moe import layer as glm4_moe_layer
from jaxspec.models.gpt_oss import build as build_gpt_oss
from jaxspec.models.granite import build as build_granite
from jaxspec.models.granite import build_hybrid as build_granite_hybrid
from jaxspec.models.llama import build as build_llama
from jaxspec.models.mistral import build as build_mistral
from jaxspec.models.mixtral import build as build_mixtral
from jaxspec.models.nemotron_h import build as build_nemotron_h
from jaxspec.models.olmo import build as build_olmo
from jaxspec.models.phi3 import build as build_phi3
from jaxspec.models.qwen2 import build as build_qwen2
from jaxspec.models.qwen3 import build as build_qwen3
from jaxspec.models.qwen3_5 import build as build_qwen3_5
from jaxspec.models.qwen3_moe import build as build_qwen3_moe
from jaxspec.models.qwen3_next import build as build_qwen3_next
from jaxspec.models.smollm3 import build as build_smollm3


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
    # This rewrites the text model's fields in config.json, where transformers would read them wrongly.
    edit_fields: Callable[[dict[str, Any]], dict[str, Any]] = dict
    # This maps a config flag to a bias that it adds to a layer, where that differs from Llama.
    bias_flags: Mapping[str, str] = {}
    # This rearranges a base model's tensors to suit the names of an adapter's tensors.
    prepare_for_adapter: Callable[[Tensors, Collection[str]], None] = lambda tensors, adapted: None
    tokenizer: Callable[[Any], Overrides] = lambda config: Overrides()
    extra_files: tuple[str, ...] = ()  # These weight files are read if they exist, even if the index omits them.


def _multimodal(model_type: str, class_stem: str, *functions: Any, **fields: Any) -> dict[str, Family]:
    """Returns the entries of a multimodal family and its text model. Trainers save either with the other's class."""
    whole, text = f"{class_stem}ForConditionalGeneration", f"{class_stem}ForCausalLM"
    return {
        model_type: Family(whole, *functions, **fields)._replace(aliases=(text,)),
        f"{model_type}_text": Family(text, *functions, **fields)._replace(aliases=(whole,)),
    }


_mistral = functools.partial(Family, build=build_mistral, tokenizer=mistral.tokenizer)
_kimi = functools.partial(Family, tokenizer=deepseek_v3.kimi_tokenizer)
QWEN3_5 = build_qwen3_5, qwen3_5.names, qwen3_5.plan_head
DEEPSEEK_V3 = build_deepseek_v3, deepseek_v3.names, functools.partial(deepseek_v3.plan_head, deepseek_v3_layer)
GLM4_MOE = build_glm4_moe, deepseek_v3.names, functools.partial(deepseek_v3.plan_head, glm4_moe_layer)
FAMILIES = {
    "llama": Family("LlamaForCausalLM", build_llama),
    "smollm3": Family("SmolLM3ForCausalLM", build_smollm3, tokenizer=smollm3.tokenizer),
    "mistral": _mistral("MistralForCausalLM", aliases=("MinistralForCausalLM",), edit_fields=mistral.find_ministral),
    "ministral": _mistral("MinistralForCausalLM", aliases=("MistralForCausalLM",)),
    "ministral3": _mistral("Ministral3ForCausalLM"),
    "mistral3": _mistral("Mistral3ForConditionalGeneration", edit_fields=mistral.check_text_model),
    "mixtral": Family(
        "MixtralForCausalLM", build_mixtral, mistral.mixtral_names, prepare_for_adapter=mistral.fuse_experts
    ),
    "phi3": Family("Phi3ForCausalLM", build_phi3, phi3.names, edit_fields=phi3.state_factor),
    "olmo2": Family("Olmo2ForCausalLM", build_olmo, olmo.names),
    "olmo3": Family("Olmo3ForCausalLM", build_olmo, olmo.names, edit_fields=olmo.split_rope),
    "granite": Family("GraniteForCausalLM", build_granite),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", build_granite_hybrid, granite.hybrid_names),
    "qwen2": Family("Qwen2ForCausalLM", build_qwen2),
    "qwen3": Family("Qwen3ForCausalLM", build_qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", build_qwen3_moe),
    "qwen3_next": Family("Qwen3NextForCausalLM", build_qwen3_next, qwen3_next.names, qwen3_next.plan_head),
    **_multimodal("qwen3_5", "Qwen3_5", *QWEN3_5),
    **_multimodal("qwen3_5_moe", "Qwen3_5Moe", *QWEN3_5),
    "mimo": Family("MiMoForCausalLM", build_qwen2, mimo.names, mimo.plan_head, config_type="qwen2"),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", *DEEPSEEK_V3),
    "kimi_k2": _kimi("DeepseekV3ForCausalLM", *DEEPSEEK_V3, config_type="deepseek_v3"),
    "kimi_k25": _kimi("KimiK25ForConditionalGeneration", *DEEPSEEK_V3, aliases=("Kimi_K25ForConditionalGeneration",)),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM",
        *GLM4_MOE,
        bias_flags={"attention_bias": "mixer.q_proj.bias"},
        extra_files=("mtp.safetensors",),
    ),
    "glm4_moe_lite": Family("Glm4MoeLiteForCausalLM", *DEEPSEEK_V3, edit_fields=deepseek_v3.list_dense_layers),
    **_multimodal("gemma3", "Gemma3", build_gemma3, edit_fields=gemma3.split_rope),
    **_multimodal("gemma4", "Gemma4", Gemma4, gemma4.names),
    "gpt_oss": Family("GptOssForCausalLM", build_gpt_oss, gpt_oss.names, tokenizer=gpt_oss.tokenizer),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        build_nemotron_h,
        nemotron_h.names,
        nemotron_h.plan_head,
        aliases=("NemotronHybridForCausalLM",),
    ),
}
# These model types cannot be registered. Any other can, so a program that adds a family keeps working once that family
# is built in. Speech models and trained drafters are recognised before any family is looked up.
RESERVED = r"llama|mimo|nemotron_h|qwen2|qwen3(_moe)?|(qwen3_5(_moe)?|gemma4)(_text)?"
RESERVED += "|gemma4_assistant|nemo_speechlm|jaxspec_mtp"


def register_family(
    model_type: str,
    build: Callable[[Any, Compute], Decoder],
    architecture: str,
    *,
    renames: Mapping[str, str] | None = None,
    ignored: Sequence[str] = (),
    config_type: str | None = None,
) -> None:
    """Adds a model family to this process. Registering it again replaces it, for models that are loaded afterwards.

    Args:
        model_type: The `model_type` in the family's config.json. It replaces a built-in family, except that Llama,
            Qwen2, Qwen3, Qwen3.5, MiMo, Gemma 4, Nemotron-H and the speech models are refused.
        build: A function `build(config, compute)` that returns a `jaxspec.nn.Decoder` for a transformers config. It is
            called several times for each model, and should raise an error for config values that it does not implement.
        architecture: The class name in the config's `architectures`, such as "ArceeForCausalLM".
        renames: Regex patterns and their replacements. They are applied in order to the name that a tensor would have
            in a Llama checkpoint, to give its stored name. If the parts of a fused projection all get one name, they
            are read from that one tensor.
        ignored: Regex patterns that match the whole names of stored tensors that cannot affect the output. Any other
            tensor that no weight uses is an error.
        config_type: For a family that transformers lacks, the model type whose config class reads its config.json, such
            as "llama". That class's defaults apply, and other fields become attributes.
    """
    if re.fullmatch(RESERVED, _name("model_type", model_type)):
        raise OptionError(f"model_type {model_type!r} is built in, and cannot be replaced.")
    _check_build(build)
    architecture, renames, ignored = _name("architecture", architecture), _renames(renames), _ignored(ignored)
    reader = model_type if config_type is None else _name("config_type", config_type)
    if reader not in transformers().CONFIG_MAPPING:
        raise OptionError(
            f"transformers has no config class for {brief(reader)}. Set config_type to a model type that it has and "
            'whose config is similar, such as "llama".'
        )

    def build_decoder(config: Any, compute: Compute) -> Decoder:
        if not isinstance(model := build(config, compute), Decoder):
            raise OptionError(
                f"The build function of {model_type!r} must return a jaxspec.nn.Decoder, not a {type(model).__name__}."
            )
        return model

    def names(config: Any, stored: Collection[str]) -> WeightMapping:
        usual = llama.names(config, stored)
        return RenamedMapping(renames, (*usual.ignored, *ignored), base=usual)

    FAMILIES[model_type] = Family(architecture, build_decoder, names, config_type=config_type)


def _name(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{option} must be a string that is not empty, not {brief(value)}.")
    return value


def _check_build(build: Any) -> None:
    try:
        inspect.signature(build).bind("config", "compute")
    except (TypeError, ValueError) as error:
        raise OptionError(f"build must be a function that takes (config, compute), not {brief(build)}.") from error


def _renames(renames: Any) -> dict[str, str]:
    if not isinstance(renames, Mapping | None):
        raise OptionError(f"renames must be a dict of regex patterns and their replacements, not {brief(renames)}.")
    for pattern, replacement in (renames or {}).items():
        _check_pattern("renames", pattern, replacement)
    return dict(renames or {})


def _ignored(ignored: Any) -> tuple[str, ...]:
    if isinstance(ignored, str) or not isinstance(ignored, Collection):
        raise OptionError(f"ignored must be a list of regex patterns, not {brief(ignored)}.")
    for pattern in ignored:
        _check_pattern("ignored", pattern)
    return tuple(ignored)


def _check_pattern(option: str, pattern: Any, replacement: Any = "") -> None:
    for text in (pattern, replacement):
        if not isinstance(text, str):
            raise OptionError(f"{option} must hold only strings, not {brief(text)}.")
    try:
        re.sub(pattern, replacement, "")
    except (re.error, IndexError) as error:  # An unknown group name in the replacement raises IndexError.
        raise OptionError(f"In {option}, the entry {brief(pattern)} is not a valid regex: {error}.") from error
