"""One sample of one prompt, as token ids."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxspec.config import PAGE_SIZE
from jaxspec.outputs.completion import FinishReason
from jaxspec.sampling_params import SamplingParams, sampler_mode

if TYPE_CHECKING:
    from jaxspec.audio.prompt_audio import PromptAudio
    from jaxspec.engine.message_parser import MessageParser
    from jaxspec.structured.constraint import Constraint


class RequestOutput(NamedTuple):
    """What one prompt chunk or one decode step gave one request."""

    token_ids: Sequence[int] = ()
    finish_reason: FinishReason | None = None
    error: str | None = None
    drafted: int = 0
    accepted: int = 0
    seconds: float = 0.0
    chunk_start: int | None = None  # This is None for a decode step.
    logprobs: Sequence[tuple[float, dict[int, float]]] = ()  # Each token has its own, and the likeliest tokens'.
    prompt_logprobs: Mapping[int, dict[int, float] | None] = {}  # The keys are positions.
    hidden_states: np.ndarray | None = None  # [positions, hidden], for the positions that the target ran and kept
    forced: Sequence[bool] = ()  # With a grammar, this says for each token whether it was the only one allowed.


@dataclasses.dataclass(eq=False)
class Request:
    """`outputs` is the record of its results. Everything else that changes can be rebuilt from that list."""

    prompt: list[int]
    params: SamplingParams
    max_length: int  # The prompt and the output together have at most this many tokens.
    seed: int = 0
    sample_index: int = 0
    eos_token_ids: tuple[int, ...] = ()
    audio: "PromptAudio | None" = None
    is_limited_by_cache: bool = False  # The KV cache's size, and not an option, set `max_length`.
    return_hidden_states: bool = False
    constraint: "Constraint | None" = None
    message_parser: "MessageParser | None" = None
    bad_words: Sequence[Sequence[int]] = ()  # These are the token ids of each spelling.
    # A request with a continuation scores those tokens and generates none. `prompt` ends with all but the last of them,
    # which need not run.
    continuation: Sequence[int] = ()
    later_continuations: int = 0  # This many requests follow it that score other continuations of the same tokens.

    def __post_init__(self) -> None:
        self.outputs: list[RequestOutput] = []
        self.sampler_mode = sampler_mode(self.params)
        self.device_errors = 0  # This many batches that held the request have failed.
        self.solo_steps = 0  # After such a failure, it runs alone until it has completed this many steps.
        self._page_hashes: list[bytes] = []

    @functools.cached_property
    def tokens(self) -> list[int]:
        """The prompt and then the output. Samples that are not yet submitted need no copy of their shared prompt."""
        return list(self.prompt)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[-1].finish_reason if self.outputs else None

    @property
    def scored_positions(self) -> range:
        """The positions whose logits must score the token after them.

        The whole prompt has been scored once there is an output token, so a preemption does not score it again.
        """
        if self.continuation:
            return range(len(self.prompt) - len(self.continuation), len(self.prompt))
        is_wanted = self.params.prompt_logprobs is not None and len(self.tokens) == len(self.prompt)
        return range(len(self.prompt) - 1 if is_wanted else 0)

    @property
    def may_share_a_chunk(self) -> bool:
        return not self.audio and not self.solo_steps

    def scored_in(self, span: range) -> range:
        scored = self.scored_positions
        return range(max(span.start, scored.start), min(span.stop, scored.stop))

    def token_after(self, position: int) -> int:
        """Returns the token that is scored at one of the `scored_positions`."""
        return self.prompt[position + 1] if position + 1 < len(self.prompt) else self.continuation[-1]

    def append(self, output: RequestOutput) -> None:
        self.outputs.append(output)
        self.tokens += output.token_ids

    def rebuild_tokens(self) -> None:
        """Repairs `tokens`, in case Ctrl-C came in the middle of `append`."""
        self.tokens = [*self.prompt, *(token for output in self.outputs for token in output.token_ids)]

    def release(self) -> None:
        """Drops the data that is no longer needed once the results are read, so that a long batch stays small."""
        self.audio, self.constraint, self.outputs, self.tokens, self._page_hashes = None, None, [], [], []

    def page_hash(self, index: int, lookahead: int) -> bytes:
        """Returns a digest of all that a page's contents depend on: the inputs up to `lookahead` past its end."""
        while len(self._page_hashes) <= index:
            start = len(self._page_hashes) * PAGE_SIZE
            end = start + PAGE_SIZE + lookahead
            inputs = np.array(self.tokens[start:end], np.int32).tobytes()
            clips = self.audio.digests(start, end) if self.audio else b""
            self._page_hashes.append(hashlib.sha256(b"".join([*self._page_hashes[-1:], inputs, clips])).digest())
        return self._page_hashes[index]
