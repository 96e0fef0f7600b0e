"""Opens a PEFT LoRA adapter as its base model with the adapter merged in."""

import functools
import os
import re
from typing import Any

from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.files import generation, tokenizer, trainable_tokens, weight_files
from jaxspec.convert.files.expert_stacks import stack_experts
from jaxspec.convert.files.lora import Lora
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import WeightMapping
from jaxspec.errors import CheckpointError, OptionError

CONFIG, WEIGHT_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
WRAPPERS = r"^base_model\.model\.|modules_to_save\.(default\.)?|token_adapter\.(?=base_layer\.)"
# The prefix of the text model's modules depends on the class that loaded it for training, not on the checkpoint.
TEXT_PREFIX = r"(?:model\.|backbone\.)?(?:language_model\.(?:model\.)?)*"
TEXT_MODULE = TEXT_PREFIX + r"(layers|embeddings?|embed_tokens|norm|\w*per_layer\w*|norm_f|lm_head)\.(.+)"
SPELLINGS = {"embedding": "embed_tokens", "embeddings": "embed_tokens", "norm_f": "norm"}


class AdapterCheckpoint(Checkpoint):
    def __init__(self, source: Source, base: str | os.PathLike | None = None):
        settings = source.read_json(CONFIG)
        if (kind := str(settings.get("peft_type", "LORA"))).upper() != "LORA":
            raise CheckpointError(f"{source.name} is a PEFT adapter of type {kind}. Only LORA is supported.")
        self._lora, self._trainable_tokens = Lora(settings, source.name), settings.get("trainable_token_indices")
        self._adapts_modules = bool(settings.get("target_modules") or settings.get("target_parameters"))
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
        if self._adapts_modules and not any(".lora_" in name for name in self._adapter.headers):
            raise CheckpointError(f"{self.name} holds no LoRA factors, though {CONFIG} names modules. Save it again.")
        tensors = read_tensors(self._base, self.name, self._family.extra_files)
        self._family.prepare_for_adapter(tensors, self._adapter.headers)
        names = self._family.names(self.config, tensors.headers)
        self._add_adapter_tensors(tensors, names)
        self._merge_trainable_tokens(tensors, names)
        self._lora.merge(tensors, functools.partial(_name_in_base, names))
        return tensors

    def _add_adapter_tensors(self, tensors: Tensors, names: WeightMapping) -> None:
        """Adds the adapter's tensors to the base's. A whole weight, as from `modules_to_save`, replaces the base's."""
        headers, embedding, head = tensors.headers, names.rename("embed_tokens.weight"), names.rename("lm_head.weight")
        tensors.dropped |= self._adapter.dropped
        tied = headers.get(embedding) or headers.get(head)
        for name, header in self._adapter.headers.items():
            unwrapped = re.sub(r"\.(lora_|token_adapter).*", ".weight", name.replace(".base_layer.", "."))
            weight = _name_in_base(names, unwrapped)  # This is the base's weight that the tensor changes.
            if names.ignores(weight) and "mtp" not in weight:  # An MTP head has a mapping of its own.
                tensors.dropped[name] = "part of the adapter for a module that text never passes through"
                continue
            if self.config.tie_word_embeddings and tied and weight in (embedding, head):
                # As in PEFT, adapting one of the two tied matrices leaves the other unchanged.
                headers.setdefault(embedding, tied)
                headers.setdefault(head, tied)
            if ".lora_" in name or name.endswith(trainable_tokens.ROWS):
                headers[name] = header  # The config's patterns refer to these by their names in training.
                continue
            if (module := weight.rpartition(".")[0]).endswith(".experts"):
                stack_experts(tensors, module)
            headers[weight] = header

    def _merge_trainable_tokens(self, tensors: Tensors, names: WeightMapping) -> None:
        trained = {}
        for name in [name for name in tensors.headers if name.endswith(trainable_tokens.ROWS)]:
            tensors.dtype(name)
            module = name.removesuffix(trainable_tokens.ROWS)
            ids = trainable_tokens.token_ids(self._trainable_tokens, module)
            trained[_name_in_base(names, f"{module}.weight")] = tensors.headers.pop(name), ids
        if self._trainable_tokens and not trained:
            raise CheckpointError(f"{self.name} lacks the trained rows that its trainable_token_indices calls for.")
        # Unlike LoRA's factors, the embedding's rows are shared with a tied LM head, unless that has ids of its own.
        head = names.rename("lm_head.weight")
        shared = self.config.tie_word_embeddings and trained.get(names.rename("embed_tokens.weight"))
        if shared and (head not in trained or trained[head][1] is None):
            trained[head] = shared
        for matrix, (rows, ids) in trained.items():
            trainable_tokens.replace_rows(tensors, matrix, rows, ids)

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
        pattern = r"(.*\.)?(embed_tokens|embeddings?)(\.base_layer)?\.weight"
        return next(
            (one.shape[0] for n, one in self._adapter.headers.items() if one.shape and re.fullmatch(pattern, n)), None
        )


def _name_in_base(names: WeightMapping, name: str) -> str:
    """Returns the base checkpoint's name for a module or weight of the model that the adapter was trained on."""
    if not (match := re.fullmatch(TEXT_MODULE, name)):
        return name
    return names.rename(f"{SPELLINGS.get(match[1], match[1])}.") + match[2]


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
