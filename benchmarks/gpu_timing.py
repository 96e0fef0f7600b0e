"""Tile sweeps and whole steps on a GPU, with random bfloat16 weights."""

import dataclasses
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import shapes
import step_cost
from flax import nnx

from jaxspec import step
from jaxspec.bench.bandwidth import Probe, plain_step_bytes
from jaxspec.cache import PAGE_SIZE, Layout, pages_for
from jaxspec.depth import Depths
from jaxspec.devices import Devices
from jaxspec.dispatcher import Dispatcher
from jaxspec.drafters.scripted import Scripted
from jaxspec.layers.weights import Compute, Matrix
from jaxspec.ops.kernels import XLA, Kernels
from jaxspec.runner import Runner
from jaxspec.scheduler import Scheduler

attention = importlib.import_module("jaxspec.pallas_kernels.paged_attention")
argmax = importlib.import_module("jaxspec.pallas_kernels.local_argmax")
WIDTH = 5


@dataclasses.dataclass(frozen=True)
class Trial:
    fields: dict[str, Any]
    kernels: Kernels
    prompt_tokens: int = 768
    repeats: int = 16
    most_tilings: int | None = None

    def sweep(self) -> None:
        heads, kv_heads, dim, hidden, vocab = (
            self.fields[name]
            for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_size", "vocab_size")
        )
        print("| Kernel | Tiling | Microseconds |\n|---|---|---|")
        for context in self.prompt_tokens, 16 * self.prompt_tokens:
            table, usual = np.arange(pages_for(context + WIDTH))[None], attention.choose_tiling
            rest = normal(table.size, 2, kv_heads, PAGE_SIZE, dim), table, np.array([context]), np.array([WIDTH])
            tilings = [
                usual(WIDTH * heads // kv_heads, dim, jnp.bfloat16)._replace(keys=keys, warps=warps)
                for keys, warps in itertools.product((32, 64, 128), (4, 8))
            ]
            attend = functools.partial(self.kernels.paged_attention, scale=dim**-0.5)
            self._try(f"Attention to {context} keys", attention, tilings, attend, normal(1, WIDTH, heads, dim), *rest)

        def choose(x: jax.Array, weight: jax.Array) -> jax.Array:
            greedy = jnp.zeros(WIDTH), jnp.zeros((WIDTH, 2), jnp.uint32)
            return x + 0 * self.kernels.local_argmax(x, weight, *greedy, vocab_size=vocab)[1][:, None].astype(x.dtype)

        tilings = [argmax.Tiling(16, *sides) for sides in itertools.product((32, 64, 128), (64, 128, 256))]
        self._try("Local argmax", argmax, tilings, choose, normal(WIDTH, hidden), normal(vocab, hidden))

    def steps(self) -> None:
        bandwidth, layout = Probe(jax.devices()[0]).bytes_per_second(), Layout(64, 1, step_cost.CONTEXT, 512)
        print(f"Memory reads at {bandwidth / 1e9:.0f} GB/s.\n\n| Step | ms | Share of the bandwidth |\n|---|---|---|")
        plain_attention = dataclasses.replace(self.kernels, paged_attention=XLA.paged_attention)
        for name, kernels in ("Pallas", self.kernels), ("XLA's attention", plain_attention):
            target = self._random_target(kernels)
            least = plain_step_bytes(target, layout, self.prompt_tokens) / bandwidth
            for depth in 0, WIDTH - 1:
                runner = Runner(step.Models(target, Scripted([[0]])), layout, Devices())
                scheduler = Scheduler(Dispatcher(runner, Depths([depth]), 512), reuse=None)
                request = step_cost.start(scheduler, depth, self.prompt_tokens)
                seconds = statistics.median(step_cost.run_steps(scheduler, request, self.repeats) for _ in range(3))
                print(f"| {name}, depth {depth} | {1e3 * seconds:.2f} | {least / seconds:.0%} |", flush=True)
            del target, runner, scheduler
        seconds = self._transformers_step()
        print(f"| transformers | {f'{1e3 * seconds:.2f} | {least / seconds:.0%}' if seconds else 'no CUDA build | '} |")

    def _try(self, name: str, module: Any, tilings: Iterable[Any], kernel: Callable, x: jax.Array, *rest: Any) -> None:
        """A kernel's calls are chained in one program, so that dispatching them does not count."""

        def chain(x: jax.Array, *rest: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, _: kernel(x, *rest), range(self.repeats), x)

        for tiling in [None, *tilings][: self.most_tilings]:
            jax.clear_caches()
            choose = module.choose_tiling if tiling is None else mock.Mock(return_value=tiling)
            try:
                with mock.patch.object(module, "choose_tiling", choose):
                    run = functools.partial(jax.jit(chain), x, *jax.device_put(rest))
                    seconds = min(timed(lambda run=run: run().block_until_ready()) for _ in range(4))
                result = f"{1e6 * seconds / self.repeats:.1f}"
            except jax.errors.JaxRuntimeError as error:  # Such as a tile that needs too much shared memory.
                result = f"{error!s:.40}"
            print(f"| {name} | {tiling or 'The default'} | {result} |", flush=True)
        jax.clear_caches()

    def _random_target(self, kernels: Kernels) -> Any:
        target = shapes.plans(self.fields, None, Compute(kernels, jnp.dtype("bfloat16")))[0].module
        for _, weight in nnx.iter_graph(target):
            if isinstance(weight, nnx.Variable):
                shape = weight.shape
                weight.set_value(normal(*shape) * shape[-1] ** -0.5 if isinstance(weight, Matrix) else jnp.ones(shape))
        return target

    def _transformers_step(self) -> float | None:
        import torch
        import transformers

        on_gpu = jax.default_backend() == "gpu"
        if on_gpu and not torch.cuda.is_available():
            return None
        with torch.device("cuda" if on_gpu else "cpu"), torch.inference_mode():
            config = transformers.AutoConfig.for_model(**self.fields)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            prompt = torch.randint(1000, (1, self.prompt_tokens))

            def generate(tokens: int) -> float:
                return min(timed(lambda: model.generate(prompt, max_new_tokens=tokens)) for _ in range(3))

            return (generate(4 * self.repeats + 1) - generate(1)) / (4 * self.repeats)


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
