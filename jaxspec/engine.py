"""The public entry points."""

import dataclasses
import inspect
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxspec import checks, prompts
from jaxspec.cache import PAGE_SIZE, Layout
from jaxspec.completion import Piece
from jaxspec.drafters.base import Drafter
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import JaxspecWarning, OptionError, PromptError
from jaxspec.loading import Loader, open_model
from jaxspec.memory import free_bytes, plan_layout
from jaxspec.ops.kernels import OPERATIONS, choose_kernels
from jaxspec.params import OPTION_NAMES, SamplingParams
from jaxspec.prompt_audio import PromptAudio
from jaxspec.prompts import Prompt
from jaxspec.request import Request
from jaxspec.runner import Runner
from jaxspec.scheduler import Scheduler
from jaxspec.step import Models

Params = SamplingParams | Sequence[SamplingParams] | None
USUAL_DEPTH, MAX_DEPTH = 4, 64


class Engine:
    """A target and its drafter, loaded once. Each program compiles on its first use.

    Args:
        model: A hub id or a Hugging Face folder.
        draft: None for plain decoding; "mtp" for the head inside the checkpoint; "ngram"; a `Drafter`; or the hub id or
            folder of a DFlash or EAGLE-3 draft, a Gemma 4 assistant or a smaller model with the same tokenizer.
            "auto" is "mtp" if there is a head, and else "ngram".
        depth: Draft tokens per step. By default 4, or as many as a smaller DFlash block holds.
        dtype: Of the weights: "auto" keeps them as stored; "float32"; "bfloat16". A CPU computes in float32 anyway.
        max_context: The most tokens in a prompt and its output together. By default, the model's limit.
        max_batch: The most requests that run at once. Further ones wait.
        cache_tokens: Positions in the page pool. By default max_batch x max_context, within a share of free memory.
        chunk_tokens: Prompt tokens per forward pass. By default 128 on a CPU and 512 elsewhere.
        kernels: "auto" is the fastest that runs. "xla", "cpu", "pallas" and "pallas-interpret" run or raise.
        revision: The model's branch, tag or commit on the hub.

    Attributes:
        tokenizer: The model's transformers tokenizer, or None if it has no tokenizer files.
        audio_token, audio_token_id: The locator that marks a clip's place in a prompt, or None for a text model.
        kernels: For each hot operation, the implementation in use.
        depth, max_context, max_batch, cache_tokens: The values in effect.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        draft: str | os.PathLike | Drafter | None = "auto",
        *,
        depth: int | None = None,
        dtype: str = "auto",
        max_context: int | None = None,
        max_batch: int = 8,
        cache_tokens: int | None = None,
        chunk_tokens: int | None = None,
        kernels: str = "auto",
        revision: str | None = None,
        **unknown: Any,
    ):
        checks.known_names(unknown, ENGINE_OPTIONS)
        device = jax.devices()[0]
        if depth is not None:
            depth = checks.integer("depth", depth, 0, MAX_DEPTH)
        self.max_batch = checks.integer("max_batch", max_batch, 1)
        if chunk_tokens is None:
            chunk_tokens = 128 if device.platform == "cpu" else 512
        chunk_tokens = checks.integer("chunk_tokens", chunk_tokens, 1)
        if cache_tokens is not None:
            cache_tokens = checks.integer("cache_tokens", cache_tokens, 1)
        if max_context is not None:
            max_context = checks.integer("max_context", max_context, 2)
        chosen = choose_kernels(kernels, device)
        self.kernels = dict(zip(OPERATIONS, chosen.names, strict=True))
        loader = Loader(dtype, chosen, device.platform)

        checkpoint = open_model(model, revision)
        self.tokenizer, self._defaults = checkpoint.tokenizer, checkpoint.generation_defaults
        self.max_context = max_context or checkpoint.max_context
        if self.max_context > checkpoint.max_context:
            raise OptionError(f"max_context is {max_context}, but the model's limit is {checkpoint.max_context}.")
        drafter = loader.drafter(draft, checkpoint)  # First, so that its faults do not wait for the target's weights.
        self.depth = 0 if draft is None else _depth(depth, drafter)
        self._locator, self._audio_encoder = checkpoint.locator, loader.audio_encoder(checkpoint)
        self.audio_token = self._locator.tag if self._locator else None
        self.audio_token_id = self._locator.token_id if self._locator else None
        models = Models(loader.model(checkpoint), drafter if self.depth else NoDrafter())
        self._vocab_size = models.target.vocab_size
        chunk_tokens = min(chunk_tokens, self.max_context)
        layout = Layout(0, self.max_batch, self.max_context, longest_write=max(chunk_tokens, self.depth + 1))
        layout = plan_layout(models, layout, cache_tokens, free_bytes(device))
        self.cache_tokens = layout.pages * PAGE_SIZE
        self._scheduler = Scheduler(Runner(models, layout), self.depth, chunk_tokens)
        self._lock = threading.RLock()

    def generate(
        self, prompt: Prompt | Sequence[Prompt], params: Params = None, *, audio: Any = None, **options: Any
    ) -> Any:
        """A `Completion` for a prompt, or a list of them, in order, for a list of prompts.

        A prompt is a string, a list of chat messages or a list of token ids. `params` is one `SamplingParams` or one
        for each prompt; keywords override its fields. With n > 1, a list of completions stands in for each one.

        For a speech model, `audio` is a list with a clip for each `audio_token` in the prompt; for a batch, a list of
        those. A clip is a file, 16 kHz samples or (samples, rate). Messages may hold their clips instead.
        """
        batch, is_batch = prompts.split_batch(prompt)
        groups = []
        clips_of_each = prompts.clips_of_each(audio, len(batch), is_batch)
        each = zip(batch, clips_of_each, _each(params, options, len(batch)), strict=True)
        for index, (one_prompt, clips, one_params) in enumerate(each):
            try:
                groups.append(self._requests(one_prompt, clips, one_params))
            except (PromptError, OptionError) as error:
                raise type(error)(f"Prompt {index}: {error}" if is_batch else str(error)) from None
        for _ in self._run([request for group in groups for request in group]):
            pass
        samples = [[request.completion() for request in group] for group in groups]
        results = [group if len(group) > 1 else group[0] for group in samples]
        return results if is_batch else results[0]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, *, audio: Any = None, **options: Any
    ) -> Iterator[Piece]:
        """Yields what each step adds to one sample of one prompt. The pieces join to `generate`'s result."""
        if prompts.split_batch(prompt)[1]:
            raise PromptError("stream takes one prompt. Pass a list of prompts to generate.")
        request, *others = self._requests(
            prompt, prompts.clips_of_each(audio, 1, False)[0], _each(params, options, 1)[0]
        )
        if others:
            raise OptionError("stream gives one sample. Pass n > 1 to generate.")
        return self._pieces(request)

    def _pieces(self, request: Request) -> Iterator[Piece]:
        characters, tokens = 0, request.prompt_length
        for _ in self._run([request]):
            with self._lock:
                done = request.completion() if request.finish_reason else None
                piece = Piece((done.text if done else request.text.settled)[characters:], request.tokens[tokens:], done)
            characters, tokens = characters + len(piece.text), tokens + len(piece.token_ids)
            if piece.token_ids or done:
                yield piece
            if done:
                return

    def _run(self, requests: list[Request]) -> Iterator[None]:
        """Yields after each turn of the scheduler. However it ends, the requests give up their pages."""
        try:
            with self._lock:
                self._scheduler.submit(requests)
            for request in requests:
                finished = False
                while not finished:
                    with self._lock:
                        if not request.finish_reason:
                            self._scheduler.advance()
                        finished = request.finish_reason is not None
                    if finished:
                        self._warn_if_the_pool_ended(request)
                    yield
        finally:
            with self._lock:
                self._scheduler.cancel(requests)

    def _warn_if_the_pool_ended(self, request: Request) -> None:
        allowed = self._allowed_length(request.prompt_length, request.params.max_tokens)
        if request.finish_reason == "length" and len(request.tokens) < allowed:
            message = f"An output ended early because it filled the cache. Raise cache_tokens ({self.cache_tokens})."
            warnings.warn(message, JaxspecWarning, stacklevel=4)

    def _requests(self, prompt: Any, clips: list[Any], given: SamplingParams) -> list[Request]:
        params = self._defaults.apply(given)
        tokens, clips = prompts.encode(prompt, clips, self.tokenizer, self._vocab_size, self._locator)
        self._check_against_model(params)
        audio = None
        if self._locator and self._audio_encoder and (clips or self._locator.token_id in tokens):
            audio = PromptAudio(tokens, clips, self._locator, self._audio_encoder)
            tokens = audio.tokens
        shared = {"eos_token_ids": self._defaults.eos_token_ids, "tokenizer": self.tokenizer, "depth": self.depth}
        max_length = self._max_length(len(tokens), params.max_tokens, given.max_tokens is not None)
        return [
            Request(tokens, params, sample_index=i, max_length=max_length, audio=audio, **shared)
            for i in range(params.n)
        ]

    def _check_against_model(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "logit_bias"):
            for token in getattr(params, name) or ():
                checks.integer(f"Each id in {name}", token, 0, self._vocab_size - 1)
        for name in ("logprobs", "prompt_logprobs"):
            checks.integer(name, getattr(params, name) or 0, 0, self._vocab_size)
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


