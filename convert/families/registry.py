"""Lists the supported model families by the `model_type` of their config, and lets a user add one."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from jaxspec.convert.families import gemma4, gpt_oss, llama, mimo, nemotron_h, qwen3_5
from jaxspec.convert.files.upstream import transformers
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.errors import OptionError, brief
from jaxspec.layers.weights import Compute
from jaxspec.models.base import Target
from jaxspec.models.decoder import Decoder
from jaxspec.models.gemma4 import Gemma4
from jaxspec.models.gpt_oss import build as build_gpt_oss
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
    "gpt_oss": Family("GptOssForCausalLM", build_gpt_oss, gpt_oss.names),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        build_nemotron_h,
        nemotron_h.names,
        nemotron_h.plan_head,
        aliases=("NemotronHybridForCausalLM",),
    ),
}
# Speech models and trained drafters are recognised by their model types before any family is looked up.
BUILT_IN = frozenset({*FAMILIES, "nemo_speechlm", "gemma4_assistant", "jaxspec_mtp"})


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
        model_type: The `model_type` in the family's config.json. It cannot be a built-in one.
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
    if _name("model_type", model_type) in BUILT_IN:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenamedMapping(WeightMapping):
    """Renames the tensors that `base` names, so that a user's patterns do not depend on which weights jaxspec fuses."""

    base: WeightMapping

    def rename(self, path: str) -> str:
        return super().rename(self.base.rename(path))

    def tensors_for(self, path: str, shape: tuple[int, ...], stored: Collection[str]) -> list[str]:
        def renamed(base_stored: list[str]) -> list[str]:
            names = self.base.tensors_for(path, shape, base_stored)
            return list(dict.fromkeys(WeightMapping.rename(self, name) for name in names))

        # `base` cannot tell from renamed tensors whether experts are stored one by one, so both layouts are tried.
        one_by_one = renamed([f"{self.base.rename(path).rpartition('.')[0]}.0."])
        return one_by_one if any(name in stored for name in one_by_one) else renamed([])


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
