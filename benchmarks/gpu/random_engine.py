"""The engine's scheduler and step on random bfloat16 weights, which are drawn on the device."""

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
from jaxspec.decoding import step
from jaxspec.distributed.devices import Devices
from jaxspec.engine.dispatcher import Dispatcher
from jaxspec.engine.model_runner import ModelRunner
from jaxspec.layers.kv_cache import CacheConfig, pages_for
from jaxspec.layers.weights import Compute, Matrix, TokenIds
from jaxspec.scheduler.depth import DepthController
from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler
from jaxspec.utils import compile_cache

cache_hits: list[str] = []
jax.monitoring.register_event_listener(lambda name, **_: cache_hits.append(name) if "cache_hits" in name else None)


def random_models(setup: Setup) -> step.Models:
    """Returns the target with an EAGLE-3 drafter."""
    compile_cache.enable()  # The parts share several programs, and so does a second attempt.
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


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...], scale: float = 1) -> jax.Array:
    return (scale * jax.random.normal(jax.random.key(seed), shape)).astype(jnp.bfloat16)


class RandomEngine:
    """Every step is padded to `batch` rows, so that a batch that fills or drains compiles no further programs."""

    def __init__(self, setup: Setup, models: step.Models, depth: int, batch: int):
        self.depth, self._vocab_size = depth, models.target.vocab_size
        # All engines have one layout, so that those of different batch sizes share their prompt programs.
        pages = setup.batch * pages_for(setup.context + max(setup.context, 64))
        self.layout = CacheConfig(pages, setup.batch, models.target.max_context, setup.chunk_tokens)
        self._runner = ModelRunner(models, self.layout, Devices())
        dispatcher = Dispatcher(self._runner, DepthController([depth]), setup.chunk_tokens, padding_is_free=False)
        dispatcher.fewest_rows = batch
        self._scheduler, self._hits_before = Scheduler(dispatcher, reuse=None), len(cache_hits)

    def add(self, prompt: list[int], max_tokens: int, **options: Any) -> Request:
        lengths = {"max_length": len(prompt) + max_tokens, "depth": self.depth}
        params, others = SamplingParams(**options), {"sample_index": 0, "eos_token_ids": (), "tokenizer": None}
        request = Request(prompt, params, seed=0, **lengths, **others)
        self._scheduler.submit([request])
        return request

    def prompt(self, length: int, seed: int) -> list[int]:
        return np.random.default_rng(seed).integers(0, self._vocab_size, length).tolist()

    def step(self) -> None:
        self._scheduler.advance()

    def finish(self, requests: list[Request]) -> None:
        while not all(request.finish_reason for request in requests):
            self.step()
        assert {request.finish_reason for request in requests} == {"length"}, requests[0].completion().error

    def compile_figures(self) -> dict[str, Any]:
        return {
            "compile_seconds": time.perf_counter() - self._runner.clock(),
            "programs_from_disk_cache": len(cache_hits) - self._hits_before,
        }

    def close(self) -> None:
        self._runner.reset()
