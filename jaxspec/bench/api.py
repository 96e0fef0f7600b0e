"""`benchmark`: an engine and its plain twin take turns, so a machine whose speed drifts treats them alike."""

import os
import statistics
from typing import Any

from jaxspec.bench.bandwidth import Probe, plain_step_bytes
from jaxspec.bench.questions import encode, read_questions
from jaxspec.bench.result import Benchmark, Figures, Round
from jaxspec.bench.timing import as_if_warm, require_steps, timed_round
from jaxspec.config import ENGINE_OPTIONS, EngineConfig
from jaxspec.engine.engine import Engine
from jaxspec.errors import OptionError
from jaxspec.loader import load_models
from jaxspec.sampling_params import SAMPLING_OPTIONS, SamplingParams
from jaxspec.utils import validation
from jaxspec.utils.progress import progress_bar

USUAL = {"max_tokens": 64, "seed": 0, "max_batch": 1, "reuse_prefixes": False}
ASK_FOR_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "seed"}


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
        model: As `Engine` takes it.
        prompts: A list of user messages, chats or token ids, or a file of them. By default, six built-in ones.
        limit: Take only this many of the prompts.
        progress: Show or hide a bar. By default it shows in a terminal or a notebook.
        options: Those of `Engine` and `SamplingParams`. By default it decodes 64 tokens greedily, a prompt at a time.
            `max_batch` prompts run together, and are repeated to fill the last batch.
    """
    validation.known_names(options, (*ENGINE_OPTIONS, *SAMPLING_OPTIONS))
    progress = validation.boolean_or_none("progress", progress)
    options = {name: value for name, value in options.items() if value is not None or name in ENGINE_OPTIONS}
    options = USUAL | ({} if options.keys() & ASK_FOR_SAMPLING else {"temperature": 0}) | options
    params = SamplingParams(**{name: options.pop(name) for name in SAMPLING_OPTIONS if name in options})
    if params.n > 1 or params.max_tokens == 1:
        raise OptionError("A benchmark needs n of 1 and max_tokens of at least 2. For a batch, set max_batch.")
    questions = read_questions(prompts, None if limit is None else validation.integer("limit", limit, 1))

    config = EngineConfig(**options)
    engine = as_if_warm(Engine.from_models(load_models(model, config), config, engines=2))
    tokens, size = [encode(engine, question, params) for question in questions], engine.max_batch
    batches = [[tokens[(first + row) % len(tokens)] for row in range(size)] for first in range(0, len(tokens), size)]
    plain, device = engine.with_depth(0), engine.loaded.devices.local[0]
    probe, bandwidths = Probe(device, native=engine.loaded.kernels.are_native), []
    rounds: dict[Engine, list[Round]] = {plain: [], engine: []}
    with progress_bar(len(batches), " batches" if size > 1 else " prompts", progress) as bar:
        for one in rounds:
            one.generate(batches[0], params, max_tokens=2, min_tokens=min(params.min_tokens or 0, 2), progress=False)
        for batch in batches:
            bandwidths.append(probe.bytes_per_second())
            for one in rounds:
                rounds[one].append(timed_round(one, batch, params))
            bar.update()

    theirs, ours = ([out for one in turns for out in one.completions] for turns in rounds.values())
    require_steps(theirs, ours)
    slow, fast = (Figures.of(turns) for turns in rounds.values())
    context = statistics.mean(len(p) + len(out.token_ids) / 2 for p, out in zip(tokens, theirs, strict=False))
    read_per_second = slow.tokens_per_second * plain_step_bytes(plain.loaded.target, plain.core.cache_config, context)
    return Benchmark(
        model=str(model),
        drafter=type(engine.loaded.drafter).__name__,
        depth=engine.depth,
        batch=size,
        device=device.device_kind,
        kernels=engine.kernels,
        prompts=len(ours),
        equal_outputs=sum(one.token_ids == other.token_ids for one, other in zip(ours, theirs, strict=True)),
        plain=slow,
        speculative=fast,
        speed_up=fast.tokens_per_second / slow.tokens_per_second,
        bandwidth=statistics.mean(bandwidths),
        bandwidth_share=read_per_second / statistics.mean(bandwidths) if size == 1 else None,
    )
