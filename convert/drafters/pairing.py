"""Checks a trained drafter against the target that it will run with. All draft formats share this code."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxspec.convert.families.llama import ROPE_BUFFERS
from jaxspec.convert.files import rope
from jaxspec.convert.files.quantised import schemes
from jaxspec.convert.files.reading import read_tensors
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Header, Tensors
from jaxspec.convert.files.upstream import read_config
from jaxspec.convert.names import COMMON_RENAMES, WeightMapping
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import CheckpointError
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.models import configs
from jaxspec.utils.validation import is_integer


def offsets_to_token_ids(offsets: np.ndarray, tensors: Tensors) -> np.ndarray:
    return offsets + np.arange(len(offsets))


# Block drafts and EAGLE-3 share these names. `t2d` is ignored because it is the inverse of `d2t`, and `verifier_*`
# because they are the target's weights, kept for training.
DRAFT_NAMES = WeightMapping(
    {**COMMON_RENAMES, r"^vocabulary\.lm_head\.token_ids": "d2t", r"^vocabulary\.": ""},
    (r"(model\.)?t2d", r"verifier_.*", ROPE_BUFFERS),
    {"vocabulary.lm_head.token_ids": offsets_to_token_ids},
)

NESTED_TAPS = "eagle_config.eagle_aux_hidden_state_layer_ids"
# These config fields list the target layers that a draft reads, in order of precedence. Each maps to what must be added
# to its ids to get layer inputs: 1 if it names the layers' outputs.
TAP_FIELDS = {
    "aux_hidden_state_layer_ids": 0,
    "dflash_config.target_layer_ids": 1,
    "eagle_aux_hidden_state_layer_ids": 0,
    NESTED_TAPS: 1,
    "target_layer_ids": 1,
    "dflash_config.layer_ids": 0,
    "eagle_config.layer_ids": 0,
}
LAYER_BLOCK = "transformer_layer_config"  # The speculators layout keeps the layers' config in this block.


class OtherTargetError(CheckpointError):
    """Reports a drafter that was made for another target. The caller adds the checkpoints' names to the message."""


