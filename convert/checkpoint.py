"""A Hugging Face checkpoint. Opening one reads only its small files, so an unusable one is refused early."""

import copy
import functools
import logging
import math
import os
from typing import Any

import jax.numpy as jnp

from jaxspec.convert import weights
from jaxspec.convert.families import FAMILIES, Family
from jaxspec.convert.generation import read_generation_defaults
from jaxspec.convert.source import Source
from jaxspec.convert.tensors import Tensors
from jaxspec.convert.tokenizer import load_tokenizer
from jaxspec.convert.upstream import transformers
from jaxspec.errors import CheckpointError
from jaxspec.layers.weights import Compute
from jaxspec.ops.kernels import XLA
from jaxspec.params import GenerationDefaults
from jaxspec.targets.base import Target

logger = logging.getLogger("jaxspec")


class Checkpoint:
    def __init__(self, location: str | os.PathLike, revision: str | None = None, role: str = "model"):
        self._source = Source(location, revision, role)
        self.name = self._source.name
        fields = self._source.read_json("config.json")
        self._family = _find_family(fields, self.name)
        try:
            self.config = transformers().AutoConfig.for_model(**fields)
            self.max_context = self._family.build(self.config, Compute(XLA, jnp.dtype("float32"))).max_context
        except Exception as error:  # Besides our refusals: whatever transformers' validators raise.
            raise CheckpointError(f"config.json of {self.name} cannot be used: {error}") from error

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self._source, self.config)

    @functools.cached_property
    def generation_defaults(self) -> GenerationDefaults:
        return read_generation_defaults(self._source, self.config, self.tokenizer)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        tensors = Tensors(self._source)
        if not tensors.headers:
            raise CheckpointError(f"The weight files of {self.name} hold no tensors.")
        return tensors

    @property
    def stored_dtype(self) -> jnp.dtype:
        """The type of the largest tensor."""
        headers = self._tensors.headers
        return self._tensors.dtype(max(headers, key=lambda name: math.prod(headers[name].shape)))

    def load(self, compute: Compute, weight_dtype: jnp.dtype | None) -> Target:
        tensors, names, config = self._tensors, self._family.names, copy.copy(self.config)
        logger.info("Loading %s", self.name)
        if config.tie_word_embeddings and weights.has_own_head(tensors, names):
            config.tie_word_embeddings = False  # As in transformers, the tensor wins over the flag.
        model = self._family.build(config, compute)
        weights.fill(model, tensors, names, compute.kernels, weight_dtype)
        return model


def _find_family(fields: dict[str, Any], name: str) -> Family:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"{name} has model_type {model_type!r}. The supported families are {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    architectures = fields.get("architectures") or [family.architecture]
    if not isinstance(architectures, list) or family.architecture.lower() not in [
        str(a).lower() for a in architectures
    ]:
        raise CheckpointError(f"{name} is a {architectures}. Of its family, only {family.architecture} is supported.")
    if fields.get("quantization_config"):
        raise CheckpointError(f"{name} has a quantization_config. Use its float32, float16 or bfloat16 original.")
    return family
