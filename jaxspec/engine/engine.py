"""The public entry points for generation."""

import collections
import dataclasses
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from flax import nnx

from jaxspec.config import ENGINE_OPTIONS, LOADING_OPTIONS, EngineConfig
from jaxspec.decoding.step import Models
from jaxspec.drafters.base import Drafter
from jaxspec.engine.advice import Advice
from jaxspec.engine.core import EngineCore
from jaxspec.engine.input_processor import REQUEST_OPTIONS, InputProcessor, Params, read_options
from jaxspec.engine.lock import FairLock
from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.engine.scoring import Scoring
from jaxspec.errors import JaxspecWarning, OptionError, PromptError
from jaxspec.inputs import prompts
from jaxspec.inputs.prompts import Prompt
from jaxspec.loaded_models import LoadedModels, load_models
from jaxspec.ops.kernels import OPERATIONS
from jaxspec.outputs.completion import Piece
from jaxspec.sampling_params import SamplingParams
from jaxspec.utils import compile_cache, validation
from jaxspec.utils.options import describe, takes_options_of
from jaxspec.utils.progress import progress_bar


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
        loaded, config, input_processor, core: The engine's parts, for jaxspec's own tools. They may change.
    """

    _advice: Advice | None = None  # The engines that jaxspec's own tools build give no advice.

    @takes_options_of(EngineConfig)
    def __init__(self, model: str | os.PathLike | LoadedModels, *args: Any, **options: Any):
        config = EngineConfig(*args, **options)
        if isinstance(model, LoadedModels):
            if given := [name for name in LOADING_OPTIONS if name in options or (name == "draft" and args)]:
                raise OptionError(f"These models are loaded already, so pass {given[0]} to jaxspec.load instead.")
            model.checkpoint.check_context(config.max_context)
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
        self.core = EngineCore(Models(loaded.target, loaded.drafter), config, loaded.devices, engines)
        sizes, depths = self.core.cache_config, self.core.depths
        self.input_processor = InputProcessor(loaded, sizes, config.seed)
        self.tokenizer, self.kernels = loaded.tokenizer, dict(zip(OPERATIONS, loaded.kernels.names, strict=True))
        self.audio_token = loaded.placeholder.tag if loaded.placeholder else None
        self.audio_token_id = loaded.placeholder.token_id if loaded.placeholder else None
        self.draft = loaded.draft_info.draft
        self.depth: int | str = "auto" if len(depths.candidates) > 1 else depths.deepest
        self.max_context, self.max_batch, self.cache_tokens = sizes.max_context, sizes.max_batch, sizes.cache_tokens
        self.partial_results: list[Any] | None = None
        self._lock, self._stepped_at = FairLock(), 0.0
        # These are the unfinished requests of all callers. The lock guards them and the core.
        self._active: dict[OutputProcessor, None] = {}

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
        groups = self._prepare(prompt, params, audio, options)
        try:
            self._run_to_completion([one for group in groups for one in group], progress)
        except BaseException as error:
            self.partial_results = _results(groups)
            vars(error)["partial_results"] = self.partial_results  # `jaxspec.generate` discards its engine.
            if any(one.completion for group in groups for one in group):
                error.add_note("What was finished is in partial_results, of this exception and of the engine.")
            raise
        return _results(groups) if prompts.split_batch(prompt)[1] else _results(groups)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, audio: Any = None, **options: Any
    ) -> Iterator[Piece]:
        """Yields what each step adds to one sample of one prompt. The pieces join to `generate`'s result."""
        if len(batch := prompts.split_batch(prompt)[0]) != 1:
            raise PromptError("stream takes one prompt. Pass a list of prompts to generate.")
        ((processor, *others),) = self._prepare(batch[0], params, audio, options)
        if others:
            raise OptionError("stream gives one sample. Pass n > 1 to generate.")
        return self._stream_pieces(processor)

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
        """Compiles every program now, except the audio encoder and those for more than 32 top logprobs."""
        self._lock.run(lambda: self.core.warmup(with_audio=self.audio_token is not None))

    def update_weights(self, weights: Any) -> None:
        """Replaces the target's weights with a copy of these, and forgets cached prefixes. It compiles nothing.

        `weights` is a target module from `jaxspec.load`, or a mapping from the published tensor names to arrays. If
        they are refused, the engine keeps its old weights. Unfinished requests go on with the new ones.
        """

        def load_and_replace() -> None:
            loaded = self.loaded.with_weights(weights)
            self.core.set_weights(Models(loaded.target, loaded.drafter))
            self.input_processor.loaded = loaded

        self._lock.run(load_and_replace)

    def sleep(self) -> None:
        """Frees the KV cache and forgets cached prefixes. The weights stay, and the next request allocates a cache."""
        self._lock.run(self.core.sleep)

    def _prepare(self, prompt: Any, params: Params, audio: Any, options: dict[str, Any]) -> list[list[OutputProcessor]]:
        groups = self.input_processor.make_requests(prompt, params, audio, **options)
        return [[OutputProcessor(one, self.tokenizer, self.core.depths.deepest) for one in group] for group in groups]

    def _run_to_completion(self, processors: list[OutputProcessor], progress: bool | None) -> None:
        waiting, submitted = collections.deque(processors), list[OutputProcessor]()

        def submit_and_step() -> int:
            """Returns how many are finished. They are submitted a few at a time, so other callers get their share."""
            submitted[:] = [one for one in submitted if not one.completion]
            while waiting and len(submitted) < 2 * self.max_batch:
                submitted.append(waiting.popleft())
                self._add(submitted[-1])
            if submitted:
                self._step()
            return len(processors) - len(waiting) - sum(not one.completion for one in submitted)

        if self._advice:
            self._advice.check_seeds((one.request for one in processors), stacklevel=3)
        finished, show = 0, False if progress is None and len(processors) == 1 else progress
        try:
            with progress_bar(len(processors), " completions", show) as bar:
                while finished < len(processors):
                    before, finished = finished, self._lock.run(submit_and_step)
                    bar.update(finished - before)
        finally:
            self._lock.run_soon(lambda: self._remove(processors))
        self._warn_about_results(processors, stacklevel=4)

    def _stream_pieces(self, processor: OutputProcessor) -> Iterator[Piece]:
        def step_and_read() -> Piece | None:
            if piece := processor.next_piece():  # Another caller's steps have produced it.
                return piece
            self._step()
            return processor.next_piece()

        try:
            self._lock.run(lambda: self._add(processor))
            while not (piece := self._lock.run(step_and_read)) or not piece.completion:
                if piece:
                    yield piece
            self._warn_about_results([processor], stacklevel=3)
            yield piece
        finally:
            self._lock.run_soon(lambda: self._remove([processor]))

    def _add(self, processor: OutputProcessor) -> None:
        self._active[processor] = None
        self.core.add_request(processor.request)

    def _step(self) -> None:
        try:
            self.core.step(idle_seconds=time.perf_counter() - self._stepped_at)
        finally:  # A step that ends in Ctrl-C may have finished some requests too.
            for processor in self._active:
                processor.update()
            self._remove([processor for processor in self._active if processor.completion])
            self._stepped_at = time.perf_counter()

    def _remove(self, processors: Iterable[OutputProcessor]) -> None:
        """Removes finished or abandoned requests. The core knows nothing of stop strings, so it must abort."""
        for processor in processors:
            if processor in self._active:
                self.core.abort(processor.request)
                del self._active[processor]
                processor.request.release()

    def _warn_about_results(self, processors: list[OutputProcessor], stacklevel: int) -> None:
        if self._advice:
            self._advice.check_acceptance([one.completion for one in processors], stacklevel)
        limited = (one.completion for one in processors if one.request.is_limited_by_cache)
        if any(completion and completion.finish_reason == "length" for completion in limited):
            message = f"An output ended early because it filled the cache. Raise cache_tokens ({self.cache_tokens})."
            warnings.warn(message, JaxspecWarning, stacklevel=stacklevel)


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


def _results(groups: list[list[OutputProcessor]]) -> list[Any]:
    """Returns each prompt's completion or list of completions, with None for a sample that is not finished."""
    return [[one.completion for one in group] if len(group) > 1 else group[0].completion for group in groups]
