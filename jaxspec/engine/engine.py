"""The public entry points."""

import collections
import copy
import dataclasses
import functools
import inspect
import os
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxspec.convert.checkpoints.opening import open_model
from jaxspec.convert.files.source import Source
from jaxspec.decoding.step import Models
from jaxspec.distributed.devices import Devices
from jaxspec.drafters.adaptive import adapt
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.none import NoDrafter
from jaxspec.engine.dispatcher import Dispatcher
from jaxspec.engine.input_processor import InputProcessor, Params, params_of_each
from jaxspec.engine.lock import FairLock
from jaxspec.engine.memory import Memory, default_max_batch, plan_layout
from jaxspec.engine.model_runner import ModelRunner
from jaxspec.errors import JaxspecWarning, OptionError, PromptError
from jaxspec.inputs import prompts
from jaxspec.inputs.prompts import Prompt
from jaxspec.layers.kv_cache import PAGE_SIZE, CacheConfig
from jaxspec.loader import Loader
from jaxspec.ops.kernels import OPERATIONS, choose_kernels
from jaxspec.outputs.completion import Piece
from jaxspec.sampling_params import OPTION_NAMES, SamplingParams
from jaxspec.scheduler.depth import DepthController, ladder_for, parse_depth
from jaxspec.scheduler.kv_cache_manager import SNAPSHOT_SLOTS, PrefixCacheConfig
from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler
from jaxspec.utils import compile_cache, validation
from jaxspec.utils.progress import progress_bar


