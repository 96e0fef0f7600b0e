"""Finds common causes of poor acceptance. It tries a fix for each, and reports a cause if its fix measurably helps."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from flax import nnx

from jaxspec.bench.diagnosis.result import Cause, CauseName
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.dflash import DFlash
from jaxspec.drafters.ngram import NGram
from jaxspec.engine.engine import Engine
from jaxspec.errors import PromptError
from jaxspec.layers.attention import Attention
from jaxspec.layers.weights import replace
from jaxspec.outputs.completion import Completion
from jaxspec.sampling_params import SamplingParams

MIN_GAIN, STANDARD_ERRORS = 0.08, 2.5  # A fix helps if its gain in acceptance exceeds both.
CHANCE_ACCEPTANCE = 0.1  # A drafter with lower acceptance is taken to be unrelated to its target.
COMMON_ROPE_BASES = 1e4, 1e6


class Case(NamedTuple):
    """The engine and the prompts that are being diagnosed."""

    engine: Engine
    prompts: list[list[int]]
    is_raw: list[bool]  # This is true for each prompt that was not given as a chat.
    params: SamplingParams

    @property
    def drafter(self) -> Drafter:
        return self.engine.loaded.drafter

    @property
    def target(self) -> Any:
        return self.engine.loaded.target


class Trial(NamedTuple):
    """A drafter and prompts with one possible fix applied, and the advice to give if the fix helps."""

    advice: str
    drafter: Drafter
    prompts: list[list[int]]


class Acceptance(NamedTuple):
    """The acceptance at one draft position.

    A step without a draft there counts as a miss, unless `max_tokens` left no room for one.
    """

    hits: int
    steps: int

    @classmethod
    def of(cls, outs: Sequence[Completion], params: SamplingParams, position: int = 0) -> "Acceptance":
        assert params.max_tokens is not None
        lengths_before_steps = [
            count for out in outs for count in [*accumulate(out.stats.tokens_by_step, initial=1)][:-1]
        ]
        with_room = sum(count + position + 1 < params.max_tokens for count in lengths_before_steps)
        return cls(sum(out.stats.accepted[position] for out in outs), with_room)

    @property
    def rate(self) -> float:
        return self.hits / max(self.steps, 1)

    def beats(self, other: "Acceptance") -> bool:
        error = math.sqrt(sum(one.rate * (1 - one.rate) / max(one.steps, 1) for one in (self, other)))
        return self.rate - other.rate > max(MIN_GAIN, STANDARD_ERRORS * error)


def find_causes(case: Case, after_each_trial: Callable[[], object]) -> list[Cause]:
    def measure(drafter: Drafter, prompts: list[list[int]]) -> Acceptance:
        outs: Sequence[Completion] = case.engine.with_depth(1, drafter).generate(prompts, case.params, progress=False)
        after_each_trial()
        return Acceptance.of(outs, case.params)

    causes, baseline = [], measure(case.drafter, case.prompts)
    for name, trials in TRIALS.items():
        scores = {trial.advice: measure(trial.drafter, trial.prompts) for trial in trials(case)}
        advice = max(scores, key=lambda advice: scores[advice].rate, default=None)
        if advice and scores[advice].beats(baseline):
            causes.append(Cause(name, advice, scores[advice].rate))

    made_for_another = case.engine.loaded.draft_info.trained_for_other_weights
    if made_for_another or (not causes and baseline.rate < CHANCE_ACCEPTANCE and not isinstance(case.drafter, NGram)):
        evidence = "it records other weights" if made_for_another else "it is hardly ever right, and no other fix helps"
        advice = f"The draft was made for another target: {evidence}. Use this model's own, or run `jaxspec train`."
        if (lookup := measure(NGram(), case.prompts)).beats(baseline):
            causes.append(Cause("other target", f'{advice} Until then, use draft="ngram".', lookup.rate))
        else:
            causes.append(Cause("other target", advice, None))
    return causes


def _with_chat_template(case: Case) -> Iterator[Trial]:
    engine = case.engine

    def as_chat(prompt: list[int]) -> list[int]:
        text = engine.tokenizer.decode(prompt, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        chat = [{"role": "user", "content": text}]
        try:
            return engine.input_processor.make_requests(chat, case.params)[0][0].tokens
        except PromptError:  # With the chat template, the prompt is too long.
            return prompt

    if any(case.is_raw) and engine.tokenizer is not None and engine.tokenizer.chat_template:
        prompts = [as_chat(one) if is_raw else one for one, is_raw in zip(case.prompts, case.is_raw, strict=True)]
        advice = 'The prompts lack the chat template. Pass each as [{"role": "user", "content": ...}].'
        yield Trial(advice, case.drafter, prompts)


def _with_other_rope_bases(case: Case) -> Iterator[Trial]:
    for current_base in _rope_bases(case.drafter):
        tried = [current_base]
        for base in (*_rope_bases(case.target), *COMMON_ROPE_BASES):
            if any(1 / 2 < base / other < 2 for other in tried):
                continue
            tried.append(base)
            drafter = nnx.clone(case.drafter)
            for layer in _attention_layers(drafter):
                if layer.config.rotary.base == current_base:
                    layer.config = dataclasses.replace(layer.config, rotary=layer.config.rotary.with_base(base))
            advice = (
                f"The draft's RoPE base is {current_base:,.0f}. Set rope_theta to {base:,.0f} in its config.json, "
                "inside rope_parameters if it has those."
            )
            yield Trial(advice, drafter, case.prompts)


def _attention_layers(module: nnx.Module) -> list[Attention]:
    return [node for _, node in nnx.iter_graph(module) if isinstance(node, Attention)]


def _rope_bases(module: nnx.Module) -> list[float]:
    return sorted({base for layer in _attention_layers(module) if (base := layer.config.rotary.base)})


def _with_shifted_taps(case: Case) -> Iterator[Trial]:
    for shift, verb in ((-1, "Lower"), (1, "Raise")):
        taps = tuple(tap + shift for tap in case.drafter.taps)
        if taps and min(taps) >= 0 and max(taps) < len(case.target.layers):
            drafter = replace(case.drafter, taps=taps)
            advice = (
                f"The draft reads the inputs of layers {list(case.drafter.taps)}, but does better with {list(taps)}. "
                f"{verb} each target layer id in its config.json by 1."
            )
            yield Trial(advice, drafter, case.prompts)


def _from_the_other_first_row(case: Case) -> Iterator[Trial]:
    if isinstance(case.drafter, DFlash):
        offset = 1 - case.drafter.first_draft_offset
        advice = (
            f"The draft does better if row {offset} of its block gives the first token. Set sample_from_anchor to "
            f"{'false' if offset else 'true'} in its config.json."
        )
        yield Trial(advice, replace(case.drafter, first_draft_offset=offset), case.prompts)


def _within_the_drafts_context(case: Case) -> Iterator[Trial]:
    if not (limit := case.engine.loaded.draft_info.max_context):
        return
    room = max(limit - (case.params.max_tokens or 0), limit // 2)
    if max(map(len, case.prompts)) > room:
        start = room // 4  # The middle is dropped, so both ends of the chat template are kept.
        prompts = [one[:start] + one[start - room :] if len(one) > room else one for one in case.prompts]
        advice = f"The context exceeds the draft's limit of {limit} tokens. Shorten the prompts, or use another draft."
        yield Trial(advice, case.drafter, prompts)


TRIALS: dict[CauseName, Callable[[Case], Iterator[Trial]]] = {
    "chat template": _with_chat_template,
    "rope base": _with_other_rope_bases,
    "feature layers": _with_shifted_taps,
    "first row": _from_the_other_first_row,
    "context limit": _within_the_drafts_context,
}
