"""Opens a model's Hugging Face checkpoint.

Opening reads only the small files, so an unusable checkpoint is refused before its weights are downloaded.
"""

import copy
import functools
import hashlib
import re
import warnings
from collections.abc import Hashable
from typing import Any, Self

from flax import nnx

from jaxspec.convert.checkpoints.drafts import find_format
from jaxspec.convert.families.registry import FAMILIES, Family
from jaxspec.convert.files import generation, manifest, rope
from jaxspec.convert.files.quantised import schemes
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import FLOAT_TYPES, Header, Tensors
from jaxspec.convert.files.tokenizer import load_tokenizer
from jaxspec.convert.files.upstream import read_config
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.convert.weights import LocatedWeight, locate
from jaxspec.errors import CheckpointError, JaxspecWarning, OptionError
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.models import configs
from jaxspec.sampling_params import GenerationDefaults

# Exporters often leave these config flags wrong. Each maps to the bias that it adds to a layer.
BIAS_FLAGS = {
    "attention_bias": "mixer.o_proj.bias",
    "mlp_bias": "mlp.down_proj.bias",
    "use_bias": "mixer.out_proj.bias",
    "use_conv_bias": "mixer.conv1d.bias",
}
# The tensors or the engine's context may change these fields after the config is read.
CHANGING_FIELDS = *BIAS_FLAGS, "tie_word_embeddings", "vocab_size", "uses_long_factor"


