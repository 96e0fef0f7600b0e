"""One sample of one prompt on the host: what it sends to the device, and what it makes of the results."""

import functools
import hashlib
from typing import Any

import numpy as np

from jaxspec.audio.prompt_audio import PromptAudio
from jaxspec.decoding.step import StepOutput
from jaxspec.engine.detokenizer import Detokenizer
from jaxspec.inputs.prompts import Tokenizer
from jaxspec.layers.kv_cache import PAGE_SIZE
from jaxspec.numerics import noise
from jaxspec.outputs.completion import Completion, FinishReason, Stats
from jaxspec.outputs.marks import Mark, Span, mark_of
from jaxspec.sampling.filters import SMALL_TOP_K
from jaxspec.sampling.sampler import Logprobs, SamplerMode
from jaxspec.sampling.sequences import Sequences
from jaxspec.sampling_params import SamplingParams


class Request:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        *,
        seed: int,
        sample_index: int,
        max_length: int,
        eos_token_ids: tuple[int, ...],
        tokenizer: Tokenizer | None,
        depth: int,
        audio: PromptAudio | None = None,
    ):
        self.params, self.max_length, self.audio = params, max_length, audio
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.finish_reason: FinishReason | None = None
        self.runs_alone = False  # Once a pass that it was part of has failed.
        self._has_begun = False
        self._error: str | None = None
        self._page_keys: list[bytes] = []
        self._new_text = functools.partial(Detokenizer, tokenizer, params.stop or (), prompt)
        self.text = self._new_text()
        self.stats = Stats([], [0] * depth, [0] * depth)
        self._key = noise.request_key(seed, sample_index)
        self._held_back = {*eos_token_ids, *(params.stop_token_ids or ())}
        self._stops = set(params.stop_token_ids or ()) if params.ignore_eos else self._held_back
        self._marks: list[Mark] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._prompt_logprobs: list[dict[int, float] | None] = [None]

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def sampler_mode(self) -> SamplerMode:
        """The cheapest mode that supports this request's options."""
        p, (top_k, top_p, min_p) = self.params, self._filters
        penalised = p.repetition_penalty not in (None, 1) or p.presence_penalty or p.frequency_penalty
        if p.logprobs is not None or penalised or top_k > SMALL_TOP_K or (top_p < 1 and not top_k):
            return SamplerMode.FULL
        return SamplerMode.TOP_K if top_k or min_p or p.logit_bias or p.min_tokens else SamplerMode.FUSED

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.params.prompt_logprobs is not None and len(self._prompt_logprobs) < self.prompt_length

    @property
    def _filters(self) -> tuple[int, float, float]:
        """Top-k, top-p and min-p. None of them can change a greedy choice."""
        p = self.params
        return (max(p.top_k or 0, 0), p.top_p or 1, p.min_p or 0) if p.temperature else (0, 1, 0)

    def page_hash(self, index: int, lookahead: int) -> bytes:
        """A digest of everything that a page's contents depend on: the inputs up to `lookahead` past its end."""
        while len(self._page_keys) <= index:
            start = len(self._page_keys) * PAGE_SIZE
            end = start + PAGE_SIZE + lookahead
            inputs = np.array(self.tokens[start:end], np.int32).tobytes()
            clips = self.audio.digests(start, end) if self.audio else b""
            self._page_keys.append(hashlib.sha256(b"".join([*self._page_keys[-1:], inputs, clips])).digest())
        return self._page_keys[index]

    def note_admission(self, reused: int) -> None:
        if not self._has_begun:  # After a preemption, it mostly finds its own pages.
            self._has_begun, self.stats.reused_tokens = True, reused

    def encode_audio(self) -> None:
        try:
            self.stats.prompt_seconds += self.audio.encode() if self.audio else 0
        except Exception as error:
            self.fail(f"Its audio could not be encoded: {error!r}")

    def fail(self, reason: str) -> None:
        self.finish_reason, self._error = "error", reason

    def drop_working_data(self) -> None:
        """A long batch must not keep every clip's frames."""
        self.audio, self._page_keys = None, []

    def device_row(self, max_context: int, vocab_size: int, reused: int) -> Sequences:
        """The request as `step.admit` takes it. Output from before a preemption is processed like more prompt."""

        def dense(dtype: type, values: dict) -> np.ndarray:
            array: np.ndarray = np.zeros(vocab_size, dtype)
            array[list(values)] = list(values.values())
            return array

        p, (top_k, top_p, min_p) = self.params, self._filters
        fields: dict[str, Any] = {
            "tokens": np.pad(np.array(self.tokens, np.int32), (0, max_context - len(self.tokens))),
            "length": np.int32(len(self.tokens)),
            "finished": np.False_,
            "prompt_length": np.int32(self.prompt_length),
            "reused": np.int32(reused),
            "min_length": np.int32(min(self.prompt_length + (p.min_tokens or 0), self.max_length)),
            "max_length": np.int32(self.max_length),
            "key": self._key,
            "temperature": np.float32(p.temperature or 0),
            "top_k": np.int32(top_k),
            "top_p": np.float32(max(top_p, 1e-30)),
            "min_p": np.float32(min_p),
            "repetition_penalty": np.float32(p.repetition_penalty or 1),
            "presence_penalty": np.float32(p.presence_penalty or 0),
            "frequency_penalty": np.float32(p.frequency_penalty or 0),
            "wants_logprobs": np.bool_(p.logprobs is not None),
            "logit_bias": dense(np.float32, dict(p.logit_bias or {})),
            "is_stop": dense(bool, dict.fromkeys(self._stops, True)),
            "is_held_back": dense(bool, dict.fromkeys(self._held_back, True)),
        }
        return Sequences(**fields)

    def record(self, outcome: StepOutput, row: int, is_step: bool) -> None:
        """Takes this request's row of a step or a prompt chunk."""
        before = len(self.tokens)
        try:
            self._take_tokens(outcome, row)
        except Exception as error:  # The tokenizer's, which must not reach whoever is taking this turn.
            self._rewind(before)
            self.fail(f"Its output could not be decoded: {error!r}")
        except BaseException:  # Ctrl-C in another caller's turn must not leave this request half updated.
            self._rewind(before)
            raise
        if is_step and len(self.tokens) == before and not self.finish_reason:  # Or it would be waited for forever.
            self.fail("The device ended it for no known reason. This is a fault in jaxspec.")
        if self.prompt_length < before < len(self.tokens):
            self._count_step(len(self.tokens) - before, int(outcome.drafted[row]), int(outcome.accepted[row]))

    def record_prompt_logprobs(self, start: int, logprobs: Logprobs) -> None:
        """Takes those [1, width] of the tokens that follow a chunk's, from `start` + 1."""
        end = min(start + 1 + logprobs.chosen.shape[1], self.prompt_length)
        for position in range(len(self._prompt_logprobs), end):
            where = 0, position - start - 1
            likeliest = _likeliest(logprobs, where, self.params.prompt_logprobs or 0)
            entry = {self.tokens[position]: float(logprobs.chosen[where]), **likeliest}
            self._prompt_logprobs.append(None if self.audio and position in self.audio.positions else entry)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        asked, shares = self.params.logprobs is not None, dict(self.text.shares(0, len(self.text.text)))
        return Completion(
            text=self.text.text,
            token_ids=self.output,
            finish_reason=self.finish_reason,
            logprobs=self._logprobs if asked else None,
            top_logprobs=self._top_logprobs if asked else None,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self._prompt_logprobs,
            stats=self.stats,
            error=self._error,
            spans=[Span(shares.get(index, ""), mark) for index, mark in enumerate(self._marks)],
        )

    def spans(self, start: int, end: int) -> list[Span]:
        """Of these characters of the text."""
        return [Span(part, self._marks[index]) for index, part in self.text.shares(start, end)]

    def _take_tokens(self, outcome: StepOutput, row: int) -> None:
        for index, token in enumerate(outcome.tokens[row, : outcome.counts[row]].tolist()):
            if self.params.logprobs is not None and outcome.logprobs is not None:
                self._logprobs.append(float(outcome.logprobs.chosen[row, index]))
                self._top_logprobs.append(_likeliest(outcome.logprobs, (row, index), self.params.logprobs))
            self._marks.append(mark_of(index, int(outcome.drafted[row]), int(outcome.accepted[row])))
            self._append(token)
            if self.finish_reason:
                break
        if outcome.failed[row] and not self.finish_reason:
            self.fail("The model's logits held a NaN, or every token was banned.")
        if self.finish_reason:
            self.text.finish()

    def _rewind(self, length: int) -> None:
        kept = self.tokens[self.prompt_length : length]
        del self.tokens[self.prompt_length :]
        for by_token in self._marks, self._logprobs, self._top_logprobs:
            del by_token[len(kept) :]
        self.text, self.finish_reason, self._error = self._new_text(), None, None
        for token in kept:
            self._append(token)

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if token not in self._stops:
            self.text.add(token, may_stop=len(self.tokens) - self.prompt_length > (self.params.min_tokens or 0))
        if token in self._stops or self.text.stopped:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def _count_step(self, returned: int, drafted: int, accepted: int) -> None:
        self.stats.tokens_by_step.append(returned)
        if accepted >= returned:  # The output ended on an accepted draft. Later ones count neither way.
            drafted = accepted = returned
        for position in range(drafted):
            self.stats.drafted[position] += 1
            self.stats.accepted[position] += position < accepted


def _likeliest(logprobs: Logprobs, where: tuple[int, int], count: int) -> dict[int, float]:
    ids, values = logprobs.top_ids[where][:count], logprobs.top_values[where][:count]
    return dict(zip(ids.tolist(), values.tolist(), strict=True))