class Engine:
    """A target and its drafter, loaded once. Each program compiles on its first use.

    Args:
        model: A hub id, a Hugging Face folder, a LoRA adapter or a converted folder.
        draft: None for plain decoding; "mtp" for the head inside the checkpoint; "ngram"; a `Drafter`; or the hub id or
            folder of a DFlash or EAGLE-3 draft, a Gemma 4 assistant or a smaller model with the same tokenizer.
            "auto" is a converted folder's default draft; else "mtp" if there is a head; else "ngram".
        depth: Draft tokens per step. "auto" goes by measured costs and acceptance, down to 0. It may also stop an
            unsure draft model early, and let n-grams overrule a head where they guess better.
        dtype: Of the weights: "auto" keeps them as stored; "float32"; "bfloat16". A CPU computes in float32 anyway.
        quantize: "auto" gives a 16-bit drafter int8 weights and a trimmed head where that is faster, which cannot
            change the output. "none" keeps every weight. "int8" quantises the target too, which does change it.
        max_context: The most tokens in a prompt and its output together. By default, the model's limit.
        max_batch: The most requests that run at once. Further ones wait. By default 8 on a CPU, and 32 on a GPU
            that has room for their state.
        cache_tokens: Positions in the page pool. By default max_batch x max_context, within a share of the memory.
        chunk_tokens: Prompt tokens per forward pass. By default 128 on a CPU and 512 elsewhere.
        reuse_prefixes: Whether a request may start from the cache that an earlier one with the same beginning left.
        tensor_parallel: How many devices share the model and its cache.
        kernels: "auto" is the fastest that runs. "xla", "cpu", "pallas" and "pallas-interpret" run or raise.
        revision: The model's branch, tag or commit on the hub.

    Attributes:
        tokenizer: The model's transformers tokenizer, or None if it has no tokenizer files.
        audio_token, audio_token_id: The locator that marks a clip's place in a prompt, or None for a text model.
        kernels: For each hot operation, the implementation in use.
        depth, max_context, max_batch, cache_tokens: The values in effect.
        partial_results: Of the last `generate` call that was interrupted: a result for each prompt, or None for it.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        draft: str | os.PathLike | Drafter | None = "auto",
        *,
        depth: int | str = "auto",
        dtype: str = "auto",
        quantize: str | None = "auto",
        max_context: int | None = None,
        max_batch: int | None = None,
        cache_tokens: int | None = None,
        chunk_tokens: int | None = None,
        reuse_prefixes: bool = True,
        tensor_parallel: int = 1,
        kernels: str = "auto",
        revision: str | None = None,
        **unknown: Any,
    ):
        validation.known_names(unknown, ENGINE_OPTIONS)
        devices = Devices(validation.integer("tensor_parallel", tensor_parallel, 1))
        device, reuse_prefixes = devices.local[0], validation.boolean("reuse_prefixes", reuse_prefixes)
        depth = parse_depth(depth)
        if max_batch is not None:
            max_batch = validation.integer("max_batch", max_batch, 1)
        if chunk_tokens is None:
            chunk_tokens = 128 if device.platform == "cpu" else 512
        chunk_tokens = validation.integer("chunk_tokens", chunk_tokens, 1)
        if cache_tokens is not None:
            cache_tokens = validation.integer("cache_tokens", cache_tokens, 1)
        if max_context is not None:
            max_context = validation.integer("max_context", max_context, 2)
        chosen = choose_kernels(kernels, device)
        self.kernels = dict(zip(OPERATIONS, chosen.names, strict=True))
        loader = Loader(dtype, chosen, devices, device.platform, quantize="none" if quantize is None else quantize)
        compile_cache.enable()

        checkpoint = open_model(Source(model, revision, "model"))
        self.tokenizer, defaults = checkpoint.tokenizer, checkpoint.generation_defaults
        self.max_context = max_context or checkpoint.max_context
        if self.max_context > checkpoint.max_context:
            raise OptionError(f"max_context is {max_context}, but the model's limit is {checkpoint.max_context}.")
        loader.check_fit(checkpoint)
        # The drafter comes first, so that its faults do not wait for the target's weights.
        drafter, self._draft_facts = loader.drafter(draft, checkpoint)
        # Several processes must dispatch the same programs, and their clocks would disagree.
        ladder = ladder_for(depth, drafter, may_vary=devices.local == devices.all)
        if ladder == (0,) and not isinstance(drafter, NoDrafter):
            drafter = NoDrafter()
        placeholder, audio_encoder = checkpoint.placeholder, loader.audio_encoder(checkpoint)
        self.audio_token = placeholder.tag if placeholder else None
        self.audio_token_id = placeholder.token_id if placeholder else None
        self.partial_results: list[Any] | None = None

        self._devices, self._reuse_prefixes, self._asked_cache_tokens = devices, reuse_prefixes, cache_tokens
        self._chunk_tokens, target = min(chunk_tokens, self.max_context), loader.model(checkpoint)
        self._has_native_kernels = chosen.are_native
        self._new_intake = functools.partial(
            InputProcessor,
            tokenizer=self.tokenizer,
            defaults=defaults,
            placeholder=placeholder,
            audio_encoder=audio_encoder,
            vocab_size=target.vocab_size,
            max_context=self.max_context,
            seeds=random.Random(devices.entropy()),
        )
        models, one_slot = Models(target, drafter), CacheConfig(0, 1, self.max_context, self._chunk_tokens)
        self.max_batch = max_batch or default_max_batch(models, one_slot, Memory.of(devices))
        self._start(models, ladder)

    def _start(self, models: Models, ladder: tuple[int, ...], engines: int = 1) -> None:
        """Sets up all that follows from the weights and the depths."""
        depths = DepthController(ladder, self._devices.local[0].platform, padding_is_free=self._has_native_kernels)
        self._loaded = models
        self.depth: int | str = "auto" if len(ladder) > 1 else depths.deepest
        if self.depth == "auto":
            models = models._replace(drafter=adapt(models.drafter, padding_is_free=self._has_native_kernels))
        layout = CacheConfig(
            0, self.max_batch, self.max_context, longest_write=max(self._chunk_tokens, depths.deepest + 1)
        )
        reuse = PrefixCacheConfig.of(models, layout) if self._reuse_prefixes else None
        if reuse and reuse.needs_snapshot:
            layout = dataclasses.replace(layout, slots=self.max_batch + SNAPSHOT_SLOTS, spare_slots=SNAPSHOT_SLOTS)
        layout = plan_layout(models, layout, self._asked_cache_tokens, Memory.of(self._devices), engines)
        self.cache_tokens = layout.pages * PAGE_SIZE
        self._intake = self._new_intake(cache_tokens=self.cache_tokens, depth=depths.deepest)
        self._runner = ModelRunner(models, layout, self._devices)
        self._dispatcher = Dispatcher(
            self._runner, depths, self._chunk_tokens, padding_is_free=self._has_native_kernels
        )
        self._turns = FairLock(Scheduler(self._dispatcher, reuse))

    def _share_memory(self, engines: int) -> None:
        """Shrinks a default pool until this many engines fit with equal pools. `_at_depth` then builds the others."""
        ladder = self._dispatcher.depths.ladder
        del self._runner, self._dispatcher, self._turns  # This ends the present pool's reservation.
        self._start(self._loaded, ladder, engines)
        self._asked_cache_tokens = self.cache_tokens

    def _at_depth(self, depth: int, drafter: Drafter | None = None) -> "Engine":
        """Another engine on the same weights, for comparisons."""
        twin = copy.copy(self)
        models = self._loaded._replace(drafter=(drafter or self._loaded.drafter) if depth else NoDrafter())
        twin._start(models, ladder_for(depth, models.drafter, may_vary=False))
        return twin

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        audio: Any = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """A `Completion` for a prompt, or a list of them, in order, for a list of prompts.

        A prompt is a string, a list of chat messages or a list of token ids. `params` is one `SamplingParams` or one
        for each prompt; keywords override its fields. With n > 1, a list of completions stands in for each one.

        For a speech model, `audio` is a list with a clip for each `audio_token` in the prompt; for a batch, a list of
        those. A clip is a file, 16 kHz samples or (samples, rate). Messages may hold their clips instead.

        `progress` shows or hides a bar. By default, a long batch gets one in a terminal or a notebook.
        """
        progress = validation.boolean_or_none("progress", progress)
        groups = self._intake.requests(prompt, params, audio, options)
        try:
            self._finish([request for group in groups for request in group], progress)
        except BaseException as error:
            self.partial_results = _results(groups)
            vars(error)["partial_results"] = self.partial_results  # `jaxspec.generate` leaves no engine to ask.
            if any(request.finish_reason for group in groups for request in group):
                error.add_note("What was finished is in partial_results, of this exception and of the engine.")
            raise
        return _results(groups) if prompts.split_batch(prompt)[1] else _results(groups)[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, audio: Any = None, **options: Any
    ) -> Iterator[Piece]:
        """Yields what each step adds to one sample of one prompt. The pieces join to `generate`'s result."""
        if prompts.split_batch(prompt)[1]:
            raise PromptError("stream takes one prompt. Pass a list of prompts to generate.")
        ((request, *others),) = self._intake.requests(prompt, params, audio, options)
        if others:
            raise OptionError("stream gives one sample. Pass n > 1 to generate.")
        return self._pieces(request)

    def warmup(self) -> None:
        """Compiles the buckets now, but for the audio encoder and for more than 32 top logprobs."""
        self._turns.take(lambda scheduler: scheduler.warm_up(takes_audio=self.audio_token is not None))

    def _finish(self, requests: list[Request], progress: bool | None) -> None:
        unsubmitted = collections.deque(requests)
        running: list[Request] = []

        def turn(scheduler: Scheduler) -> int:
            """Returns how many are finished. They go in a few at a time, so other callers need not wait for all."""
            running[:] = [request for request in running if not request.finish_reason]
            while unsubmitted and len(running) < 2 * self.max_batch:
                running.append(unsubmitted.popleft())
                scheduler.submit(running[-1:])
            if running:
                scheduler.advance()
            return len(requests) - len(unsubmitted) - sum(not request.finish_reason for request in running)

        finished, show = 0, False if progress is None and len(requests) == 1 else progress
        try:
            with progress_bar(len(requests), " completions", show) as bar:
                while finished < len(requests):
                    before, finished = finished, self._turns.take(turn)
                    bar.update(finished - before)
        finally:
            self._turns.cancel(running)
        self._warn_if_the_pool_ended(requests, stacklevel=4)

    def _pieces(self, request: Request) -> Iterator[Piece]:
        characters, tokens, done = 0, request.prompt_length, None

        def turn(scheduler: Scheduler) -> Piece:
            if len(request.tokens) == tokens and not request.finish_reason:  # Or another thread has done it.
                scheduler.advance()
            completion = request.completion() if request.finish_reason else None
            text = completion.text if completion else request.text.settled
            return Piece(text[characters:], request.tokens[tokens:], completion, request.spans(characters, len(text)))

        try:
            self._turns.take(lambda scheduler: scheduler.submit([request]))
            while not done:
                piece = self._turns.take(turn)
                characters, tokens, done = characters + len(piece.text), tokens + len(piece.token_ids), piece.completion
                if done:
                    self._warn_if_the_pool_ended([request], stacklevel=3)
                if piece.token_ids or done:
                    yield piece
        finally:
            self._turns.cancel([request])

    def _warn_if_the_pool_ended(self, requests: list[Request], stacklevel: int) -> None:
        if any(map(self._intake.was_cut_by_the_pool, requests)):
            message = f"An output ended early because it filled the cache. Raise cache_tokens ({self.cache_tokens})."
            warnings.warn(message, JaxspecWarning, stacklevel=stacklevel)


ENGINE_OPTIONS = tuple(name for name in inspect.signature(Engine).parameters if name not in ("model", "unknown"))


def generate(
    model: str | os.PathLike,
    prompt: Prompt | Sequence[Prompt],
    params: Params = None,
    *,
    audio: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Loads a model and generates, in one call. Keywords are those of `Engine` and of `SamplingParams`.

    To generate more than once, keep an `Engine`.
    """
    validation.known_names(options, ENGINE_OPTIONS + OPTION_NAMES)
    engine_options = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
    params_of_each(params, options, len(prompts.split_batch(prompt)[0]))  # A bad option should not wait for a download.
    return Engine(model, **engine_options).generate(prompt, params, audio=audio, progress=progress, **options)


def _results(groups: list[list[Request]]) -> list[Any]:
    """For each prompt, its completion or its list of them, with None for a sample that is not finished."""
    samples = [[request.completion() if request.finish_reason else None for request in group] for group in groups]
    return [group if len(group) > 1 else group[0] for group in samples]
