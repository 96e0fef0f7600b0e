"""From prompts and options to requests. Whatever could never run is refused here, before anything does."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any

from jaxspec.audio.encoder import AudioEncoder
from jaxspec.audio.prompt_audio import PromptAudio
from jaxspec.errors import OptionError, PromptError
from jaxspec.inputs import prompts
from jaxspec.sampling_params import OPTION_NAMES, GenerationDefaults, SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.utils import validation

Params = SamplingParams | Sequence[SamplingParams] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputProcessor:
    tokenizer: prompts.Tokenizer | None
    defaults: GenerationDefaults
    placeholder: prompts.AudioPlaceholder | None
    audio_encoder: AudioEncoder | None
    vocab_size: int
    max_context: int
    cache_tokens: int
    depth: int
    seeds: random.Random  # For requests without one. It draws alike in every process of an engine.

    def requests(self, prompt: Any, params: Params, audio: Any, options: dict[str, Any]) -> list[list[Request]]:
        """For each prompt, a request for each of its samples."""
        batch, is_batch = prompts.split_batch(prompt)
        clips = prompts.clips_of_each(audio, len(batch), is_batch)
        groups = []
        for index, one in enumerate(zip(batch, clips, params_of_each(params, options, len(batch)), strict=True)):
            try:
                groups.append(self._samples(*one))
            except (PromptError, OptionError) as error:
                raise type(error)(f"Prompt {index}: {error}" if is_batch else str(error)) from None
        return groups

    def was_cut_by_the_pool(self, request: Request) -> bool:
        allowed = self._allowed_length(request.prompt_length, request.params.max_tokens)
        return request.finish_reason == "length" and len(request.tokens) < allowed

    def _samples(self, prompt: Any, clips: list[Any], given: SamplingParams) -> list[Request]:
        params = self.defaults.apply(given)
        tokens, clips = prompts.encode(prompt, clips, self.tokenizer, self.vocab_size, self.placeholder)
        self._check_against_model(params)
        audio = None
        if self.placeholder and self.audio_encoder and (clips or self.placeholder.token_id in tokens):
            audio = PromptAudio(tokens, clips, self.placeholder, self.audio_encoder)
            tokens = audio.tokens
        shared: dict[str, Any] = {
            "seed": self.seeds.getrandbits(64) if params.seed is None else params.seed,
            "max_length": self._max_length(len(tokens), params.max_tokens, given.max_tokens is not None),
            "eos_token_ids": self.defaults.eos_token_ids,
            "tokenizer": self.tokenizer,
            "depth": self.depth,
        }
        return [Request(tokens, params, sample_index=index, audio=audio, **shared) for index in range(params.n)]

    def _check_against_model(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                validation.integer(f"Each id in {name}", token, 0, self.vocab_size - 1)
        for name in ("logprobs", "prompt_logprobs"):
            validation.integer(name, getattr(params, name) or 0, 0, self.vocab_size)
        if params.stop and self.tokenizer is None:
            raise OptionError("stop strings need a tokenizer, and this model has none. Use stop_token_ids.")

    def _allowed_length(self, prompt_length: int, max_tokens: int | None) -> int:
        """Of prompt and output together, if the pool is large enough."""
        return min(prompt_length + (max_tokens or self.max_context), self.max_context)

    def _max_length(self, prompt_length: int, max_tokens: int | None, was_asked_for: bool) -> int:
        if prompt_length >= self.max_context:
            raise PromptError(
                f"The prompt has {prompt_length} tokens, which leaves no room for output within max_context "
                f"({self.max_context}). Shorten it."
            )
        max_length = self._allowed_length(prompt_length, max_tokens)
        needed = max_length if was_asked_for else prompt_length + 1
        if needed > self.cache_tokens:
            raise PromptError(
                f"The prompt ({prompt_length} tokens) and its output need {needed} positions, but the cache holds "
                f"{self.cache_tokens}. Raise cache_tokens, or shorten the prompt or max_tokens."
            )
        return min(max_length, self.cache_tokens)


def params_of_each(params: Params, options: dict[str, Any], count: int) -> list[SamplingParams]:
    """The sampling options of each of `count` prompts."""
    validation.known_names(options, OPTION_NAMES)
    params = SamplingParams() if params is None else params
    each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * count
    if not all(isinstance(one, SamplingParams) for one in each):
        raise OptionError(f"params must be a SamplingParams or a list of them, not {params!r}.")
    if len(each) != count:
        raise OptionError(f"There are {count} prompts and {len(each)} SamplingParams. Give one, or one for each.")
    return [dataclasses.replace(one, **options) for one in each]
