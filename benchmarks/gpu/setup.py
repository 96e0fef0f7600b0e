"""Chooses the sizes and kernels for the check on a GPU, or for its rehearsal on a CPU."""

import platform
from importlib import metadata
from typing import Any, NamedTuple

import jax

from benchmarks import shapes
from jaxspec.ops.kernels import Kernels, pallas_kernels

DEPTH = 4


class Setup(NamedTuple):
    is_rehearsal: bool
    model: shapes.Fields
    batch: int  # Cases run at batch 1 and at this batch size.
    context: int  # Each request's prompt has this many tokens when a step is timed.
    chunk_tokens: int
    steps: int  # A timing covers this many steps, and an output has this many tokens.

    @property
    def kernels(self) -> Kernels:
        return pallas_kernels(interpret=self.is_rehearsal)

    @property
    def draft(self) -> shapes.Fields:
        return shapes.eagle3(self.model) | {"draft_vocab_size": min(32000, self.model["vocab_size"] // 2)}


def choose(is_rehearsal: bool) -> Setup:
    if not is_rehearsal:
        return Setup(False, shapes.TARGETS["Qwen3-8B"], batch=32, context=1024, chunk_tokens=512, steps=48)
    tiny = shapes.qwen3(1, 64, 128, 4, 2, 16, vocab_size=2048, max_position_embeddings=256)
    return Setup(True, tiny | {"eagle_aux_hidden_state_layer_ids": [0]}, 2, context=24, chunk_tokens=16, steps=4)


def versions() -> dict[str, Any]:
    found = {name: version.version for name in ("jax", "flax", "torch", "transformers") for version in _installed(name)}
    return {"device": jax.devices()[0].device_kind, "python": platform.python_version()} | found


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]