class Checkpoint:
    """Gives access to a model's files. `config` is the transformers config of its text model."""

    def __init__(self, source: Source, fields: dict[str, Any] | None = None):
        """Opens `source`. If `fields` is given, it is used in place of the source's config.json."""
        self.source, self.name, self._fields = source, source.name, fields or source.config
        if fields is None and (draft_format := find_format(source)):
            raise CheckpointError(
                f"The {draft_format.NAME} {self.name} cannot run alone. Pass it as the draft of its target."
            )
        self._scheme, self.manifest = schemes.read_scheme(source, self._fields), manifest.read(source)
        self._family = _find_family(self._fields, self.name)
        self._built: dict[Hashable, Any] = {}
        try:
            reconciled, notes = rope.reconcile(schemes.without_settings(self._fields))
            self._full_config = read_config(_edited(reconciled, self._family), self._family.config_type)
            self.config = _text_config(self._full_config)
            self.max_context = self.abstract_model(SHAPES_ONLY).max_context
            configs.require_causal(self.config)
            notes += _unused_window(self.config)
        except Exception as error:  # This catches our own errors and anything that transformers' validators raise.
            raise CheckpointError(f"config.json of {self.name} cannot be used: {error}") from error
        for note in notes:
            warnings.warn(f"config.json of {self.name} {note}", JaxspecWarning, stacklevel=1)

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.tokenizer_sources, self._full_config, self._family.tokenizer(self.config))

    @property
    def tokenizer_sources(self) -> list[Source]:
        """Returns the sources of the tokenizer's files. A later source's files override an earlier one's."""
        return [self.source]

    @property
    def generation_source(self) -> Source:
        return self.source

    @property
    def portable_fields(self) -> dict[str, Any]:
        """Returns a config.json that describes `tensors` as they are read, and refers to no other folder."""
        return schemes.without_settings(self._fields)

    @property
    def placeholder(self) -> AudioPlaceholder | None:
        """Returns the audio placeholder, or None if the model takes no audio."""
        return None

    @functools.cached_property
    def generation_defaults(self) -> GenerationDefaults:
        name = self.generation_source.name
        settings, eos_tokens = self.generation_fields, self._family.tokenizer(self.config).eos_tokens
        return generation.read_defaults(name, settings, self._fields, self.config, self.tokenizer, eos_tokens)

    @functools.cached_property
    def generation_fields(self) -> dict[str, Any] | None:
        """Returns the content of generation_config.json, or None if there is no such file."""
        source = self.generation_source
        return source.read_json(generation.FILENAME) if source.has(generation.FILENAME) else None

    @functools.cached_property
    def tensors(self) -> Tensors:
        """Returns the stored tensors. The first use downloads them."""
        return read_tensors(self.source, extra_files=self._family.extra_files)

    @property
    def stated_bits(self) -> int | None:
        """Returns the fewest bits that a matrix of integers may have, or None. It downloads no weights."""
        if self.manifest:
            return min((bits for bits, _ in self.manifest.quantised.values()), default=None)
        return min(self._scheme.integer_bits, default=None) if self._scheme else None

    @property
    def states_mxfp4(self) -> bool:
        """Returns whether the config declares MXFP4 experts. It downloads no weights."""
        return self._scheme is not None and self._scheme.method == schemes.MXFP4

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a hash that tells fine-tunes apart, and is the same in any file format and dtype.

        It covers the first four rows of each matrix in the last two layers, rounded to bfloat16. A folder that
        was converted with `quantize` keeps the hash of its source.
        """
        if self.manifest and self.manifest.fingerprint:
            return self.manifest.fingerprint
        digest, last = hashlib.sha256(), tuple(f"layers.{self.config.num_hidden_layers - back}." for back in (1, 2))
        for one in sorted(self.located, key=lambda one: one.path):
            for name in one.sources if one.path.startswith(last) and len(one.variable.shape) == 2 else ():
                digest.update(self.tensors.read(name)[:4].astype(FLOAT_TYPES["BF16"]).tobytes())
        return digest.hexdigest()[:16]

    def choose_context(self, max_context: int | None) -> None:
        """Switches a model with LongRoPE to its long factors, if the short ones cannot serve this context.

        transformers switches when a sequence grows past the short context. A prompt chunk or a block of drafts can
        span that point, so the choice is made once here, as in vLLM. Call this before any plan is made.
        """
        if (short := configs.short_context(self.config)) and (max_context or 0) > short:
            self.config.uses_long_factor = True
            self.max_context = configs.context_limit(self.config)

    def check_context(self, max_context: int | None) -> None:
        if (max_context or 0) <= self.max_context:
            return
        is_short = self.max_context < self.config.max_position_embeddings
        hint = " To use LongRoPE's long factors, pass max_context to jaxspec.load too." if is_short else ""
        raise OptionError(f"max_context is {max_context}, but the model's limit is {self.max_context}.{hint}")

    def with_tensors(self, tensors: Tensors) -> Self:
        """Returns this checkpoint with other tensors, which may be in any layout that its family is published in."""
        other = self._without_cache()
        other.tensors, other.manifest, other.name, other.config = tensors, None, tensors.name, copy.copy(self.config)
        other.config.tie_word_embeddings = self.is_tied
        return other

    def without_data(self) -> Self:
        """Returns this checkpoint without the tensors that a format keeps in memory. They are read again if need be."""
        unopened, other = self._without_cache(), copy.copy(self)

        def read_again(name: str) -> Any:
            return unopened.tensors.headers[name].read()

        headers = self.tensors.headers.items()
        other.tensors = Tensors(
            self.name, {name: Header(functools.partial(read_again, name), *one[1:3]) for name, one in headers}
        )
        return other

    @functools.cached_property
    def located(self) -> list[LocatedWeight]:
        """Returns the target's weights, with their declared shapes and the names of their stored tensors."""
        return locate(self.plan(SHAPES_ONLY), self.tensors)

    @property
    def is_tied(self) -> bool:
        """Returns whether the embedding is the LM head too. The tensors may contradict the config."""
        return self._config_and_mapping[0].tie_word_embeddings

    def abstract_model(self, compute: Compute) -> Any:
        """Builds the model from its config alone, with weights that have only shapes. It downloads nothing."""
        return self._build(self.config, compute)

    def plan(self, compute: Compute) -> Plan:
        config, names = self._config_and_mapping
        return Plan(self._build(config, compute), names)

    def plan_head(self, compute: Compute) -> Plan | None:
        """Returns the plan of the checkpoint's MTP head, or None if it has none."""
        plan_head = self._family.plan_head
        return None if plan_head is None else plan_head(self._config_and_mapping[0], self.tensors.headers, compute)

    @property
    def has_tower(self) -> bool:
        """Returns whether the tensors include those of a supported audio tower."""
        return False

    def plan_tower(self, compute: Compute) -> Plan | None:
        """Returns the plan of the checkpoint's audio tower, or None if it has no supported one."""
        return None

    def for_transformers(self) -> tuple[Any, dict[str, str]]:
        """Returns the text model's config, and a map from tensor names in a text-only checkpoint to the names here."""
        used = [name for one in self.located for name in one.sources]
        return self._config_and_mapping[0], {self._standalone_name(name): name for name in used}

    def _build(self, config: Any, compute: Compute) -> Any:
        """Building a model is several times slower than copying one, and each update of the weights needs a few."""
        key = compute, *(getattr(config, name, None) for name in CHANGING_FIELDS)
        if key not in self._built:
            self._built[key] = nnx.split(self._family.build(config, compute))
        return nnx.merge(*self._built[key], copy=True)

    def _without_cache(self) -> Self:
        other = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), functools.cached_property):
                delattr(other, name)
        return other

    def _standalone_name(self, name: str) -> str:
        return name.replace("model.language_model.", "model.").removeprefix("language_model.")

    def _weight_mapping(self) -> WeightMapping:
        return self._family.names(self.config, self.tensors.headers)

    def _config_to_build(self) -> Any:
        return copy.copy(self.config)

    @functools.cached_property
    def _config_and_mapping(self) -> tuple[Any, WeightMapping]:
        """Returns the config and the weight mapping. Where a config flag contradicts the tensors, the tensors win."""
        config, names, stored = self._config_to_build(), self._weight_mapping(), self.tensors.headers
        for flag, path in {**BIAS_FLAGS, **self._family.bias_flags}.items():
            biases = [f"layers.{index}.{path}" for index in range(config.num_hidden_layers)]
            layers = [bias for bias in biases if names.rename(bias.replace(".bias", ".weight")) in stored]
            if hasattr(config, flag) and layers:
                setattr(config, flag, any(names.rename(bias) in stored for bias in layers))
        embedding, head = names.rename("embed_tokens.weight"), names.rename("lm_head.weight")
        if config.tie_word_embeddings and head in stored:
            if embedding not in stored:  # Some exporters store a tied matrix only under the LM head's name.
                names = names.extended({re.escape(embedding): head})
            elif self.tensors.are_equal(head, embedding):
                names = names.extended({}, re.escape(head))
            else:
                config.tie_word_embeddings = False
        return config, names