@dataclasses.dataclass
class Pairing:
    source: Source
    model: Any  # This is the target's `Checkpoint`.
    warning: str | None = None  # If set, this says why the drafter may have a low acceptance rate, although it runs.
    # Each note says what was taken where the config is ambiguous.
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def target(self) -> Any:
        """Returns the transformers config of the target's text model."""
        return self.model.config

    @property
    def fields(self) -> dict[str, Any]:
        return schemes.without_settings(self.source.config)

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

    def settings(self, *blocks: str) -> dict[str, Any]:
        """Returns the non-null fields of several blocks, where "" is the top level. An earlier block overrules."""
        merged: dict[str, Any] = {}
        for block in blocks:
            for name, value in (self.block(block) if block else self.fields).items():
                if value is not None and merged.setdefault(name, value) != value and name not in TAP_FIELDS:
                    self.notes.append(f"sets {name} to both {merged[name]!r} and {value!r}. The former is used.")
        # The layers' config is a whole transformers config, so some of its names mean something else at the top level.
        return {name: value for name, value in self.block(LAYER_BLOCK).items() if value is not None} | merged

    def switch(self, fields: Mapping[str, Any], name: str) -> bool:
        """Returns a true-or-false setting, which is false if it is absent."""
        if fields.get(name, False) not in (True, False):
            raise CheckpointError(f"{name} must be true or false, not {fields[name]!r}.")
        return bool(fields.get(name))

    def integer(self, fields: Mapping[str, Any], name: str, allowed: range) -> int:
        if not is_integer(value := fields.get(name)) or value not in allowed:
            raise CheckpointError(f"{name} must be from {allowed.start} to {allowed.stop - 1}, not {value!r}.")
        return fields[name]

    def note_disputed_default(self, fields: Mapping[str, Any], name: str) -> None:
        """Adds a note if a speculators draft omits a switch whose default is false there, but true in vLLM."""
        if self.is_speculators and name not in fields:
            self.notes.append(
                f"does not set {name}. It is taken as false, as in speculators, but vLLM takes it as true. If few "
                "drafts are accepted, set it to true in the draft's config.json."
            )

    def read_config(self, fields: dict[str, Any]) -> Any:
        """Returns the transformers config for `fields`, and notes any RoPE setting that another overrules."""
        fields, notes = rope.reconcile(fields)
        self.notes += notes
        return read_config(fields)

    def refuse(self, fields: Mapping[str, Any], **off_values: Any) -> None:
        """Raises if an unsupported feature is on. Each keyword gives a field and the value that turns it off."""
        for name, off in off_values.items():
            if fields.get(name) not in (None, off):
                raise CheckpointError(f"{name} = {fields[name]!r} is a variant that is not supported.")

    def layer_config(self, model_types: tuple[str, ...]) -> Any:
        """Returns the transformers config of the draft's own layers, after checking its sizes against the target."""
        fields = {"model_type": "qwen3", **self.fields[LAYER_BLOCK]} if self.is_speculators else self.fields
        if fields.get("model_type") not in model_types:
            raise CheckpointError(f"its layers are {fields.get('model_type')!r}, not {' or '.join(model_types)}.")
        config = self.read_config(fields)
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

    def taps(self, default: list[int]) -> tuple[int, ...]:
        """Returns `Drafter.taps`, the target layers whose inputs the draft reads. `default` names inputs too."""
        stated: dict[str, list[int]] = {}
        layers = self.target.num_hidden_layers
        for field, offset in TAP_FIELDS.items():
            block, _, name = field.rpartition(".")
            if ids := (self.block(block) if block else self.fields).get(name):
                if not isinstance(ids, list) or not all(map(is_integer, ids)):
                    raise CheckpointError(f"{field} must be a list of integers, not {ids!r}.")
                # These ids cannot name outputs. NVIDIA's drafts count the final norm's input as the one after the last.
                if field == NESTED_TAPS and min(ids) >= 0 and max(ids) == layers and not stated:
                    return tuple(ids)
                stated[field] = [index + offset for index in ids]
        taps = next(iter(stated.values()), default)
        if overruled := [field for field in stated if stated[field] != taps]:
            self.notes.append(f"names other layers in {overruled[0]} than in {next(iter(stated))}. The latter is used.")
        if not taps:
            field = "aux_hidden_state_layer_ids" if self.is_speculators else "target_layer_ids"
            raise CheckpointError(f"it lacks {field}, the target layers that it reads.")
        # The last layer's output is refused too, because trainers disagree on whether it is normalised.
        if not all(0 <= tap < layers for tap in taps):
            raise OtherTargetError(f"it reads the inputs of layers {taps}, but the target has {layers} layers")
        return tuple(taps)

    def vocabulary(self, hidden: int, names: WeightMapping, compute: Compute) -> Vocabulary:
        """Returns the draft's vocabulary: its own embedding and LM head if it stores them, or else the target's."""
        size, embedding, head = self.target.vocab_size, None, None
        can_borrow = hidden == self.target.hidden_size
        if names.rename("vocabulary.embed_tokens.weight") in self.stored or not can_borrow:
            embedding = VocabEmbedding(size, hidden, compute)
        stored_head = self.stored.get(names.rename("vocabulary.lm_head.weight"))
        rows = self.fields.get("draft_vocab_size") or (stored_head.shape[0] if stored_head else size)
        is_mapped = rows != size or names.rename("vocabulary.lm_head.token_ids") in self.stored
        if stored_head or is_mapped or not can_borrow:
            head = VocabEmbedding(rows, hidden, compute, reduced_from=size if is_mapped else 0)
        return Vocabulary(embedding, head)

    def borrowed_scale(self, vocabulary: Vocabulary) -> float:
        """Returns the factor by which the target scales the embeddings that the draft borrows from it."""
        return self.model.abstract_model(SHAPES_ONLY).embedding_scale if vocabulary.embed_tokens is None else 1.0
