"""Runs an engine core on random bfloat16 weights, which are drawn on the device."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import shapes
from benchmarks.gpu.setup import Setup
from jaxspec import SamplingParams
from jaxspec.config import PAGE_SIZE, EngineConfig, pages_for
from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices
from jaxspec.drafters.base import Drafter
from jaxspec.engine.core import EngineCore
from jaxspec.layers.weights import Compute, Matrix, TokenIds
from jaxspec.numerics.quantization import quantise
from jaxspec.scheduler.request import Request
from jaxspec.utils import compile_cache

cache_hits: list[str] = []
jax.monitoring.register_event_listener(lambda name, **_: cache_hits.append(name) if "cache_hits" in name else None)


def random_models(setup: Setup) -> step.Models:
    """Returns the target with an EAGLE-3 drafter."""
    compile_cache.enable()  # The parts share several programs, and a second run reuses them all.
    plans = shapes.plans(setup.model, setup.draft, Compute(setup.kernels, jnp.dtype("bfloat16")))
    models = step.Models(*(plan.module for plan in plans))
    variables = [node for _, node in nnx.iter_graph(models) if isinstance(node, nnx.Variable)]
    for seed, variable in enumerate(variables):
        if isinstance(variable, Matrix):
            variable.set_value(normal(seed, variable.shape, variable.shape[-1] ** -0.5))
        else:
            variable.set_value(
                jnp.arange(*variable.shape) if isinstance(variable, TokenIds) else jnp.ones(variable.shape)
            )
    return models


def in_int8(drafter: Drafter) -> Drafter:
    """Returns a copy with int8 matrices, as `quantize="auto"` loads them."""
    for _, variable in nnx.iter_graph(copy := nnx.clone(drafter)):
        if isinstance(variable, Matrix):
            variable.set_value(jax.device_put(quantise(np.asarray(variable.get_value()))))
    return copy


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...], scale: float = 1) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


class RandomEngine:
    """Drives an engine core. Every step is padded to `batch` rows, so a batch that fills or drains compiles nothing."""

    def __init__(self, setup: Setup, models: step.Models, depth: int, batch: int):
        # All engines have the same sizes, so that those of different batch sizes share their prefill programs.
        cache_tokens = setup.batch * PAGE_SIZE * pages_for(setup.context + max(setup.context, 64))
        sizes = {"max_batch": setup.batch, "cache_tokens": cache_tokens, "chunk_tokens": setup.chunk_tokens}
        self.core = EngineCore(models, EngineConfig(depth=depth, reuse_prefixes=False, **sizes), Devices())
        self.core.buckets.min_batch = batch
        self._vocab_size, self._hits_before = models.target.vocab_size, len(cache_hits)

    def add(self, prompt: list[int], max_tokens: int, **options: Any) -> Request:
        self.core.add_request(request := Request(prompt, SamplingParams(**options), len(prompt) + max_tokens))
        return request

    def prompt(self, length: int, seed: int) -> list[int]:
        return np.random.default_rng(seed).integers(0, self._vocab_size, length).tolist()

    def step(self) -> None:
        self.core.step()

    def finish(self, requests: list[Request]) -> None:
        while not all(request.finish_reason for request in requests):
            self.step()
        assert {request.finish_reason for request in requests} == {"length"}, requests[0].outputs[-1].error

    def compile_figures(self) -> dict[str, Any]:
        return {
            "compile_seconds": time.perf_counter() - self.core.runner.clock(),
            "programs_from_disk_cache": len(cache_hits) - self._hits_before,
        }

    def close(self) -> None:
        self.core.reset()