def _find_family(fields: dict[str, Any], name: str) -> Family:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{name} has model_type {model_type!r}. The supported families are {', '.join(FAMILIES)}. To add another, "
            "call jaxspec.register_family before loading the model."
        )
    family = FAMILIES[model_type]
    architectures = fields.get("architectures") or [family.architecture]
    accepted = {name.lower() for name in (family.architecture, *family.aliases)}
    if not isinstance(architectures, list) or not accepted & {str(name).lower() for name in architectures}:
        raise CheckpointError(f"{name} is a {architectures}. Of its family, only {family.architecture} is supported.")
    return family


def _edited(fields: dict[str, Any], family: Family) -> dict[str, Any]:
    text = fields.get("text_config")
    return fields | {"text_config": family.edit_fields(text)} if isinstance(text, dict) else family.edit_fields(fields)


def _unused_window(config: Any) -> list[str]:
    """Returns a note if the config asks for a sliding window in a way that has no effect."""
    if config.model_type in ("qwen2", "qwen3") and configs.SLIDING in config.layer_types and not config.sliding_window:
        return [f"lists {configs.SLIDING} layers, but without sliding_window and use_sliding_window they have none."]
    if config.model_type == "llama" and not hasattr(config, "layer_types"):
        window = getattr(config, "use_sliding_window", True) and getattr(config, "sliding_window", None)
        if window and window < config.max_position_embeddings:
            return ["sets sliding_window, which a Llama uses only in the layers that layer_types lists as sliding."]
    return []


def _text_config(full_config: Any) -> Any:
    """Returns the text model's config, with the settings that a multimodal config keeps at its top level."""
    text = full_config.get_text_config()
    text.tie_word_embeddings = text.tie_word_embeddings or full_config.tie_word_embeddings
    if getattr(full_config, "eos_token_id", None) is not None:
        text.eos_token_id = full_config.eos_token_id
    return text
