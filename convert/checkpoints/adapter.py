"""Opens a PEFT LoRA adapter as its base model with the adapter merged in."""

import functools
import os
import re
from typing import Any

from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.files import generation, tokenizer, weight_files
from jaxspec.convert.files.lora import Lora
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors
from jaxspec.errors import CheckpointError, OptionError

CONFIG, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
WRAPPERS = r"^base_model\.model\.|modules_to_save\.(default\.)?"


class AdapterCheckpoint(Checkpoint):
    def __init__(self, source: Source, base: str | os.PathLike | None = None):
        settings = source.read_json(CONFIG)
        if (kind := str(settings.get("peft_type", "LORA"))).upper() != "LORA":
            raise CheckpointError(f"{source.name} is a PEFT adapter of type {kind}. Only LORA is supported.")
        self._lora = Lora(settings, source.name)
        self._base = _find_base(source, settings) if base is None else source.open_related(base, None, "base")
        if self._base.has(CONFIG) and self._base.folder != source.folder:
            raise CheckpointError(f"The base of {source.name}, {self._base.name}, is an adapter too. Convert it first.")
        super().__init__(source, self._base.config)
        if (rows := self._adapter_vocab_size()) is not None:
            self.config.vocab_size = rows

    @property
    def tokenizer_sources(self) -> list[Source]:
        """Returns where the tokenizer is. An adapter may come with a full tokenizer, or only a chat template."""
        return [self.source] if tokenizer.is_in(self.source) else [self._base, self.source]

    @property
    def generation_source(self) -> Source:
        return self.source if self.source.has(generation.FILENAME) else self._base

    @property
    def portable_fields(self) -> dict[str, Any]:
        fields, size = super().portable_fields, {"vocab_size": self.config.vocab_size}
        return fields | ({"text_config": fields["text_config"] | size} if fields.get("text_config") else size)

    @functools.cached_property
    def tensors(self) -> Tensors:
        tensors = read_tensors(self._base, name=self.name)
        names, headers = self._family.names(self.config, tensors.headers), tensors.headers
        matrices = [names.rename(f"{matrix}.weight") for matrix in ("embed_tokens", "lm_head")]
        prefixes = tuple(matrix.removesuffix("weight") for matrix in matrices)
        tied = next((headers[matrix] for matrix in matrices if matrix in headers), None)
        if (
            self.config.tie_word_embeddings
            and tied
            and any(name.startswith(prefixes) for name in self._adapter.headers)
        ):
            for matrix in matrices:  # As in PEFT, adapting one of the two tied matrices leaves the other unchanged.
                headers.setdefault(matrix, tied)
        headers |= self._adapter.headers
        tensors.dropped |= self._adapter.dropped
        self._lora.merge(tensors)
        return tensors

    @functools.cached_property
    def _adapter(self) -> Tensors:
        stored = weight_files.read_headers(self.source, WEIGHT_FILES)
        own = Tensors(self.name, {re.sub(WRAPPERS, "", name): header for name, header in stored.items()})
        for name in [name for name in own.headers if ".original_module." in name]:
            del own.headers[name]
            own.dropped[name] = "the base model's copy of a module that the adapter replaces"
        return own

    def _adapter_vocab_size(self) -> int | None:
        """Returns the rows of the adapter's own embedding, if any. An adapter that adds tokens stores all of it."""
        pattern = r"(.*\.)?(embed_tokens|embeddings)(\.base_layer)?\.weight"
        return next(
            (one.shape[0] for n, one in self._adapter.headers.items() if one.shape and re.fullmatch(pattern, n)), None
        )


def _find_base(source: Source, settings: dict[str, Any]) -> Source:
    if weight_files.list_weight_files(source) and source.has("config.json"):
        raise CheckpointError(
            f"{source.name} holds both a full model and an adapter, which may or may not be merged into it. Remove "
            f"{CONFIG} if it is, or else convert it with --base."
        )
    fix = "Name the base model with `jaxspec convert --base`"
    if not (location := settings.get("base_model_name_or_path")):
        raise CheckpointError(f"{CONFIG} of {source.name} has no base_model_name_or_path. {fix}.")
    try:
        is_folder = isinstance(location, str) and os.path.isdir(location)
        return source.open_related(location, None if is_folder else settings.get("revision"), "base")
    except (CheckpointError, OptionError) as error:
        raise CheckpointError(f"{source.name} is an adapter. {error} {fix}.") from error
