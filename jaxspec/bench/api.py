"""The public entry point for benchmarks.

A speculative and a plain engine alternate on each batch, so any drift in the machine's speed affects both equally.
"""

import dataclasses
import os
import statistics
from typing import Any

from jaxspec.bench.bandwidth import BandwidthProbe, plain_step_bytes
from jaxspec.bench.questions import encode, read_questions
from jaxspec.bench.result import Benchmark, Figures, Round
from jaxspec.bench.timing import ignore_compile_time, require_steps, timed_round
from jaxspec.config import ENGINE_OPTIONS, EngineConfig
from jaxspec.engine.engine import Engine
from jaxspec.errors import OptionError
from jaxspec.loaded_models import load_models
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams, asks_to_sample
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import progress_bar

DEFAULTS = {"max_tokens": 64, "max_batch": 1, "reuse_prefixes": False}


@default_jax_settings()
def benchmark(
    model: str | os.PathLike,
    prompts: Any = None,
    *,
    limit: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Benchmark:
    """Measures speculative against plain decoding, on this machine.

    Args:
        model: The target model, in any form that `Engine` accepts.
        prompts: A list of user messages, chats or token ids, or a file of them. By default, six built-in ones.
        limit: Take only this many of the prompts.
        progress: Show or hide a bar. By default it shows in a terminal or a notebook.
        options: Keywords of `Engine` and `SamplingParams`. By default it decodes 64 tokens greedily, one prompt at a
            time. `max_batch` prompts run together, and are repeated to fill the last batch.
    """
    validation.known_names(options, (*ENGINE_OPTIONS, *SAMPLING_OPTIONS))
    progress = validation.boolean_or_none("progress", progress)
    options = {name: value for name, value in options.items() if value is not None or name in ENGINE_OPTIONS}
    options = DEFAULTS | options
    params = SamplingParams(**{name: options.pop(name) for name in SAMPLING_OPTIONS if name in options})
    temperature = params.temperature if asks_to_sample(params) else params.temperature or 0
    params = dataclasses.replace(params, temperature=temperature, seed=params.seed or 0)
    if params.n > 1 or params.max_tokens == 1:
        raise OptionError("A benchmark needs n of 1 and max_tokens of at least 2. For a batch, set max_batch.")
    questions = read_questions(prompts, None if limit is None else validation.integer("limit", limit, 1))

    config = EngineConfig(**options)
    engine = ignore_compile_time(Engine.from_models(load_models(model, config), config, engines=2))
    tokens, batch_size = [encode(engine, question, params) for question in questions], engine.max_batch
    batches = [
        [tokens[(first + row) % len(tokens)] for row in range(batch_size)]
        for first in range(0, len(tokens), batch_size)
    ]
    plain, device = engine.with_depth(0), engine.loaded.devices.local[0]
    probe, bandwidths = BandwidthProbe(device, native=engine.loaded.kernels.are_native), []
    rounds: dict[Engine, list[Round]] = {plain: [], engine: []}
    with progress_bar(len(batches), " batches" if batch_size > 1 else " prompts", progress) as bar:
        for one in rounds:
            one.generate(batches[0], params, max_tokens=2, min_tokens=min(params.min_tokens or 0, 2), progress=False)
        for batch in batches:
            bandwidths.append(probe.bytes_per_second())
            for one in rounds:
                rounds[one].append(timed_round(one, batch, params))
            bar.update()

    plain_outs, speculative_outs = ([out for one in timed for out in one.completions] for timed in rounds.values())
    require_steps(plain_outs, speculative_outs)
    plain_figures, speculative_figures = (Figures.of(timed) for timed in rounds.values())
    context = statistics.mean(len(p) + len(out.token_ids) / 2 for p, out in zip(tokens, plain_outs, strict=False))
    read_per_second = plain_figures.tokens_per_second * plain_step_bytes(
        plain.loaded.target, plain.core.cache_config, context
    )
    return Benchmark(
        model=str(model),
        drafter=type(engine.loaded.drafter).__name__,
        depth=engine.depth,
        batch=batch_size,
        device=device.device_kind,
        kernels=engine.kernels,
        prompts=len(speculative_outs),
        equal_outputs=sum(
            one.token_ids == other.token_ids for one, other in zip(speculative_outs, plain_outs, strict=True)
        ),
        plain=plain_figures,
        speculative=speculative_figures,
        speed_up=speculative_figures.tokens_per_second / plain_figures.tokens_per_second,
        bandwidth=statistics.mean(bandwidths),
        bandwidth_share=read_per_second / statistics.mean(bandwidths) if batch_size == 1 else None,
    )
