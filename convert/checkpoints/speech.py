"""Opens a NeMo SpeechLM (SALM) export: an audio tower under `perception.`, and any decoder under `llm.`."""

import functools
import re
from collections.abc import Collection
from typing import Any

from jaxspec.convert.audio import perception
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.speech_head import head_config
from jaxspec.convert.files import tokenizer
from jaxspec.convert.files.lora import Lora
from jaxspec.convert.files.quantised import schemes
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import Plan, WeightMapping
from jaxspec.errors import CheckpointError, JaxspecError
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.layers.weights import Compute, replace

BACKBONE, TOP_LEVEL_EMBEDDING = "llm_backbone", "embed_tokens.weight"
# These tensors are not the decoder's. `ctc_timestamp` is a head that predicts word timestamps.
NOT_DECODER = r"perception\..*", r"ctc_timestamp\..*", r".*\._extra_state"


def recognises(fields: dict[str, Any]) -> bool:
    """Returns whether a config describes a SpeechLM export. Older exports have no model_type."""
    return fields.get("model_type") == "nemo_speechlm" or ("perception" in fields and "model_type" not in fields)


class SpeechCheckpoint(Checkpoint):
    def __init__(self, source: Source):
        self.source, inline = source, source.config.get("llm_config") or source.config.get("text_config")
        if not isinstance(inline, dict | None):
            raise CheckpointError(f"llm_config of {source.name} must be the decoder's config, not {inline!r}.")
        schemes.read_scheme(source)
        super().__init__(source, inline or self._backbone.config)

    @functools.cached_property
    def tokenizer(self) -> Any:
        if (loaded := super().tokenizer) is not None:
            # As in training, a placeholder that is not in the vocabulary gets the next free id.
            loaded.add_tokens([self._audio_tag], special_tokens=True)
        return loaded

    @functools.cached_property
    def tokenizer_sources(self) -> list[Source]:
        if tokenizer.is_in(self.source):
            return [self.source]
        if self.source.has(f"{BACKBONE}/config.json") and tokenizer.is_in(self._backbone):
            return [self._backbone]
        field = "tokenizer_path" if self._export_config.get("tokenizer_path") else "pretrained_llm"
        return [self._open_from_field(field, "tokenizer files") if self._export_config.get(field) else self.source]

    @property
    def portable_fields(self) -> dict[str, Any]:
        resolved = "lora", "pretrained_llm", "tokenizer_path", "text_config"
        kept = {name: value for name, value in self._export_config.items() if name not in resolved}
        return schemes.without_settings(kept | {"llm_config": self._fields})

    @functools.cached_property
    def placeholder(self) -> AudioPlaceholder:
        if self.tokenizer is None:
            return AudioPlaceholder(self._audio_tag, self._export_config.get("audio_token_id", self.config.vocab_size))
        follows_text = perception.is_transcribe(self._export_config)
        # Nemotron's chat template opens a reasoning block by default, but its transcription prompts leave that empty.
        options = {"enable_thinking": False} if self.config.model_type == "nemotron_h" else {}
        return AudioPlaceholder(
            self._audio_tag, self.tokenizer.convert_tokens_to_ids(self._audio_tag), options, follows_text
        )

    @functools.cached_property
    def tensors(self) -> Tensors:
        settings = self._export_config.get("lora")
        lora = Lora(settings, self.name) if isinstance(settings, dict) and settings else None
        tensors = super().tensors
        if lora:
            lora.merge(tensors)
        return tensors

    def plan(self, compute: Compute) -> Plan:
        plan = super().plan(compute)
        return plan._replace(module=replace(plan.module, vocab_size=self.config.vocab_size))

    def plan_head(self, compute: Compute) -> Plan | None:
        stored = self._decoder_tensors
        try:
            config = head_config(self._export_config, self._fields, self._config_and_mapping[0], stored)
        except CheckpointError as error:
            raise CheckpointError(
                f'The MTP config of {self.name} is contradictory: {error} Fix it, or use draft="ngram".'
            ) from None
        plan_head = self._family.plan_head
        plan = plan_head(config, stored, compute) if config is not None and plan_head else None
        return plan and plan._replace(names=plan.names.under(self._prefix).extended({}, r"(?!llm\.).*"))

    @property
    def has_tower(self) -> bool:
        return any(name.startswith("perception.") for name in self.tensors.headers)

    def plan_tower(self, compute: Compute) -> Plan:
        return perception.plan(self._export_config, self.tensors.headers, self.config.hidden_size, compute)

    def _config_to_build(self) -> Any:
        """Returns the config with `vocab_size` raised to the number of rows in the stored embedding.

        Exports for serving pad the embedding and the LM head with zero rows. Those rows are loaded, but `plan` restores
        the true vocabulary size, so they are never sampled.
        """
        config = super()._config_to_build()
        stored = self.tensors.headers.get(self._weight_mapping().rename("embed_tokens.weight"))
        config.vocab_size = max(config.vocab_size, *(stored.shape[:1] if stored else ()), 0)
        return config

    def _standalone_name(self, name: str) -> str:
        if name == TOP_LEVEL_EMBEDDING:
            return self._family.names(self.config, self._decoder_tensors).rename(name)
        return name.removeprefix(self._prefix)

    def _weight_mapping(self) -> WeightMapping:
        names = self._family.names(self.config, self._decoder_tensors).under(self._prefix).extended({}, *NOT_DECODER)
        if TOP_LEVEL_EMBEDDING not in self.tensors.headers:
            return names
        return names.extended({re.escape(names.rename(TOP_LEVEL_EMBEDDING)): TOP_LEVEL_EMBEDDING})

    @property
    def _export_config(self) -> dict[str, Any]:
        return self.source.config

    @property
    def _audio_tag(self) -> str:
        tag = self._export_config.get("audio_locator_tag", "<|audio|>")
        if not isinstance(tag, str) or not tag:
            raise CheckpointError(f"audio_locator_tag of {self.name} must be a token's text, not {tag!r}.")
        return tag

    @functools.cached_property
    def _prefix(self) -> str:
        wrapped = "llm.base_model.model."  # PEFT adds this prefix when it wraps the decoder.
        return wrapped if any(name.startswith(wrapped) for name in self.tensors.headers) else "llm."

    @functools.cached_property
    def _decoder_tensors(self) -> Collection[str]:
        """Returns the names that the decoder's tensors would have in a checkpoint of the decoder alone."""
        return {name.removeprefix(self._prefix) for name in self.tensors.headers if name.startswith(self._prefix)}

    @functools.cached_property
    def _backbone(self) -> Source:
        """Returns the source that holds the decoder's config."""
        if self.source.has(f"{BACKBONE}/config.json"):
            return Source(self.source.folder / BACKBONE, None, "decoder")
        return self._open_from_field("pretrained_llm", f"llm_config or {BACKBONE}/config.json")

    def _open_from_field(self, field: str, missing: str) -> Source:
        """Opens the model that a config field names, because the export lacks `missing`. Its weights are not read."""
        problem = f"{self.source.name} has no {missing}"
        if not self._export_config.get(field):
            raise CheckpointError(f"{problem}, and no {field} to take that from.")
        try:
            return self.source.open_related(self._export_config[field], None, field)
        except JaxspecError as error:
            raise CheckpointError(f"{problem}. Copy that into it, or fix its config: {error}") from error
