"""Turns a prompt's continuations into requests, and their completions into scores."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, cast

from jaxspec.engine.input_processor import InputProcessor, read_options
from jaxspec.errors import JaxspecError, PromptError
from jaxspec.inputs import continuations, prompts
from jaxspec.inputs.chats import CHAT_OPTIONS, ChatOptions
from jaxspec.outputs.completion import Completion
from jaxspec.outputs.score import Score
from jaxspec.sampling_params import SamplingParams
from jaxspec.scheduler.request import Request
from jaxspec.utils import validation

# The likeliest token at each position decides `is_greedy`. A checkpoint's defaults are never filled in.
PARAMS = SamplingParams(prompt_logprobs=1)


class Scoring:
    """One call of `Engine.score`, with a request for each continuation. The prefix cache shares their prompt."""

    def __init__(self, input_processor: InputProcessor, prompt: Any, given: Any, /, audio: Any = None, **options: Any):
        validation.known_names(options, ("audio", *CHAT_OPTIONS))
        self._inputs = input_processor
        batch, self._is_batch = prompts.split_batch(prompt)
        clips = prompts.clips_per_prompt(audio, len(batch), self._is_batch)
        chat_options = read_options(None, options, len(batch))[1]
        each = continuations.as_list(given) if self._is_batch else [given]
        if len(each) != len(batch):
            raise PromptError(f"Each of the {len(batch)} prompts needs a list of continuations, but {len(each)} came.")
        self._groups: list[list[Request]] = []
        for index, one in enumerate(batch):
            with self._in_prompt(index):
                self._groups.append(self._make_requests(one, clips[index], chat_options, each[index]))
        self.requests = [request for group in self._groups for request in group]

    def results(self, completions: list[Completion | None]) -> Any:
        """Takes the completion of each of `requests`. Returns a list of scores, or for a batch, a list of those."""
        finished = dict(zip(self.requests, cast(list[Completion], completions), strict=True))
        scores: list[list[Score]] = [[] for _ in self._groups]
        for prompt_index, group in enumerate(self._groups):
            for index, request in enumerate(group):
                with self._in_prompt(prompt_index), _naming(f"Continuation {index}: "):
                    scores[prompt_index].append(_score(request, finished[request]))
        return scores if self._is_batch else scores[0]

    def _in_prompt(self, index: int) -> contextlib.AbstractContextManager[None]:
        return _naming(f"Prompt {index}: " if self._is_batch else "")

    def _make_requests(self, prompt: Any, clips: list[Any], options: ChatOptions, given: Any) -> list[Request]:
        loaded, sizes, listed = self._inputs.loaded, self._inputs.cache_config, continuations.as_list(given)
        tokens, audio = self._inputs.encode(prompt, clips, options)
        requests = []
        for index, one in enumerate(listed):
            with _naming(f"Continuation {index}: "):
                scored = continuations.encode(
                    one, tokens, loaded.tokenizer, loaded.target.vocab_size, loaded.placeholder, sizes.max_context
                )
                inputs = tokens + scored[:-1]
                for name, limit in ("max_context", sizes.max_context), ("cache_tokens", sizes.cache_tokens):
                    if len(inputs) > limit:
                        raise PromptError(
                            f"Its {len(scored)} tokens and the prompt's {len(tokens)} need {len(inputs)} positions, "
                            f"but {name} is {limit}. Shorten them, or raise {name}."
                        )
            later = len(listed) - 1 - index
            requests.append(
                Request(inputs, PARAMS, len(inputs), audio=audio, continuation=scored, later_continuations=later)
            )
        return requests


def _score(request: Request, completion: Completion) -> Score:
    if completion.error:
        raise JaxspecError(completion.error)
    token_ids = list(request.continuation)
    # Each entry has the token's own logprob, and the likeliest token's if that is another one.
    entries = cast(list[dict[int, float]], completion.prompt_logprobs)[1:]
    logprobs = [entry[token] for token, entry in zip(token_ids, entries, strict=True)]
    if any(map(math.isnan, logprobs)):
        raise JaxspecError('The model\'s logits held a NaN. Check its weights, or try dtype="float32".')
    return Score(sum(logprobs), logprobs, token_ids, all(len(entry) == 1 for entry in entries))


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    """Starts the message of an error with the input that caused it."""
    try:
        yield
    except JaxspecError as error:
        raise type(error)(f"{subject}{error}") from None
