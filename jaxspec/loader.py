"""Loads the target, its drafter and its audio encoder, as an engine's options describe them."""

import dataclasses
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.config import EngineConfig
from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.checkpoints.opening import (
    check_self_draft,
    missing_head,
    open_draft,
    open_model,
    open_self_draft,
    resolve_draft,
)
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import Plan
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.memory import Memory
from jaxspec.distributed.sharding import UNSHARDED, IndivisibleError, Shards
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NGram
from jaxspec.drafters.none import NoDrafter
from jaxspec.drafters.self_draft import SelfDraft
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.errors import OptionError
from jaxspec.inputs.chats import AudioPlaceholder
from jaxspec.inputs.text import Tokenizer
from jaxspec.layers.experts import Experts
from jaxspec.layers.weights import SHAPES_ONLY, Compute, Matrix, Trimming, replace, split_of
from jaxspec.models.base import Target
from jaxspec.numerics.quantization import AS_STORED, EXACT_TERMS, TARGET_BITS, Precision
from jaxspec.ops.kernels import Kernels, choose_kernels
from jaxspec.sampling_params import GenerationDefaults
from jaxspec.scheduler.depth import candidate_depths
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import status_message

FAST_TERMS = 1  # An integer product rounds each activation to one int8, wherever that keeps the promise.
TRIMMED_SIZE = 32768
# Trimming must save this share of the target's bytes for each draft, or it would not pay for the drafts that it loses.
LEAST_TRIMMED_SHARE = 0.04
# A smaller target's step is not bound by reading its weights, so a 4-bit copy would not run much faster.
LEAST_BYTES_FOR_SELF_DRAFT = 5e8
MOST_MEMORY_WITH_SELF_DRAFT = 0.6  # The target and its copy may take this share of the free memory.


class DraftInfo(NamedTuple):
    """Says which draft was loaded, and what its files say that may explain poor acceptance."""

    draft: str | os.PathLike | Drafter | None  # This is a value of the `draft` option, but never "auto".
    max_context: int | None = None
    trained_for_other_weights: bool = False


class LoadedModels(NamedTuple):
    """Everything that comes from the checkpoints. Several engines may share it."""

    target: Target
    drafter: Drafter
    draft_info: DraftInfo
    tokenizer: Tokenizer  # This is None if the model has no tokenizer files.
    defaults: GenerationDefaults
    placeholder: AudioPlaceholder | None
    audio_encoder: AudioEncoder | None
    kernels: Kernels
    devices: Devices


@default_jax_settings()
def load_models(model: str | os.PathLike, config: EngineConfig) -> LoadedModels:
    """The target's weights come last, so that no other fault waits for their download."""
    devices = Devices(config.tensor_parallel)
    kernels = choose_kernels(config.kernels, devices.local[0], devices.min_over_processes)
    checkpoint, quantize = open_model(Source(model, config.revision, "model")), config.quantize
    if quantize == "auto" and checkpoint.manifest:
        quantize = checkpoint.manifest.quantize or quantize
    loader = Loader(weights.parse_dtype(config.dtype), quantize, kernels, devices, devices.local[0].platform)
    tokenizer, defaults = checkpoint.tokenizer, checkpoint.generation_defaults
    if (config.max_context or 0) > checkpoint.max_context:
        raise OptionError(f"max_context is {config.max_context}, but the model's limit is {checkpoint.max_context}.")
    loader.check_fit(checkpoint)
    drafter, draft_info = loader.drafter(None if config.depth == 0 else config.draft, checkpoint, config.depth)
    if candidate_depths(config.depth, drafter.max_depth) == (0,):
        drafter, draft_info = NoDrafter(), DraftInfo(None)
    audio = checkpoint.placeholder, loader.audio_encoder(checkpoint)
    return LoadedModels(loader.target(checkpoint), drafter, draft_info, tokenizer, defaults, *audio, kernels, devices)


