"""Checks a trained drafter against the target that it will run with. All draft formats share this code."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxspec.convert.families.llama import ROPE_BUFFERS
from jaxspec.convert.files import fp8
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.convert.files.upstream import read_config
from jaxspec.convert.names import COMMON_RENAMES, WeightMapping
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import CheckpointError
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import Compute
from jaxspec.models import configs
from jaxspec.utils.validation import is_integer


def _offsets_to_token_ids(offsets: np.ndarray, tensors: Tensors) -> np.ndarray:
    return offsets + np.arange(len(offsets))


# DFlash and EAGLE-3 share these names. `t2d` is ignored because it is the inverse of `d2t`, and `verifier_*` because
# they are the target's weights, kept for training.
DRAFT_NAMES = WeightMapping(
    {**COMMON_RENAMES, r"^vocabulary\.lm_head\.token_ids": "d2t", r"^vocabulary\.": ""},
    (r"(model\.)?t2d", r"verifier_.*", ROPE_BUFFERS),
    {"vocabulary.lm_head.token_ids": _offsets_to_token_ids},
)


class OtherTargetError(CheckpointError):
    """Reports a drafter that was made for another target. The caller adds the checkpoints' names to the message."""


@dataclasses.dataclass
class Pairing:
    source: Source
    model: Any  # This is the target's `Checkpoint`.
    warning: str | None = None  # If set, this says why the drafter may have a low acceptance rate, although it runs.

    @property
    def target(self) -> Any:
        """Returns the transformers config of the target's text model."""
        return self.model.config

    @property
    def fields(self) -> dict[str, Any]:
        return fp8.without_settings(self.source.config)

    @functools.cached_property
    def tensors(self) -> Tensors:
        """Returns the drafter's stored tensors. The first use downloads them."""
        return read_tensors(self.source)

    @property
    def stored(self) -> Mapping[str, Header]:
        return self.tensors.headers

    @property
    def is_speculators(self) -> bool:
        """Returns whether the draft is in the layout of the speculators package."""
        return "speculators_model_type" in self.fields

    def require_same(self, label: str, expected: Any, actual: Any) -> None:
        if expected != actual:
            raise OtherTargetError(f"it expects a target whose {label} is {expected}, not {actual}")

    def block(self, name: str) -> dict[str, Any]:
        """Returns a nested block of the config, or an empty one if it is absent."""
        if not isinstance(block := self.fields.get(name) or {}, dict):
            raise CheckpointError(f"{name} must be a block of settings, not {block!r}.")
        return block

    def refuse(self, fields: Mapping[str, Any], **off_values: Any) -> None:
        """Raises if an unsupported feature is on. Each keyword gives a field and the value that turns it off."""
        for name, off in off_values.items():
            if fields.get(name) not in (None, off):
                raise CheckpointError(f"{name} = {fields[name]!r} is a variant that is not supported.")

    def layer_config(self, model_types: tuple[str, ...]) -> Any:
        """Returns the transformers config of the draft's own layers, after checking its sizes against the target."""
        fields = (
            {"model_type": "qwen3", **self.fields["transformer_layer_config"]} if self.is_speculators else self.fields
        )
        if fields.get("model_type") not in model_types:
            raise CheckpointError(f"its layers are {fields.get('model_type')!r}, not {' or '.join(model_types)}.")
        config = read_config(fields)
        if not self.is_speculators and fields.get("use_sliding_window") and not getattr(config, "layer_types", None):
            config.layer_types = [configs.SLIDING] * config.num_hidden_layers
        if config.num_hidden_layers < 1:
            raise CheckpointError("num_hidden_layers must be at least 1.")
        # Drafts set `sliding_window` without `use_sliding_window`, in which case transformers drops it.
        if configs.SLIDING in configs.layer_types(config):
            config.sliding_window = fields.get("sliding_window") or config.sliding_window or 0

        target_hidden = self.fields.get("target_hidden_size") or config.hidden_size
        self.require_same("hidden size", target_hidden, self.target.hidden_size)
        self.require_same("vocabulary size", config.vocab_size, self.target.vocab_size)
        if self.fields.get("num_target_layers"):
            self.require_same("number of layers", self.fields["num_target_layers"], self.target.num_hidden_layers)
        return config

    def taps(self, layer_ids: Any, *, ids_are_outputs: bool) -> tuple[int, ...]:
        """Converts layer ids to `Drafter.taps`, which names layer inputs. The ids may name outputs or inputs."""
        if not isinstance(layer_ids, list) or not layer_ids or not all(map(is_integer, layer_ids)):
            raise CheckpointError(f"the target layers that it reads must be a list of integers, not {layer_ids!r}.")
        taps, layers = tuple(index + ids_are_outputs for index in layer_ids), self.target.num_hidden_layers
        # The last layer's output is refused too, because trainers disagree on whether it is normalised.
        if not all(0 <= tap < layers for tap in taps):
            raise OtherTargetError(f"it reads the inputs of layers {list(taps)}, but the target has {layers} layers")
        return taps

    def vocabulary(self, hidden: int, names: WeightMapping, compute: Compute, *, may_borrow_head: bool) -> Vocabulary:
        """Returns the draft's vocabulary: its own embedding and LM head if it stores them, or else the target's."""
        size, embedding, head = self.target.vocab_size, None, None
        if names.rename("vocabulary.embed_tokens.weight") in self.stored or hidden != self.target.hidden_size:
            embedding = VocabEmbedding(size, hidden, compute)
        elif self.target.model_type.startswith("gemma"):
            raise CheckpointError("it has no embedding, and does not say whether it expects Gemma's to be scaled.")
        stored_head = self.stored.get(names.rename("vocabulary.lm_head.weight"))
        rows = self.fields.get("draft_vocab_size") or (stored_head.shape[0] if stored_head else size)
        is_mapped = rows != size or names.rename("vocabulary.lm_head.token_ids") in self.stored
        if stored_head or rows != size or not may_borrow_head:
            head = VocabEmbedding(rows, hidden, compute, reduced_from=size if is_mapped else 0)
        return Vocabulary(embedding, head)
