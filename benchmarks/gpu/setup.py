"""Chooses the sizes and kernels for the check on a GPU, or for its rehearsal on a CPU."""

import platform
from collections.abc import Callable, Collection
from importlib import metadata
from typing import Any, NamedTuple

import jax

from benchmarks import shapes
from benchmarks.gpu.report import Skipped
from jaxspec.ops import pallas_backends
from jaxspec.ops.kernels import XLA, Kernels, backends_for, pallas_kernels

DEPTH = 4


class Setup(NamedTuple):
    is_rehearsal: bool
    backends: tuple[str, ...]  # These Pallas backends can run here. The preferred one is first.
    model: shapes.Fields
    batch: int  # Cases run at batch 1 and at this batch size.
    context: int  # Each request's prompt has this many tokens when a step is timed.
    chunk_tokens: int
    steps: int  # A timing covers this many steps, and an output has this many tokens.

    @property
    def kernels(self) -> Kernels:
        return pallas_kernels(self.is_rehearsal, self.backends)

    def kernel(self, backend: str, operation: str) -> Callable[..., Any]:
        """Returns a backend's own kernel, with no fallback."""
        if backend == "xla":
            return getattr(XLA, operation)
        if backend not in self.backends:
            raise Skipped(f"the {backend} backend is not in use on this device with JAX {jax.__version__}")
        return pallas_backends.load(backend, operation, self.is_rehearsal).run

    @property
    def other_attention(self) -> dict[str, dict[str, Any]]:
        """Names the kinds of attention that `model` lacks, with their options for `self_check.attention_case`."""
        if self.is_rehearsal:
            return {"a latent with sinks": {"heads": (2, 1), "dim": 192, "value_dim": 128, "has_sinks": True}}
        gpt_oss, latent = {"heads": (64, 8), "dim": 64, "has_sinks": True}, {"dim": 576, "value_dim": 512}
        sinks = {"sinks": gpt_oss, "sinks in a window": gpt_oss | {"window": 128}}
        return sinks | {f"a latent with {heads} heads": latent | {"heads": (heads, 1)} for heads in (20, 8, 128)}

    @property
    def draft(self) -> shapes.Fields:
        return shapes.eagle3(self.model) | {"draft_vocab_size": min(32000, self.model["vocab_size"] // 2)}


def choose(is_rehearsal: bool, without: Collection[str] = ()) -> Setup:
    device = jax.devices()[0]
    available = backends_for(device) if device.platform == "gpu" else pallas_backends.installed()
    backends = tuple(backend for backend in available if backend not in without)
    if not is_rehearsal:
        return Setup(False, backends, shapes.TARGETS["Qwen3-8B"], batch=32, context=1024, chunk_tokens=512, steps=48)
    tiny = shapes.qwen3(1, 64, 128, 2, 1, 64, vocab_size=512, max_position_embeddings=256)
    tiny |= {"eagle_aux_hidden_state_layer_ids": [0]}
    return Setup(True, backends, tiny, batch=2, context=24, chunk_tokens=16, steps=4)


def versions() -> dict[str, Any]:
    found = {name: version.version for name in ("jax", "flax", "torch", "transformers") for version in _installed(name)}
    return {"device": jax.devices()[0].device_kind, "python": platform.python_version()} | found


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]
