"""Times whole steps through the engine's scheduler, so the host's share is included.

Random drafts are hardly ever accepted, so a depth-4 figure gives the cost of a step and no speed-up.
"""

import contextlib
import functools
import statistics
import time
from typing import Any

import jax

from benchmarks.gpu.random_engine import RandomEngine, in_int8, random_models
from benchmarks.gpu.report import Figures, Report
from benchmarks.gpu.setup import DEPTH, Setup
from jaxspec.bench.bandwidth import BandwidthProbe, plain_step_bytes
from jaxspec.decoding import step
from jaxspec.drafters.none import NoDrafter
from jaxspec.scheduler.buckets import NARROW_CHUNK

ROUNDS = 3


def greedy(report: Report, setup: Setup) -> None:
    models = random_models(setup)
    _time_steps(report, setup, models, temperature=0)
    int8 = models._replace(drafter=in_int8(models.drafter))
    report.run(f"EAGLE-3 in int8 with depth {DEPTH} at batch 1", _time_step, setup, int8, DEPTH, 1, {"temperature": 0})
    for width in sorted({setup.chunk_tokens, min(setup.chunk_tokens, NARROW_CHUNK)}, reverse=True):
        report.run(f"a prompt chunk of {width} tokens", _time_chunk, setup, models._replace(drafter=NoDrafter()), width)


def sampling(report: Report, setup: Setup) -> None:
    _time_steps(report, setup, random_models(setup), temperature=0.6, top_k=20, top_p=0.95)


@functools.cache
def bandwidth() -> float:
    return BandwidthProbe(jax.devices()[0]).bytes_per_second()


def _time_steps(report: Report, setup: Setup, models: step.Models, **options: Any) -> None:
    report.run("memory", lambda: {"gigabytes_per_second": bandwidth() / 1e9})
    plain = models._replace(drafter=NoDrafter())
    for batch in 1, setup.batch:
        report.run(f"plain at batch {batch}", _time_step, setup, plain, 0, batch, options)
        report.run(f"EAGLE-3 with depth {DEPTH} at batch {batch}", _time_step, setup, models, DEPTH, batch, options)


def _time_step(setup: Setup, models: step.Models, depth: int, batch: int, options: dict[str, Any]) -> Figures:
    with contextlib.closing(RandomEngine(setup, models, depth, batch)) as engine:
        room = max(setup.context, 64)
        requests = [engine.add(engine.prompt(setup.context, seed), room, **options) for seed in range(batch)]
        # XLA records a CUDA graph in a program's first runs, so these are not timed.
        while not all(len(request.tokens) > setup.context + 4 or request.finish_reason for request in requests):
            engine.step()
        times = []
        for _ in range(ROUNDS):
            began = time.perf_counter()
            for _ in range(setup.steps):
                engine.step()
            times.append((time.perf_counter() - began) / setup.steps)
        assert not any(request.finish_reason for request in requests), requests[0].outputs[-1].error
        context = sum(len(request.tokens) - ROUNDS * setup.steps / 2 for request in requests)
        min_seconds = plain_step_bytes(models.target, engine.core.cache_config, context) / bandwidth()
        seconds = statistics.median(times)
        figures = {"step_ms": 1e3 * seconds, "spread_ms": 1e3 * (max(times) - min(times))}
        return (
            figures
            | {"plain_limit_ms": 1e3 * min_seconds, "share_of_limit": min_seconds / seconds}
            | engine.compile_figures()
        )


def _time_chunk(setup: Setup, models: step.Models, width: int) -> Figures:
    with contextlib.closing(RandomEngine(setup, models, 0, 1)) as engine:
        times = []
        for seed in range(3 + 2 * ROUNDS):
            engine.finish([request := engine.add(engine.prompt(width, seed), 1, temperature=0)])
            times.append(request.outputs[0].seconds)
        seconds = statistics.median(times[3:])
        return {"chunk_ms": 1e3 * seconds, "tokens_per_second": width / seconds} | engine.compile_figures()
