"""A model's Hugging Face checkpoint. Opening one reads only its small files, so an unusable one is refused early."""

import copy
import functools
import re
from typing import Any

from jaxspec.convert.drafts import find_format
from jaxspec.convert.families import FAMILIES, Family
from jaxspec.convert.generation import read_generation_defaults
from jaxspec.convert.names import NameTable, Plan
from jaxspec.convert.source import Source
from jaxspec.convert.tensors import Tensors
from jaxspec.convert.tokenizer import load_tokenizer
from jaxspec.convert.upstream import read_config
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.params import GenerationDefaults
from jaxspec.prompts import Locator


class Checkpoint:
    """`config` is the transformers config of its text model."""

    def __init__(self, source: Source, fields: dict[str, Any] | None = None):
        """`fields` is the model's config, where that is not the source's own."""
        self._source, self.name, fields = source, source.name, fields or source.config
        if draft_format := find_format(source):
            raise CheckpointError(
                f"The {draft_format.NAME} {self.name} cannot run alone. Pass it as the draft of its target."
            )
        self._family = _find_family(fields, self.name)
        try:
            self._whole_config = read_config(fields, self._family.config_type)
            self.config = _text_config(self._whole_config)
            self.max_context = self.outline(SHAPES_ONLY).max_context
        except Exception as error:  # Besides our refusals: whatever transformers' validators raise.
            raise CheckpointError(f"config.json of {self.name} cannot be used: {error}") from error

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._source, self._whole_config)

    @property
    def locator(self) -> Locator | None:
        """None for a model that takes no audio."""
        return None

    @functools.cached_property
    def generation_defaults(self) -> GenerationDefaults:
        return read_generation_defaults(self._source, self.config, self.tokenizer)

    @functools.cached_property
    def tensors(self) -> Tensors:
        """The first use downloads them."""
        return Tensors(self._source)

    def outline(self, compute: Compute) -> Any:
        """The model as its config alone describes it, which needs no download."""
        return self._family.build(self.config, compute)

    def plan(self, compute: Compute) -> Plan:
        return self._plan(copy.copy(self.config), compute)

    def plan_head(self, compute: Compute) -> Plan | None:
        """Of the MTP head, if the checkpoint holds one."""
        plan_head = self._family.plan_head
        return None if plan_head is None else plan_head(self.config, self.tensors.headers, compute)

    def plan_tower(self, compute: Compute) -> Plan | None:
        """Of the audio tower, if the checkpoint holds one that is supported."""
        return None

    def _names(self) -> NameTable:
        return self._family.names(self.config, self.tensors.headers)

    def _plan(self, config: Any, compute: Compute) -> Plan:
        """It may change the config."""
        names, stored = self._names(), self.tensors.headers
        embedding, head = names.rename("embed_tokens.weight"), names.rename("lm_head.weight")
        if config.tie_word_embeddings and head in stored:
            if embedding not in stored:  # Some writers keep a tied matrix under the head's name alone.
                names = names.extended({re.escape(embedding): head})
            elif self.tensors.are_equal(head, embedding):
                names = names.extended({}, re.escape(head))
            else:
                config.tie_word_embeddings = False  # As in transformers, the tensor wins over the flag.
        return Plan(self._family.build(config, compute), names)


def _find_family(fields: dict[str, Any], name: str) -> Family:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{name} has model_type {model_type!r}. The supported families are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    architectures = fields.get("architectures") or [family.architecture]
    accepted = {name.lower() for name in (family.architecture, *family.aliases)}
    if not isinstance(architectures, list) or not accepted & {str(name).lower() for name in architectures}:
        raise CheckpointError(f"{name} is a {architectures}. Of its family, only {family.architecture} is supported.")
    return family


def _text_config(whole: Any) -> Any:
    """A multimodal config nests it, and keeps some of its settings at the top."""
    text = whole.get_text_config()
    text.tie_word_embeddings = text.tie_word_embeddings or whole.tie_word_embeddings
    if getattr(whole, "eos_token_id", None) is not None:
        text.eos_token_id = whole.eos_token_id
    return text
