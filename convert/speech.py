"""A NeMo SpeechLM (SALM) export: an audio tower under `perception.`, and a decoder of any family under `llm.`."""

import copy
import functools
import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert import perception
from jaxspec.convert.checkpoint import Checkpoint
from jaxspec.convert.lora import MergedTensors
from jaxspec.convert.names import NameTable, Plan
from jaxspec.convert.source import Source
from jaxspec.convert.speech_head import head_config
from jaxspec.convert.tensors import Tensors
from jaxspec.convert.tokenizer import load_tokenizer
from jaxspec.errors import CheckpointError, JaxspecError
from jaxspec.layers.weights import Compute
from jaxspec.prompts import Locator

BACKBONE, OWN_EMBEDDING = "llm_backbone", "embed_tokens.weight"
NOT_DECODER = r"perception\..*", r"ctc_timestamp\..*", r".*\._extra_state"  # The second is a word-timing head.


def recognises(fields: dict[str, Any]) -> bool:
    """Older exports have no model_type."""
    return fields.get("model_type") == "nemo_speechlm" or ("perception" in fields and "model_type" not in fields)


class SpeechCheckpoint(Checkpoint):
    def __init__(self, source: Source):
        self._source, inline = source, source.config.get("llm_config") or source.config.get("text_config")
        if not isinstance(inline, dict | None):
            raise CheckpointError(f"llm_config of {source.name} must be the decoder's config, not {inline!r}.")
        self._decoder_fields = inline or self._backbone.config
        super().__init__(source, self._decoder_fields)

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._source, self.config)
        if tokenizer is None and self._source.has(f"{BACKBONE}/config.json"):
            tokenizer = load_tokenizer(self._backbone, self.config)
        field = "tokenizer_path" if self._fields.get("tokenizer_path") else "pretrained_llm"
        if tokenizer is None and self._fields.get(field):
            tokenizer = load_tokenizer(self._elsewhere(field, "tokenizer files"), self.config)
        if tokenizer is not None:
            tokenizer.add_tokens([self._tag], special_tokens=True)  # As in training, it gets the next id if it is new.
        return tokenizer

    @functools.cached_property
    def locator(self) -> Locator:
        if self.tokenizer is None:
            return Locator(self._tag, self._fields.get("audio_token_id", self.config.vocab_size))
        follows_text = perception.is_transcribe(self._fields)
        # Nemotron's template would open a block of reasoning, which its transcription prompts leave empty.
        options = {"enable_thinking": False} if self.config.model_type == "nemotron_h" else {}
        return Locator(self._tag, self.tokenizer.convert_tokens_to_ids(self._tag), options, follows_text)

    @functools.cached_property
    def tensors(self) -> Tensors:
        settings = self._fields.get("lora")
        return (
            MergedTensors(self._source, settings) if isinstance(settings, dict) and settings else Tensors(self._source)
        )

    def plan(self, compute: Compute) -> Plan:
        """Serving adds zero rows to the tables. They load, and lie outside the vocabulary, where they cannot win."""
        stored = self.tensors.headers.get(self._names().rename("embed_tokens.weight"))
        config = copy.copy(self.config)
        config.vocab_size = max(config.vocab_size, *(stored.shape[:1] if stored else ()), 0)
        plan = self._plan(config, compute)
        plan.module.vocab_size = self.config.vocab_size
        return plan

    def plan_head(self, compute: Compute) -> Plan | None:
        stored = self._decoder_tensors
        try:
            config = head_config(self._fields, self._decoder_fields, self.config, stored)
        except CheckpointError as error:
            raise CheckpointError(
                f'The MTP config of {self.name} is contradictory: {error} Mend it, or use draft="ngram".'
            ) from None
        plan_head = self._family.plan_head
        plan = plan_head(config, stored, compute) if config is not None and plan_head else None
        return plan and plan._replace(names=plan.names.under(self._prefix).extended({}, r"(?!llm\.).*"))

    def plan_tower(self, compute: Compute) -> Plan:
        return perception.plan(self._fields, self.tensors.headers, self.config.hidden_size, compute)

    def _names(self) -> NameTable:
        names = self._family.names(self.config, self._decoder_tensors).under(self._prefix).extended({}, *NOT_DECODER)
        if OWN_EMBEDDING not in self.tensors.headers:
            return names
        return names.extended({re.escape(names.rename(OWN_EMBEDDING)): OWN_EMBEDDING})

    @property
    def _fields(self) -> dict[str, Any]:
        return self._source.config

    @property
    def _tag(self) -> str:
        tag = self._fields.get("audio_locator_tag", "<|audio|>")
        if not isinstance(tag, str) or not tag:
            raise CheckpointError(f"audio_locator_tag of {self.name} must be a token's text, not {tag!r}.")
        return tag

    @functools.cached_property
    def _prefix(self) -> str:
        wrapped = "llm.base_model.model."  # By PEFT.
        return wrapped if any(name.startswith(wrapped) for name in self.tensors.headers) else "llm."

    @functools.cached_property
    def _decoder_tensors(self) -> Collection[str]:
        """Their names in a checkpoint of the decoder alone."""
        return {name.removeprefix(self._prefix) for name in self.tensors.headers if name.startswith(self._prefix)}

    @functools.cached_property
    def _backbone(self) -> Source:
        """Holds the decoder's config."""
        if self._source.has(f"{BACKBONE}/config.json"):
            return Source(self._source.folder / BACKBONE, None, "decoder")
        return self._elsewhere("pretrained_llm", f"llm_config or {BACKBONE}/config.json")

    def _elsewhere(self, field: str, lacking: str) -> Source:
        """A model that the config names, of which only the small files are read."""
        lacks = f"{self._source.name} has no {lacking}"
        if not self._fields.get(field):
            raise CheckpointError(f"{lacks}, and no {field} to take that from.")
        try:
            return Source(self._fields[field], None, field)
        except JaxspecError as error:
            raise CheckpointError(f"{lacks}. Copy that into it, or mend its config: {error}") from error