ENGINE_OPTIONS = tuple(name for name in inspect.signature(Engine).parameters if name not in ("model", "unknown"))


def generate(
    model: str | os.PathLike,
    prompt: Prompt | Sequence[Prompt],
    params: Params = None,
    *,
    audio: Any = None,
    **options: Any,
) -> Any:
    """Loads a model and generates, in one call. Keywords are those of `Engine` and of `SamplingParams`.

    To generate more than once, keep an `Engine`.
    """
    checks.known_names(options, ENGINE_OPTIONS + OPTION_NAMES)
    engine_options = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
    _each(params, options, len(prompts.split_batch(prompt)[0]))  # A bad option should not wait for a download.
    return Engine(model, **engine_options).generate(prompt, params, audio=audio, **options)


def _depth(asked: int | None, drafter: Drafter) -> int:
    most = drafter.max_depth or MAX_DEPTH
    if asked is not None and asked > most:
        raise OptionError(f"depth is {asked}, but this drafter's block holds at most {most} drafts. Lower depth.")
    return min(USUAL_DEPTH, most) if asked is None else asked


def _each(params: Params, options: dict[str, Any], count: int) -> list[SamplingParams]:
    """The sampling options of each of `count` prompts."""
    checks.known_names(options, OPTION_NAMES)
    params = SamplingParams() if params is None else params
    each: Sequence[Any] = params if isinstance(params, list | tuple) else [params] * count
    if not all(isinstance(one, SamplingParams) for one in each):
        raise OptionError(f"params must be a SamplingParams or a list of them, not {params!r}.")
    if len(each) != count:
        raise OptionError(f"There are {count} prompts and {len(each)} SamplingParams. Give one, or one for each.")
    return [dataclasses.replace(one, **options) for one in each]
