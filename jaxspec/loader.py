"""Loads the target, its drafter and its audio encoder, as an engine's options describe them."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.checkpoints.opening import (
    check_self_draft,
    missing_head,
    open_draft,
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
from jaxspec.layers.experts import Experts
from jaxspec.layers.weights import SHAPES_ONLY, Compute, Matrix, Trimming, held_type, replace, split_of
from jaxspec.models.base import Target
from jaxspec.numerics.groups import MXFP4_GROUP
from jaxspec.numerics.quantization import AS_STORED, EXACT_TERMS, TARGET_BITS, Precision
from jaxspec.ops.kernels import Kernels
from jaxspec.utils.progress import status_message

FAST_TERMS = 1  # An integer product rounds each activation to one int8, wherever that keeps the promise.
TRIMMED_SIZE = 32768
# For each draft, trimming must save this share of the bytes that the target reads, to pay for the drafts that it loses.
LEAST_TRIMMED_SHARE = 0.04
# A smaller target's step is not bound by reading its weights, so a 4-bit copy would not run much faster.
LEAST_BYTES_FOR_SELF_DRAFT = 5e8
MOST_MEMORY_WITH_SELF_DRAFT = 0.6  # The target and its copy may take this share of the free memory.


class DraftInfo(NamedTuple):
    """Says which draft was loaded, and what its files say that may explain poor acceptance."""

    draft: str | os.PathLike | None  # This is a value of the `draft` option, but never "auto" or a `Drafter`.
    max_context: int | None = None
    trained_for_other_weights: bool = False
    is_users: bool = False  # The user has passed the drafter itself, and `draft` is None.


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
        self._check_room(checkpoint.name, self._bytes(model, narrowest, checkpoint.states_mxfp4))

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
            return draft, DraftInfo(None, is_users=True)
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

    def refreshed(self, drafter: Drafter, info: DraftInfo, target: Checkpoint, original: Checkpoint) -> Drafter:
        """Returns the drafter for `target`, which has new weights. What it took from `original` is loaded again."""
        if info.is_users:  # The user's own drafter is the user's to update.
            return drafter
        if info.draft == "self":
            return SelfDraft(self._four_bit_copy(target))
        head = original.plan_head(SHAPES_ONLY) if info.draft == "mtp" else None
        if head and not all(map(head.names.ignores, target.tensors.headers)):  # The new weights include the head's.
            return self._load_drafter(target.plan_head, self._compute(target), target.tensors, target)
        has_head_copy = hasattr(drafter, "vocabulary") and drafter.vocabulary.head_is_copy
        return self._with_head_copy(drafter, target) if has_head_copy else drafter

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
        model = target.plan(self._compute(target)).module
        size = functools.partial(self._bytes, matrix_bits=self._target_bits(target), has_mxfp4=target.tensors.has_mxfp4)
        experts = [node for _, node in nnx.iter_graph(model) if isinstance(node, Experts)]
        bytes_read = size(model) - sum(size(one) * (1 - one.per_token / one.count) for one in experts)
        return Trimming(TRIMMED_SIZE, target.config.vocab_size, LEAST_TRIMMED_SHARE * bytes_read)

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
        trimmed = dataclasses.replace(compute, trimming=self._trimming(target))
        drafter = self._load(plan(trimmed), tensors, self._precision(8, FAST_TERMS))
        borrows_head = hasattr(drafter, "vocabulary") and drafter.vocabulary.lm_head is None
        return self._with_head_copy(drafter, target) if borrows_head else drafter

    def _with_head_copy(self, drafter: Any, target: Checkpoint) -> Any:
        """Gives a drafter that borrows the target's LM head its own copy, if that is cheaper to read."""
        plan = target.plan(dataclasses.replace(self._compute(target), trimming=self._trimming(target)))
        if not plan.module.head.trimmed_size and self._target_bits(target) <= 8:
            return drafter
        head = self._load(plan, target.tensors, self._precision(8, FAST_TERMS), part=plan.module.head)
        return replace(drafter, vocabulary=Vocabulary(drafter.vocabulary.embed_tokens, head, head_is_copy=True))

    def _precision(self, bits: int | None, terms: int) -> Precision:
        return Precision(bits, terms, widens_int8=self.quantize == "int8", keeps_integers=True)

    def _stored_bits(self, tensors: Tensors) -> int:
        return tensors.quantised_bits or 8 * (self.dtype or tensors.main_dtype).itemsize

    def _bytes(self, module: Any, matrix_bits: int, has_mxfp4: bool) -> int:
        """MXFP4 is for the experts alone. Each 32 of its weights have a scale, which is a word for the CPU kernels."""
        mxfp4_bits = 4 + (32 if self.kernels.are_native else 8) / MXFP4_GROUP
        return weight_bytes(module, matrix_bits, mxfp4_bits if has_mxfp4 else None)

    def _load(
        self, plan: Plan, tensors: Tensors, precision: Precision = AS_STORED, part: nnx.Module | None = None
    ) -> Any:
        module, bits = part or plan.module, min(precision.bits or 32, self._stored_bits(tensors))
        self._check_room(tensors.name, self._bytes(module, bits, tensors.has_mxfp4))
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


def weight_bytes(module: Any, matrix_bits: int, expert_bits: float | None = None) -> int:
    """Returns the bytes that a module's weights will take on each device once they are loaded, without any scales.

    If `expert_bits` is given, it takes the place of `matrix_bits` for the stacks of experts.
    """
    total = 0
    for _, weight in nnx.iter_graph(module):
        if isinstance(weight, nnx.Variable):
            shape = split.shard_shape(weight.shape) if (split := split_of(weight)) else weight.shape
            bits = expert_bits if expert_bits and len(shape) == 3 else matrix_bits
            total += (
                int(math.prod(shape) * (bits if isinstance(weight, Matrix) else 8 * held_type(weight).itemsize)) // 8
            )
    return total


def _is_dense_attention(model: Target) -> bool:
    return not model.recurrent and not any(isinstance(node, Experts) for _, node in nnx.iter_graph(model))


def _divides(count: int, checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=Shards(count)))
    except IndivisibleError:
        return False
    return True
