"""Turns prompts and options into requests. A request that could never run is refused here, before any request runs."""

import dataclasses
import functools
import random
from collections.abc import Sequence
from typing import Any

from jaxspec.audio.prompt_audio import PromptAudio
from jaxspec.config import CacheConfig
from jaxspec.engine.message_parser import MessageParser, MessageParsers
from jaxspec.errors import OptionError, PromptError, brief
from jaxspec.inputs import chat_warnings, prompts
from jaxspec.inputs.chats import CHAT_OPTIONS, ChatOptions
from jaxspec.inputs.text import too_long
from jaxspec.loaded_models import LoadedModels
from jaxspec.sampling import bad_words
from jaxspec.sampling_params import ALL_LOGPROBS, SAMPLING_OPTIONS, SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.structured.compiler import GrammarCompiler
from jaxspec.utils import validation
from jaxspec.utils.options import options_of

Params = SamplingParams | Sequence[SamplingParams] | None
REQUEST_OPTIONS = SAMPLING_OPTIONS + CHAT_OPTIONS


class InputProcessor:
    def __init__(self, loaded: LoadedModels, cache_config: CacheConfig, seed: int | None):
        self.loaded, self.cache_config, self._vocab_size = loaded, cache_config, loaded.target.vocab_size
        self._grammars = GrammarCompiler(loaded.tokenizer, self._vocab_size, loaded.defaults.eos_token_ids)
        # The prompts of a batch usually share their bad words.
        self._spellings = functools.lru_cache(1)(functools.partial(bad_words.tokenize, tokenizer=loaded.tokenizer))
        self._parsers = MessageParsers(loaded.tokenizer, self._grammars)
        # This gives seeds to the requests that have none. It draws the same ones on every host of an engine.
        self._seeds = random.Random(loaded.devices.entropy() if seed is None else seed % 2**64)

    def make_requests(self, prompt: Any, params: Params, audio: Any = None, **options: Any) -> list[list[Request]]:
        """Takes the arguments of `Engine.generate`. Returns, for each prompt, a request for each of its samples."""
        batch, is_batch = prompts.split_batch(prompt)
        clips = prompts.clips_per_prompt(audio, len(batch), is_batch)
        each, chat_options = read_options(params, options, len(batch))
        groups, resolved = [], {}  # Prompts often share their params, which are slow to check if they list many ids.
        for index, given in enumerate(each):
            try:
                if id(given) not in resolved:
                    resolved[id(given)] = resolve_params(given, self.loaded)
                tokens, prompt_audio = self.encode(batch[index], clips[index], chat_options)
                parser = self._parsers.for_prompt(batch[index], tokens, chat_options, given.structured_outputs)
                groups.append(self._make_samples(tokens, prompt_audio, resolved[id(given)], given, parser))
            except (PromptError, OptionError) as error:
                raise type(error)(f"Prompt {index}: {error}" if is_batch else str(error)) from None
        return groups

    def check_params(self, given: SamplingParams) -> None:
        """Raises if no prompt could run with these options."""
        self._make_samples([0], None, resolve_params(given, self.loaded), given, None)

    def encode(self, prompt: Any, clips: list[Any], options: ChatOptions) -> tuple[list[int], PromptAudio | None]:
        loaded, limit = self.loaded, self.cache_config.max_context
        tokens, clips = prompts.encode(
            prompt, clips, loaded.tokenizer, self._vocab_size, loaded.placeholder, options=options, max_context=limit
        )
        chat_warnings.check(prompt, loaded.tokenizer, options)
        if loaded.placeholder and loaded.audio_encoder and (clips or loaded.placeholder.token_id in tokens):
            audio = PromptAudio(tokens, clips, loaded.placeholder, loaded.audio_encoder)
            return audio.tokens, audio
        return tokens, None

    def _make_samples(
        self,
        tokens: list[int],
        audio: PromptAudio | None,
        params: SamplingParams,
        given: SamplingParams,
        parser: MessageParser | None,
    ) -> list[Request]:
        wanted, room = self._wanted_length(len(tokens), params, given), self.cache_config.cache_tokens
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        eos = self.loaded.defaults.eos_token_ids
        grammar, banned = params.structured_outputs, self._spellings(tuple(params.bad_words or ()))
        return [
            Request(
                *(tokens, params, min(wanted, room), seed, index, eos, audio),
                is_limited_by_cache=wanted > room,
                constraint=self._grammars.constraint(grammar, tokens) if grammar else None,
                bad_words=banned,
                message_parser=parser,
            )
            for index in range(params.n)
        ]

    def _wanted_length(self, prompt_length: int, params: SamplingParams, given: SamplingParams) -> int:
        """Returns the most tokens in the prompt and its output. The caller's own `max_tokens` must fit the cache."""
        max_context, cache_tokens = self.cache_config.max_context, self.cache_config.cache_tokens
        if prompt_length >= max_context:
            raise too_long(prompt_length, max_context)
        wanted = min(prompt_length + (params.max_tokens or max_context), max_context)
        if (needed := wanted if given.max_tokens else prompt_length + 1) > cache_tokens:
            raise PromptError(
                f"The prompt ({prompt_length} tokens) and its output need {needed} positions, but the cache holds "
                f"{cache_tokens}. Raise cache_tokens, or shorten the prompt or max_tokens."
            )
        return wanted


def resolve_params(given: SamplingParams, loaded: LoadedModels) -> SamplingParams:
    """Returns the options with the checkpoint's defaults filled in, after checking them against the model."""
    params, vocab_size = loaded.defaults.apply(given), loaded.target.vocab_size
    for name, option in options_of(SamplingParams).items():
        for token in getattr(params, name) or () if option.kind.holds_token_ids else ():
            validation.integer(f"Each id in {name}", token, 0, vocab_size - 1)
    for name in ("logprobs", "prompt_logprobs"):
        if validation.integer(name, getattr(params, name) or 0, ALL_LOGPROBS, vocab_size) == ALL_LOGPROBS:
            params = dataclasses.replace(params, **dict[str, Any]({name: vocab_size}))
    if params.stop and loaded.tokenizer is None:
        raise OptionError("stop strings need a tokenizer, and this model has none. Use stop_token_ids.")
    return params


def read_options(params: Params, options: dict[str, Any], count: int) -> tuple[list[SamplingParams], ChatOptions]:
    """Returns the sampling options of each of `count` prompts, and the chat options. `options` override `params`."""
    validation.known_names(options, REQUEST_OPTIONS)
    chat_options = ChatOptions(**{name: options[name] for name in CHAT_OPTIONS if name in options})
    # A keyword may be an iterator, so it is read only once.
    checked = SamplingParams(**{name: options[name] for name in SAMPLING_OPTIONS if name in options})
    overrides = {name: getattr(checked, name) for name in SAMPLING_OPTIONS if name in options}
    params = SamplingParams() if params is None else params
    each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * count
    if not all(isinstance(one, SamplingParams) for one in each):
        raise OptionError(f"params must be a SamplingParams or a list of them, not {brief(params)}.")
    if len(each) != count:
        raise OptionError(f"There are {count} prompts and {len(each)} SamplingParams. Give one, or one for each.")
    distinct = {id(one): one for one in each}
    overridden = {key: dataclasses.replace(one, **overrides) for key, one in distinct.items()}
    return [overridden[id(one)] for one in each], chat_options
