"""The results that generation returns."""

import collections
import dataclasses
from typing import Any, Literal

from jaxspec.outputs import notebook
from jaxspec.outputs.marks import Span
from jaxspec.outputs.plots import Bars, Plottable, acceptance_bars

FinishReason = Literal["stop", "length", "error"]


@dataclasses.dataclass
class Stats(Plottable):
    """Draft acceptance and timing for one completion.

    Attributes:
        tokens_by_step: The number of tokens that each decode step returned. The first output token comes from
            prefill, and is not counted.
        drafted: For each draft position, the number of steps that verified a draft there.
        accepted: For each draft position, the number of steps that accepted every draft up to and including it.
        prompt_seconds: The time spent in prefill, without compilation. Prompts that share a chunk share its time.
        decode_seconds: The wall time of the decode steps that this request took part in, without compilation. In
            a stream, this includes the time that the caller spends between pieces.
        reused_tokens: The number of prompt tokens that were found in the prefix cache.
    """

    tokens_by_step: list[int]
    drafted: list[int]
    accepted: list[int]
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    reused_tokens: int = 0

    @property
    def tokens_per_step(self) -> float:
        """Returns the mean of `tokens_by_step`, or 0 if there was no step."""
        return sum(self.tokens_by_step) / max(len(self.tokens_by_step), 1)

    @property
    def acceptance(self) -> list[float]:
        """Returns `accepted` divided by `drafted` for each draft position, or 0 where nothing was drafted."""
        return [accepted / max(drafted, 1) for accepted, drafted in zip(self.accepted, self.drafted, strict=True)]

    @property
    def tokens_per_second(self) -> float:
        """Returns the decoding speed, without prefill, or 0 if there was no step."""
        return sum(self.tokens_by_step) / self.decode_seconds if self.decode_seconds else 0.0

    def __str__(self) -> str:
        speed = f"{self.tokens_per_second:.1f} tokens/s, {self.tokens_per_step:.2f} per step"
        return speed + (f", {self.acceptance[0]:.0%} of first drafts accepted" if any(self.drafted) else "")

    def _panels(self) -> list[Bars]:
        counts = collections.Counter(self.tokens_by_step)
        steps = {str(tokens): counts[tokens] for tokens in range(1, max(counts, default=1) + 1)}
        acceptance = self.acceptance[: sum(map(bool, self.drafted))]
        return [acceptance_bars(acceptance), Bars("Steps", "Tokens returned", steps, "%d")]


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample for one prompt. Logprobs are the target's log-softmax, before temperature, penalties and filters.

    Attributes:
        text: The decoded output, by default without special tokens, a final stop token or a stop string. It is empty
            if the model has no tokenizer.
        token_ids: The generated tokens, including a final EOS or stop token.
        finish_reason: "stop", "length", or "error" if this request failed while the others could continue.
        logprobs: With `logprobs=k`, the logprob of each generated token.
        top_logprobs: With `logprobs=k`, the k likeliest ids and their logprobs for each token, best first.
        prompt_logprobs: With `prompt_logprobs=k`, a dict for each prompt token: its own id and logprob, then those of
            the k likeliest tokens. The entry is None for the first token and for audio positions.
        stats: Draft acceptance and timing.
        error: Why the request failed, such as a NaN in the logits.
        spans: For each token, its part of `text` and how it was produced: "draft", "correction", "bonus", "plain" or,
            if a grammar allowed no other token, "forced".
        prompt_token_ids: The prompt as the model read it.
        message: The output as a chat message: a dict with "role", "content", "reasoning_content" and "tool_calls". The
            last two are None unless a response template finds them. It is None if the model has no tokenizer.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    prompt_logprobs: list[dict[int, float] | None] | None
    stats: Stats
    error: str | None = None
    spans: list[Span] = dataclasses.field(default_factory=list, repr=False)
    # These defaults are class attributes, so a completion that was pickled without the fields still has them.
    prompt_token_ids: list[int] | None = dataclasses.field(default=None, repr=False)
    message: dict[str, Any] | None = dataclasses.field(default=None, repr=False)

    def _repr_html_(self) -> str:
        return notebook.completion(self.spans, self.token_ids, self.logprobs, summary(self))


def summary(completion: Completion) -> str:
    ending = f"finish: {completion.finish_reason}" + (f". {completion.error}" if completion.error else "")
    return f"{len(completion.token_ids)} tokens, {completion.stats}, {ending}"


@dataclasses.dataclass(frozen=True)
class Piece:
    """The new output in a stream. Its `spans` join to form its `text`. Only the last piece has a `completion`.

    With `logprobs=k`, `logprobs` and `top_logprobs` have an entry for each of `token_ids`.
    """

    text: str
    token_ids: list[int]
    completion: Completion | None = None
    spans: list[Span] = dataclasses.field(default_factory=list, repr=False)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
