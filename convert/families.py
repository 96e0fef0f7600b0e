"""The supported families, by the `model_type` of their config."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxspec.convert.llama import NAMES as LLAMA_NAMES
from jaxspec.convert.names import NameTable
from jaxspec.layers.weights import Compute
from jaxspec.targets import llama, qwen2, qwen3
from jaxspec.targets.base import Target


class Family(NamedTuple):
    architecture: str  # The transformers class that it reproduces.
    build: Callable[[Any, Compute], Target]  # From a transformers config to a model with unfilled weights.
    names: NameTable


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.build, LLAMA_NAMES),
    "qwen2": Family("Qwen2ForCausalLM", qwen2.build, LLAMA_NAMES),
    "qwen3": Family("Qwen3ForCausalLM", qwen3.build, LLAMA_NAMES),
}
