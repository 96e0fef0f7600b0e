"""What generation returns."""

import collections
import dataclasses
from typing import Literal

from jaxspec.outputs import notebook
from jaxspec.outputs.marks import Span
from jaxspec.outputs.plots import Bars, Plottable, acceptance_bars

FinishReason = Literal["stop", "length", "error"]


@dataclasses.dataclass
class Stats(Plottable):
    """How speculation went for one completion.

    Attributes:
        tokens_by_step: The tokens that each step returned. The first token comes from the prompt pass and is in none.
        drafted: For each draft position, the steps that verified a draft there.
        accepted: For each draft position, the steps that accepted every draft up to it.
        prompt_seconds: Time in the prompt pass, without compilation.
        decode_seconds: Wall time of the steps that it took part in, without compilation. In a stream, this
            includes the reader's pauses.
        reused_tokens: Leading prompt tokens that an earlier request had left in the cache.
    """

    tokens_by_step: list[int]
    drafted: list[int]
    accepted: list[int]
    prompt_seconds: float = 0.0
    decode_seconds: float = 0.0
    reused_tokens: int = 0

    @property
    def tokens_per_step(self) -> float:
        """The mean of `tokens_by_step`; 0 if there was no step."""
        return sum(self.tokens_by_step) / max(len(self.tokens_by_step), 1)

    @property
    def acceptance(self) -> list[float]:
        """`accepted` over `drafted`, by draft position; 0 where nothing was drafted."""
        return [accepted / max(drafted, 1) for accepted, drafted in zip(self.accepted, self.drafted, strict=True)]

    @property
    def tokens_per_second(self) -> float:
        """Decoding speed, without the prompt pass; 0 if there was no step."""
        return sum(self.tokens_by_step) / self.decode_seconds if self.decode_seconds else 0.0

    def __str__(self) -> str:
        speed = f"{self.tokens_per_second:.1f} tokens/s, {self.tokens_per_step:.2f} per step"
        return speed + (f", {self.acceptance[0]:.0%} of first drafts accepted" if any(self.drafted) else "")

    def _panels(self) -> list[Bars]:
        counts = collections.Counter(self.tokens_by_step)
        steps = {str(tokens): counts[tokens] for tokens in range(1, max(counts, default=1) + 1)}
        reached = self.acceptance[: sum(map(bool, self.drafted))]
        return [acceptance_bars(reached), Bars("Steps", "Tokens returned", steps, "%d")]


@dataclasses.dataclass(frozen=True)
class Completion:
    """One sample for one prompt. Logprobs are the target's log-softmax, before temperature, penalties and filters.

    Attributes:
        text: Without special tokens, a closing stop token or a stop string. Empty if the model has no tokenizer.
        token_ids: A closing EOS or stop token included.
        finish_reason: "stop", "length", or "error" if this request failed alone.
        logprobs: With `logprobs=k`, one per token.
        top_logprobs: With `logprobs=k`, the k likeliest ids and their logprobs for each token, best first.
        prompt_logprobs: With `prompt_logprobs=k`, a dict for each prompt token: its own id, then the k likeliest.
            The first token has None.
        stats: Acceptance and timing.
        error: Why it failed, such as a NaN in the logits.
        spans: For each token, its share of `text`, and its mark: "draft", "correction", "bonus" or "plain".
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

    def _repr_html_(self) -> str:
        return notebook.completion(self.spans, self.token_ids, self.logprobs, summary(self))


def summary(completion: Completion) -> str:
    ending = f"finish: {completion.finish_reason}" + (f". {completion.error}" if completion.error else "")
    return f"{len(completion.token_ids)} tokens, {completion.stats}, {ending}"


@dataclasses.dataclass(frozen=True)
class Piece:
    """What is new in a stream. Its `spans` join to its `text`. The last piece also carries the whole `completion`."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None
    spans: list[Span] = dataclasses.field(default_factory=list, repr=False)
