"""From an engine's `model`, `draft` and `dtype` to modules with weights."""

import dataclasses
import os
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.convert import weights
from jaxspec.convert.checkpoints.checkpoint import Checkpoint
from jaxspec.convert.checkpoints.drafts import DraftCheckpoint
from jaxspec.convert.checkpoints.opening import missing_head, open_draft, resolve_draft
from jaxspec.convert.files.source import Source
from jaxspec.convert.files.tensors import Tensors
from jaxspec.convert.names import Plan
from jaxspec.distributed.devices import Devices
from jaxspec.distributed.sharding import UNSHARDED, IndivisibleError, Shards
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NGram
from jaxspec.drafters.none import NoDrafter
from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.engine import memory
from jaxspec.errors import OptionError
from jaxspec.layers.vocab_embedding import VocabEmbedding
from jaxspec.layers.weights import SHAPES_ONLY, Compute
from jaxspec.models.base import Target
from jaxspec.ops.kernels import Kernels
from jaxspec.utils.progress import notice

QUANTIZE = ("auto", "none", "int8")
INT8 = jnp.dtype("int8")
TRIMMED_SIZE = 32768
LEAST_TRIMMED_SHARE = 0.04  # Of the target's bytes. A smaller saving on each draft would not pay for the lost drafts.


class DraftFacts(NamedTuple):
    """What a draft's files say that may explain poor acceptance."""

    max_context: int | None = None
    fits_other_weights: bool = False


@dataclasses.dataclass(frozen=True)
class Loader:
    dtype: str
    kernels: Kernels
    devices: Devices
    platform: str
    quantize: str = "auto"

    def __post_init__(self) -> None:
        weights.parse_dtype(self.dtype)
        if self.quantize not in QUANTIZE:
            raise OptionError(f"quantize must be one of {', '.join(QUANTIZE)}, not {self.quantize!r}.")

    def check_fit(self, checkpoint: Checkpoint) -> None:
        """Refuses a model that cannot fit the devices, before its weights are downloaded."""
        count = self.devices.shards.count
        try:
            abstract_model = checkpoint.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=self.devices.shards))
        except IndivisibleError as error:
            fitting = ", ".join(str(n) for n in range(1, max(2 * count, 8) + 1) if _divides(n, checkpoint))
            raise OptionError(f"For {checkpoint.name}, {error}. Set tensor_parallel to one of {fitting}.") from None
        narrowest = INT8 if self.quantize == "int8" else self._weight_dtype or jnp.dtype("bfloat16")
        memory.check_room(checkpoint.name, memory.weight_bytes(abstract_model, narrowest), self.devices)

    def model(self, checkpoint: Checkpoint) -> Target:
        return self._fill(checkpoint.plan(self._compute(checkpoint)), checkpoint.tensors, self.quantize == "int8")

    def audio_encoder(self, checkpoint: Checkpoint) -> AudioEncoder | None:
        """It runs on one device of each process."""
        alone = dataclasses.replace(self, devices=Devices())
        plan = checkpoint.plan_tower(alone._compute(checkpoint))
        return None if plan is None else AudioEncoder(alone._fill(plan, checkpoint.tensors))

    def drafter(self, draft: str | os.PathLike | Drafter | None, target: Checkpoint) -> tuple[Drafter, DraftFacts]:
        if isinstance(draft, Drafter):
            return draft, DraftFacts()
        if not isinstance(draft, str | os.PathLike | None):
            raise OptionError(
                f'draft must be None, "auto", "mtp", "ngram", a hub id, a folder or a Drafter, not {draft!r}.'
            )
        choice = resolve_draft(draft, target)
        if choice in ("auto", "mtp") and (plan := target.plan_head(self._compute(target))):
            return self._fill_drafter(plan, target.tensors, target), DraftFacts()
        if choice == "mtp":
            raise missing_head(target)
        if not isinstance(choice, Source):
            return NGram() if choice else NoDrafter(), DraftFacts()
        model = open_draft(choice, target)
        if isinstance(model, DraftCheckpoint):
            facts = DraftFacts(model.max_context, model.fits_other_weights)
            try:
                return self._fill_drafter(model.plan(self._compute(target)), model.tensors, target), facts
            except IndivisibleError as error:
                raise OptionError(f'For {choice.name}, {error}. Lower tensor_parallel or use draft="ngram".') from None
        compute = self._compute(model)
        if not _divides(compute.shards.count, model):  # A draft is small enough for each device to run all of it.
            compute = dataclasses.replace(compute, shards=UNSHARDED)
        return DraftModel(self._fill_drafter(model.plan(compute), model.tensors, target)), DraftFacts(model.max_context)

    @property
    def _weight_dtype(self) -> jnp.dtype | None:
        return weights.parse_dtype(self.dtype)

    def _compute(self, checkpoint: Checkpoint) -> Compute:
        """For a model, and for the drafters that read its states."""
        if self.platform == "cpu":  # It widens 16-bit weights as it reads them: float32 results at 16-bit bandwidth.
            return Compute(self.kernels, jnp.dtype("float32"), self.devices.shards)
        return Compute(self.kernels, self._weight_dtype or checkpoint.tensors.main_dtype, self.devices.shards)

    def _fill_drafter(self, plan: Plan, tensors: Tensors, target: Checkpoint) -> Any:
        """A drafter's precision cannot change the output, so it is cheapened where that is known to be faster."""
        is_16_bit = (self._weight_dtype or tensors.main_dtype).itemsize == 2
        if not (self.quantize == "int8" or (self.quantize == "auto" and is_16_bit and self.kernels.are_native)):
            return self._fill(plan, tensors)
        target_plan, nodes = target.plan(self._compute(target)), [node for _, node in nnx.iter_graph(plan.module)]
        head, dtype = target_plan.module.head, self._weight_dtype or target.tensors.main_dtype
        target_bytes = memory.weight_bytes(target_plan.module, INT8 if self.quantize == "int8" else dtype)
        for table in [head, *(node for node in nodes if isinstance(node, VocabEmbedding))]:
            saved = (min(table.size, target.config.vocab_size) - TRIMMED_SIZE) * table.weight.shape[1]
            if table.token_ids is None and table.shards.count == 1 and saved >= LEAST_TRIMMED_SHARE * target_bytes:
                table.trimmed_size = TRIMMED_SIZE
        module, copy_is_cheaper = self._fill(plan, tensors, int8=True), head.trimmed_size or self.quantize != "int8"
        for node in nodes:
            if isinstance(node, Vocabulary) and node.lm_head is None and copy_is_cheaper:
                node.lm_head = nnx.data(self._fill(target_plan, target.tensors, int8=True, part=head))
        return module

    def _fill(self, plan: Plan, tensors: Tensors, int8: bool = False, part: nnx.Module | None = None) -> Any:
        module, dtype = part or plan.module, INT8 if int8 else self._weight_dtype or tensors.main_dtype
        memory.check_room(tensors.name, memory.weight_bytes(module, dtype), self.devices)
        with notice(f"Loading {type(module).__name__}"):
            return weights.load_weights(
                plan, tensors, self.kernels, self._weight_dtype, self.devices, int8=int8, part=part
            )


def _divides(count: int, checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.abstract_model(dataclasses.replace(SHAPES_ONLY, shards=Shards(count)))
    except IndivisibleError:
        return False
    return True
