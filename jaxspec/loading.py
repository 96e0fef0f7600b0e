"""From an engine's `model`, `draft` and `dtype` to modules with weights."""

import dataclasses
import logging
import os
from typing import Any

import jax.numpy as jnp

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.convert import speech, weights
from jaxspec.convert.checkpoint import Checkpoint
from jaxspec.convert.drafts import DraftCheckpoint, find_format
from jaxspec.convert.names import Plan
from jaxspec.convert.source import Source
from jaxspec.convert.tensors import Tensors
from jaxspec.convert.tokenizer import check_same_tokens
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.draft_model import DraftModel
from jaxspec.drafters.ngram import NGram
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import CheckpointError, OptionError
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import Kernels
from jaxspec.targets.base import Target

DTYPES = ("auto", "float32", "bfloat16")
logger = logging.getLogger("jaxspec")


def open_model(location: str | os.PathLike, revision: str | None = None) -> Checkpoint:
    source = Source(location, revision, role="model")
    return speech.SpeechCheckpoint(source) if speech.recognises(source.config) else Checkpoint(source)


@dataclasses.dataclass(frozen=True)
class Loader:
    dtype: str
    kernels: Kernels
    platform: str

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in DTYPES:
            raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}.")

    def model(self, checkpoint: Checkpoint) -> Target:
        return self._fill(checkpoint.plan(self._compute(checkpoint)), checkpoint.tensors)

    def audio_encoder(self, checkpoint: Checkpoint) -> AudioEncoder | None:
        plan = checkpoint.plan_tower(self._compute(checkpoint))
        return None if plan is None else AudioEncoder(self._fill(plan, checkpoint.tensors))

    def drafter(self, draft: str | os.PathLike | Drafter | None, target: Checkpoint) -> Drafter:
        if draft is None or isinstance(draft, Drafter):
            return NoDrafter() if draft is None else draft
        if not isinstance(draft, str | os.PathLike):
            raise OptionError(
                f'draft must be None, "auto", "mtp", "ngram", a hub id, a folder or a Drafter, not {draft!r}.'
            )
        if draft in ("auto", "mtp") and (plan := target.plan_head(self._compute(target))):
            return self._fill(plan, target.tensors)
        if draft in ("auto", "ngram"):
            return NGram()
        if draft == "mtp":
            raise CheckpointError(
                f'{target.name} has no MTP head, or turns it off. Use draft="ngram", or name a smaller model or a '
                "draft that was trained for this one, such as a Gemma 4 assistant."
            )
        source = Source(draft, revision=None, role="draft")
        if speech.recognises(source.config):
            raise CheckpointError(f"{source.name} is a speech model, which cannot be a draft. Pass it as the model.")
        if find_format(source):
            trained = DraftCheckpoint(source, target.name, target.config)
            return self._fill(trained.plan(self._compute(target)), trained.tensors)
        model = Checkpoint(source)
        check_same_tokens(target.tokenizer, model.tokenizer, target.name, model.name)
        return DraftModel(self.model(model))

    @property
    def _weight_dtype(self) -> jnp.dtype | None:
        return None if self.dtype == "auto" else jnp.dtype(self.dtype)

    def _compute(self, checkpoint: Checkpoint) -> Compute:
        """For a model, and for the drafters that read its states."""
        if self.platform == "cpu":  # It widens 16-bit weights as it reads them: float32 results at 16-bit bandwidth.
            return Compute(self.kernels, jnp.dtype("float32"))
        return Compute(self.kernels, self._weight_dtype or checkpoint.tensors.main_dtype)

    def _fill(self, plan: Plan, tensors: Tensors) -> Any:
        logger.info("Loading %s from %s", type(plan.module).__name__, tensors.name)
        return weights.fill(plan, tensors, self.kernels, self._weight_dtype)
