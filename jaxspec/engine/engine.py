"""The public entry points for generation."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from typing import Any, Self

from flax import nnx

from jaxspec.config import ENGINE_OPTIONS, LOADING_OPTIONS, EngineConfig
from jaxspec.decoding.step import Models
from jaxspec.drafters.base import Drafter
from jaxspec.engine import blocking
from jaxspec.engine.advice import LARGE_BATCH, Advice, check_cache_limit
from jaxspec.engine.async_driver import AsyncDriver
from jaxspec.engine.blocking import Group
from jaxspec.engine.calls import Call, StreamCall
from jaxspec.engine.core import EngineCore
from jaxspec.engine.input_processor import REQUEST_OPTIONS, InputProcessor, Params, read_options
from jaxspec.engine.lazy_requests import lazy_requests
from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.engine.scoring import Scoring
from jaxspec.engine.stepper import Stepper
from jaxspec.errors import EngineClosedError, OptionError, PromptError
from jaxspec.inputs import prompts
from jaxspec.inputs.prompts import Prompt
from jaxspec.loaded_models import LoadedModels, load_models
from jaxspec.ops.kernels import OPERATIONS
from jaxspec.outputs.completion import Piece
from jaxspec.sampling_params import SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.utils import compile_cache, validation
from jaxspec.utils.options import describe, takes_options_of


class Engine:
    """A target and its drafter, loaded once. Each program compiles on its first use.

    `model` is a hub id, a Hugging Face folder, a LoRA adapter, a converted folder, or the result of `jaxspec.load`,
    whose weights the engine then shares.

    Attributes:
        tokenizer: The model's transformers tokenizer, or None if it has no tokenizer files.
        audio_token, audio_token_id: The token that marks a clip's place in a prompt, or None for a text model.
        kernels: The implementation in use for each hot operation.
        draft, depth, max_context, max_batch, cache_tokens: The values in effect.
        partial_results: What the last interrupted `generate` call had finished, with None for each other result.
        loaded, config, input_processor, core, run_requests: These serve jaxspec's own tools, and may change.
    """

    _advice: Advice | None = None  # The engines that jaxspec's own tools build give no advice.

    @takes_options_of(EngineConfig)
    def __init__(self, model: str | os.PathLike | LoadedModels, *args: Any, **options: Any):
        config = EngineConfig(*args, **options)
        if isinstance(model, LoadedModels):
            if given := [name for name in LOADING_OPTIONS if name in options or (name == "draft" and args)]:
                raise OptionError(f"These models are loaded already, so pass {given[0]} to jaxspec.load instead.")
            model.checkpoint.check_context(config.max_context)
            model.check_usable()
        self._start(model if isinstance(model, LoadedModels) else load_models(model, config), config)
        self._advice = Advice(drafter_has_weights=bool(nnx.state(self.loaded.drafter)))

    @classmethod
    def from_models(cls, loaded: LoadedModels, config: EngineConfig, engines: int = 1) -> Self:
        """Builds an engine on loaded weights. Its default KV cache leaves room for this many `engines` like it."""
        engine = cls.__new__(cls)
        engine._start(loaded, config, engines)
        return engine

    def with_depth(self, depth: int | str, drafter: Drafter | None = None) -> Self:
        """Returns another engine with the same weights and sizes. `from_models` can leave room for its KV cache."""
        config = dataclasses.replace(self.config, depth=depth, max_batch=self.max_batch, cache_tokens=self.cache_tokens)
        return self.from_models(dataclasses.replace(self.loaded, drafter=drafter or self.loaded.drafter), config)

    def _start(self, loaded: LoadedModels, config: EngineConfig, engines: int = 1) -> None:
        compile_cache.enable()
        self.config = config
        core = EngineCore(Models(loaded.target, loaded.drafter), config, loaded.devices, engines)
        sizes, depths = core.cache_config, core.depths
        self._input_processor: InputProcessor | None = InputProcessor(loaded, sizes, config.seed)
        self.tokenizer, self.kernels = loaded.tokenizer, dict(zip(OPERATIONS, loaded.kernels.names, strict=True))
        self.audio_token = loaded.placeholder.tag if loaded.placeholder else None
        self.audio_token_id = loaded.placeholder.token_id if loaded.placeholder else None
        self.draft = loaded.draft
        self.depth: int | str = "auto" if len(depths.candidates) > 1 else depths.deepest
        self.max_context, self.max_batch, self.cache_tokens = sizes.max_context, sizes.max_batch, sizes.cache_tokens
        self.partial_results: list[Any] | None = None
        self._window = 2 * self.max_batch  # A call submits this many requests at a time, which keeps a batch full.
        self._stepper = Stepper(core)
        self._driver = AsyncDriver(self._stepper, self._window)

    @property
    def core(self) -> EngineCore:
        return self._stepper.core

    @property
    def input_processor(self) -> InputProcessor:
        if (input_processor := self._input_processor) is None:
            raise EngineClosedError
        return input_processor

    @property
    def loaded(self) -> LoadedModels:
        return self.input_processor.loaded

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        audio: Any = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """Returns a `Completion` for a prompt, or a list of them, in order, for a list of prompts.

        A prompt is a string, a list of chat messages, a list of token ids or a tokenizer's result. `params` is one
        `SamplingParams` or one for each prompt, and keywords override its fields. With n > 1, each prompt gets a list
        of completions. With `sanitize_control_tokens=False`, a control token that a message spells out is that token.

        For a speech model, `audio` is a list with a clip for each `audio_token` in the prompt, or for a batch, a list
        of such lists. A clip is a file, 16 kHz samples or (samples, rate). Messages may hold their clips instead.

        `progress` shows or hides a bar. By default, a long batch gets one in a terminal or a notebook.
        """
        progress = validation.boolean_or_none("progress", progress)
        groups, is_batch = self._prepare(prompt, params, audio, options)
        try:
            self._run_to_completion([one for group in groups for one in group], progress)
        except BaseException as error:
            self.partial_results = _results(groups)
            vars(error)["partial_results"] = self.partial_results  # `jaxspec.generate` discards its engine.
            if any(one.completion for group in groups for one in group):
                error.add_note("What was finished is in partial_results, of this exception and of the engine.")
            raise
        return _results(groups) if is_batch else _results(groups)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, audio: Any = None, **options: Any
    ) -> Iterator[Piece]:
        """Yields what each step adds to one sample of one prompt. The pieces join to `generate`'s result."""
        return self._stream_pieces(self._prepare_stream(prompt, params, audio, options))

    def as_completed(
        self, prompts: Iterable[Prompt], params: SamplingParams | Iterable[SamplingParams] | None = None, **options: Any
    ) -> Iterator[tuple[int, Any]]:
        """Yields (index, result) for each prompt as it finishes. `prompts` is read lazily, so it may have no end.

        `params` is one `SamplingParams`, or an iterable with one for each prompt. If a prompt is refused or `prompts`
        raises, the results of all earlier prompts are yielded before the error.
        """
        self._stepper.check_usable()
        return self.run_requests(lazy_requests(lambda: self.input_processor, prompts, params, options))

    async def agenerate(
        self, prompt: Prompt | Sequence[Prompt], params: Params = None, *, audio: Any = None, **options: Any
    ) -> Any:
        """Returns what `generate` returns, and never blocks the event loop. Cancelling the task frees its requests."""
        groups, is_batch = await self._driver.prepare(lambda: self._prepare(prompt, params, audio, options))
        processors = [one for group in groups for one in group]
        self._check_seeds(processors, stacklevel=2)
        call = Call(processors, self._window)
        try:
            while call.unfinished:
                await self._driver.read(call)
        finally:
            self._driver.abandon(call)
        self._check_results(processors, stacklevel=2)
        return _results(groups) if is_batch else _results(groups)[0]

    async def astream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, audio: Any = None, **options: Any
    ) -> AsyncGenerator[Piece, None]:
        """Yields what `stream` yields, and never blocks the event loop. Cancelling or leaving frees the request."""
        call = await self._driver.prepare(lambda: self._prepare_stream(prompt, params, audio, options))
        try:
            while not (piece := await self._driver.read(call)).completion:
                yield piece
            self._check_results([call.processor], stacklevel=2)
            yield piece
        finally:
            self._driver.abandon(call)

    def score(
        self, prompt: Prompt | Sequence[Prompt], continuations: Any, *, progress: bool | None = None, **options: Any
    ) -> Any:
        """Returns a `Score` for each continuation of the prompt, which runs only once for all of them.

        A continuation is a string or a list of token ids. A list of prompts takes a list of continuations for each, and
        gives a list of scores for each. The keywords are `audio` and those of `generate` that shape a prompt.
        """
        progress = validation.boolean_or_none("progress", progress)
        scoring = Scoring(self.input_processor, prompt, continuations, **options)
        processors = [OutputProcessor(request, None, 0) for request in scoring.requests]
        self._run_to_completion(processors, progress)
        return scoring.results([one.completion for one in processors])

    def warmup(self) -> None:
        """Compiles every program now, except those for the audio encoder, a grammar, or over 32 top logprobs."""
        self._stepper.run(lambda: self.core.warmup(with_audio=self.audio_token is not None))

    def update_weights(self, weights: Any) -> None:
        """Replaces the target's weights with a copy of these, and forgets cached prefixes. It compiles nothing.

        `weights` is the result of `jaxspec.load`, its target, or a mapping from the published tensor names to arrays.
        If they are refused, the engine keeps its old weights. Unfinished requests go on with the new ones.
        """

        def load_and_replace() -> None:
            loaded = self.loaded.with_weights(weights)
            self.core.set_weights(Models(loaded.target, loaded.drafter))
            self.input_processor.loaded = loaded

        self._stepper.run(load_and_replace)

    def sleep(self) -> None:
        """Frees the KV cache and forgets cached prefixes. The weights stay, and the next request allocates a cache."""
        self._stepper.run(lambda: self.core.sleep())

    def close(self) -> None:
        """Frees the KV cache, and the weights unless others share them. Waiting calls and later ones raise an error.

        It waits for the step in progress. Closing a closed engine does nothing.
        """
        self._stepper.close(release=lambda: setattr(self, "_input_processor", None))
        self._driver.close()

    def __enter__(self) -> Self:
        self._stepper.check_usable()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run_requests(self, samples: Iterable[tuple[int, list[Request]]]) -> Iterator[tuple[int, Any]]:
        """Does what `as_completed` does, for tools that make each prompt's requests and index themselves."""
        groups, first = ((index, self._follow(requests)) for index, requests in samples), list[OutputProcessor]()
        with contextlib.closing(blocking.as_completed(self._stepper, groups, self._window)) as finished:
            for index, group in finished:
                if len(first) < LARGE_BATCH:
                    first.append(group[0])
                    self._check_seeds(first, stacklevel=2)
                self._check_results(group, stacklevel=2)
                yield index, _results([group])[0]

    def _prepare(self, prompt: Any, params: Params, audio: Any, options: dict[str, Any]) -> tuple[list[Group], bool]:
        """Returns the samples of each prompt, and whether `prompt` is a batch."""
        groups = self.input_processor.make_requests(prompt, params, audio, **options)
        return [*map(self._follow, groups)], prompts.split_batch(prompt)[1]

    def _prepare_stream(self, prompt: Any, params: Params, audio: Any, options: dict[str, Any]) -> StreamCall:
        if len(batch := prompts.split_batch(prompt)[0]) != 1:
            raise PromptError("stream takes one prompt. Pass a list of prompts to generate.")
        ((processor, *others),), _ = self._prepare(batch[0], params, audio, options)
        if others:
            raise OptionError("stream gives one sample. Pass n > 1 to generate.")
        return StreamCall(processor)

    def _follow(self, requests: list[Request]) -> Group:
        return [OutputProcessor(one, self.tokenizer, self.core.depths.deepest) for one in requests]

    def _run_to_completion(self, processors: list[OutputProcessor], progress: bool | None) -> None:
        self._check_seeds(processors, stacklevel=3)
        blocking.finish(self._stepper, Call(processors, self._window), progress)
        self._check_results(processors, stacklevel=3)

    def _stream_pieces(self, call: StreamCall) -> Iterator[Piece]:
        try:
            while not (piece := blocking.next_piece(self._stepper, call)).completion:
                yield piece
            self._check_results([call.processor], stacklevel=2)
            yield piece
        finally:
            self._stepper.abandon(call)

    def _check_seeds(self, processors: list[OutputProcessor], stacklevel: int) -> None:
        if self._advice:
            self._advice.check_seeds((one.request for one in processors), stacklevel + 1)

    def _check_results(self, processors: list[OutputProcessor], stacklevel: int) -> None:
        if self._advice:
            self._advice.check_acceptance([one.completion for one in processors], stacklevel + 1)
        check_cache_limit(((one.request, one.completion) for one in processors), self.cache_tokens, stacklevel + 1)


Engine.__doc__ = f"{Engine.__doc__}{describe(EngineConfig)}"


def generate(
    model: str | os.PathLike | LoadedModels,
    prompt: Prompt | Sequence[Prompt],
    params: Params = None,
    *,
    audio: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a model and generates, in one call. Keywords are those of `Engine` and of `SamplingParams`.

    `seed` is that of `SamplingParams`. To generate more than once, keep an `Engine`.
    """
    validation.known_names(options, ENGINE_OPTIONS + REQUEST_OPTIONS)
    engine_options = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
    # This refuses a bad option before any download.
    each, chat_options = read_options(params, options, len(prompts.split_batch(prompt)[0]))
    return Engine(model, **engine_options).generate(prompt, each, audio=audio, progress=progress, **vars(chat_options))


def _results(groups: list[Group]) -> list[Any]:
    """Returns each prompt's completion or list of completions, with None for a sample that is not finished."""
    return [[one.completion for one in group] if len(group) > 1 else group[0].completion for group in groups]
