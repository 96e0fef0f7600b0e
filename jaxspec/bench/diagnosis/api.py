"""The public entry point `check`. It runs the prompts at each depth, and then looks for causes of poor acceptance."""

import dataclasses
import os
from typing import Any

from jaxspec.bench.diagnosis.agreement import compare
from jaxspec.bench.diagnosis.causes import Acceptance, Case, find_causes
from jaxspec.bench.diagnosis.result import POOR_ACCEPTANCE, Check, DepthFigures
from jaxspec.bench.questions import encode, read_questions
from jaxspec.bench.timing import ignore_compile_time, require_steps, timed_round
from jaxspec.config import ENGINE_OPTIONS, EngineConfig, check_draft
from jaxspec.engine.engine import Engine
from jaxspec.errors import OptionError
from jaxspec.inputs.records import without_template
from jaxspec.loaded_models import load_models
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import UNFILTERED, SamplingParams
from jaxspec.scheduler.depth import candidate_depths
from jaxspec.utils import validation
from jaxspec.utils.jax_settings import default_jax_settings
from jaxspec.utils.progress import progress_bar


@default_jax_settings()
def check(
    model: str | os.PathLike,
    prompts: Any = None,
    *,
    raw: bool = False,
    limit: int | None = None,
    max_tokens: int = 48,
    temperature: float = 0,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Check:
    """Confirms that speculation gives plain decoding's output on this machine, and explains a poor drafter.

    Args:
        model: The target model, in any form that `Engine` accepts.
        prompts: A list of prompts as for `generate`, or a file as for `benchmark`. By default, six built-in chats.
        raw: Continue each chat's text as it is, without the chat template.
        limit: Take only this many of the prompts.
        progress: Show or hide a bar. By default it shows in a terminal or a notebook.
        options: Keywords of `Engine`. Prompts run one at a time.
    """
    validation.known_names(options, ENGINE_OPTIONS)
    progress = validation.boolean_or_none("progress", progress)
    max_tokens = validation.integer("max_tokens", max_tokens, 3)
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature or 0, seed=seed or 0, **UNFILTERED)
    if check_draft("draft", options.get("draft", "auto")) is None or options.get("depth") == 0:
        raise OptionError("check compares a drafter with plain decoding, so it needs a draft and a depth above 0.")
    limit = None if limit is None else validation.integer("limit", limit, 1)
    questions = read_questions(prompts, limit, strings_are_text=True)
    if validation.boolean("raw", raw):
        questions = [question._replace(content=without_template(question.content)) for question in questions]

    options = {"max_batch": 1, "reuse_prefixes": False} | options
    config = EngineConfig(**options)
    loaded = load_models(model, config)
    candidates = candidate_depths(config.depth, loaded.drafter.max_depth)
    if candidates == (0,):
        raise OptionError(f'{model} has no default draft. Name one, such as draft="ngram".')
    # There is an engine for each depth, one for "auto", and one at a time that tries a cause of poor acceptance.
    engine = Engine.from_models(loaded, config, engines=len({0, *candidates, config.depth}) + 1)
    fixed, deepest = {0, *engine.core.depths.candidates} - {engine.depth}, engine.core.depths.deepest
    tokens = [encode(ignore_compile_time(engine), question, params) for question in questions]
    engines: dict[int | str, Engine] = {depth: engine.with_depth(depth) for depth in sorted(fixed)}
    engines[engine.depth] = engine

    with progress_bar(len(tokens) * (len(engines) + 2), " runs", progress) as bar:

        def run(depth: int | str, prompt: list[int], **changes: Any) -> Completion:
            (out,) = timed_round(engines[depth], [prompt], dataclasses.replace(params, **changes)).completions
            bar.update()
            return out

        def count_trial() -> None:
            bar.total += 1
            bar.update()

        outs_by_prompt = [[run(depth, prompt) for depth in engines] for prompt in tokens]
        runs = dict(zip(engines, zip(*outs_by_prompt, strict=True), strict=True))
        require_steps(*runs.values())
        plain = runs.pop(0)
        # Asking for logprobs selects other programs, so these runs are not timed.
        expected, scored = ([run(depth, prompt, logprobs=0) for prompt in tokens] for depth in (0, deepest))
        agreement = compare(engines[0], tokens, params, expected, [*runs.items(), (deepest, scored)])

        acceptance = [Acceptance.of(runs[deepest], params, position).rate for position in range(deepest)]
        case = Case(engine, tokens, [not question.is_chat for question in questions], params)
        causes = find_causes(case, count_trial) if acceptance[0] < POOR_ACCEPTANCE else []
    depths = [DepthFigures.of(depth, outs, plain) for depth, outs in runs.items()]
    return Check(str(model), type(case.drafter).__name__, engine.kernels, agreement, acceptance, depths, causes)