@dataclasses.dataclass(frozen=True)
class Loader:
    dtype: np.dtype | None  # None keeps the weights as stored.
    quantize: str | None
    kernels: Kernels
    devices: Devices
    platform: str

    def check_fit(self, checkpoint: Checkpoint) -> None:
        """Refuses a model that cannot fit the devices, before its weights are downloaded."""
        count = self.devices.shards.count
        try:
            model = checkpoint.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=self.devices.shards))
        except IndivisibleError as error:
            fitting = ", ".join(str(n) for n in range(1, max(2 * count, 8) + 1) if _divides(n, checkpoint))
            raise OptionError(f"For {checkpoint.name}, {error}. Set tensor_parallel to one of {fitting}.") from None
        widened = 8 * (self.dtype or jnp.dtype("bfloat16")).itemsize
        narrowest = min(TARGET_BITS.get(self.quantize, widened), checkpoint.stated_bits or widened)
        self._check_room(checkpoint.name, weight_bytes(model, narrowest))

    def target(self, checkpoint: Checkpoint) -> Target:
        plan = checkpoint.plan(self._compute(checkpoint))
        # Rounded activations magnify a difference in the last bit. XLA computes parts of recurrent and expert layers,
        # and its last bit may depend on the depth, so those models get exact products. So does a checkpoint of
        # integers, unless `quantize` allows the output to change.
        terms = FAST_TERMS if self.quantize in TARGET_BITS and _is_dense_attention(plan.module) else EXACT_TERMS
        return self._load(plan, checkpoint.tensors, self._precision(TARGET_BITS.get(self.quantize), terms))

    def audio_encoder(self, checkpoint: Checkpoint) -> AudioEncoder | None:
        """The encoder runs on one device of each process."""
        alone = dataclasses.replace(self, devices=Devices())
        plan = checkpoint.plan_tower(alone._compute(checkpoint))
        return None if plan is None else AudioEncoder(alone._load(plan, checkpoint.tensors))

    def drafter(
        self, draft: str | os.PathLike | Drafter | None, target: Checkpoint, depth: int | str
    ) -> tuple[Drafter, DraftInfo]:
        if isinstance(draft, Drafter):
            return draft, DraftInfo(draft)
        if not isinstance(draft, str | os.PathLike | None):
            raise OptionError(
                f'draft must be None, "auto", "mtp", "self", "ngram", a hub id, a folder or a Drafter, not {draft!r}.'
            )
        choice = resolve_draft(draft, target)
        if choice in ("auto", "mtp") and target.plan_head(compute := self._compute(target)):
            return self._load_drafter(target.plan_head, compute, target.tensors, target), DraftInfo("mtp")
        if choice == "mtp":
            raise missing_head(target)
        # A fixed depth would run the copy for large batches too, where it costs more than it saves.
        if choice == "self" or (choice == "auto" and depth == "auto" and self._self_draft_pays(target)):
            return SelfDraft(self._four_bit_copy(target)), DraftInfo("self")
        if not isinstance(choice, Source):
            return (NGram(), DraftInfo("ngram")) if choice else (NoDrafter(), DraftInfo(None))
        model = open_draft(choice, target)
        if isinstance(model, DraftCheckpoint):
            info = DraftInfo(choice.name, model.max_context, model.trained_for_other_weights)
            try:
                return self._load_drafter(model.plan, self._compute(target), model.tensors, target), info
            except IndivisibleError as error:
                raise OptionError(f'For {choice.name}, {error}. Lower tensor_parallel or use draft="ngram".') from None
        compute = self._compute(model)
        if not _divides(compute.shards.count, model):  # A draft model is small enough for each device to run all of it.
            compute = dataclasses.replace(compute, shards=UNSHARDED)
        drafter = DraftModel(self._load_drafter(model.plan, compute, model.tensors, target))
        return drafter, DraftInfo(choice.name, model.max_context)

    def _self_draft_pays(self, target: Checkpoint) -> bool:
        """Returns whether a 4-bit copy is faster than lookup, and leaves room for the KV cache.

        More tokens choose more experts, and a recurrent copy must run its earlier drafts again, so both gain less.
        """
        model = target.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=self.devices.shards))
        if not (self.kernels.are_native and self.quantize == "auto" and _is_dense_attention(model)):
            return False
        if target.tensors.quantised_bits:
            return False
        size, room = weight_bytes(model, self._stored_bits(target.tensors)), Memory.of(self.devices).unreserved
        copy_size = weight_bytes(model, 6)  # This allows for the scales and the 8-bit vocabulary.
        return size >= LEAST_BYTES_FOR_SELF_DRAFT and size + copy_size <= MOST_MEMORY_WITH_SELF_DRAFT * room

    def _four_bit_copy(self, target: Checkpoint) -> Target:
        check_self_draft(self.quantize)
        copy = open_self_draft(target)
        plan = copy.plan(dataclasses.replace(self._compute(target), trimming=self._trimming(target)))
        return self._load(plan, copy.tensors, Precision(4, FAST_TERMS, keeps_integers=True))

    def _trimming(self, target: Checkpoint) -> Trimming:
        target_bytes = weight_bytes(target.plan(self._compute(target)).module, self._target_bits(target))
        return Trimming(TRIMMED_SIZE, target.config.vocab_size, LEAST_TRIMMED_SHARE * target_bytes)

    def _target_bits(self, target: Checkpoint) -> int:
        return min(TARGET_BITS.get(self.quantize, 32), self._stored_bits(target.tensors))

    def _compute(self, checkpoint: Checkpoint) -> Compute:
        """Returns how this model computes. A drafter that reads its hidden states computes in the same way."""
        # A CPU widens 16-bit weights as it reads them, so float32 costs no bandwidth.
        if self.platform == "cpu" and self.kernels.serves_float32:
            return Compute(self.kernels, jnp.dtype("float32"), self.devices.shards)
        return Compute(self.kernels, self.dtype or checkpoint.tensors.main_dtype, self.devices.shards)

    def _load_drafter(
        self, plan: Callable[[Compute], Any], compute: Compute, tensors: Tensors, target: Checkpoint
    ) -> Any:
        """A drafter's precision cannot change the output, so it is quantised and trimmed where that is faster."""
        is_16_bit = (self.dtype or tensors.main_dtype).itemsize == 2
        reads_int8 = self.kernels.are_native or self.platform == "gpu"  # XLA on a CPU would first widen each matrix.
        if not (self.quantize in TARGET_BITS or (self.quantize == "auto" and is_16_bit and reads_int8)):
            return self._load(plan(compute), tensors, self._precision(None, EXACT_TERMS))
        trimming, int8 = self._trimming(target), self._precision(8, FAST_TERMS)
        drafter = self._load(plan(dataclasses.replace(compute, trimming=trimming)), tensors, int8)

        # A drafter that borrows the target's LM head gets its own copy, if that is cheaper to read.
        target_plan = target.plan(dataclasses.replace(self._compute(target), trimming=trimming))
        head, vocabulary = target_plan.module.head, getattr(drafter, "vocabulary", None)
        is_cheaper = head.trimmed_size or self._target_bits(target) > 8
        if vocabulary is None or vocabulary.lm_head is not None or not is_cheaper:
            return drafter
        own_head = self._load(target_plan, target.tensors, int8, part=head)
        return replace(drafter, vocabulary=Vocabulary(vocabulary.embed_tokens, own_head))

    def _precision(self, bits: int | None, terms: int) -> Precision:
        return Precision(bits, terms, widens_int8=self.quantize == "int8", keeps_integers=True)

    def _stored_bits(self, tensors: Tensors) -> int:
        return tensors.quantised_bits or 8 * (self.dtype or tensors.main_dtype).itemsize

    def _load(
        self, plan: Plan, tensors: Tensors, precision: Precision = AS_STORED, part: nnx.Module | None = None
    ) -> Any:
        module = part or plan.module
        self._check_room(tensors.name, weight_bytes(module, min(precision.bits or 32, self._stored_bits(tensors))))
        with status_message(f"Loading {type(module).__name__}"):
            return weights.load_weights(
                plan, tensors, self.kernels, self.dtype, self.devices, precision=precision, part=part
            )

    def _check_room(self, name: str, needed: int) -> None:
        where = f" on each of {len(self.devices.all)} devices" if len(self.devices.all) > 1 else ""
        Memory.of(self.devices).require(
            needed,
            f"The weights of {name} take at least {needed / 1e9:.2f} GB{where}",
            'To need less, raise tensor_parallel, use dtype="bfloat16" in place of float32, or set quantize.',
        )


def weight_bytes(module: Any, matrix_bits: int) -> int:
    """Returns the bytes that a module's weights will take on each device once they are loaded, without any scales."""
    total = 0
    for _, weight in nnx.iter_graph(module):
        if isinstance(weight, nnx.Variable):
            shape = split.shard_shape(weight.shape) if (split := split_of(weight)) else weight.shape
            total += math.prod(shape) * (matrix_bits if isinstance(weight, Matrix) else 32) // 8
    return total


def _is_dense_attention(model: Target) -> bool:
    return not model.recurrent and not any(isinstance(node, Experts) for _, node in nnx.iter_graph(model))


def _divides(count: int, checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=Shards(count)))
    except IndivisibleError:
        return False
    return True
