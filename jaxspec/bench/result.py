"""A benchmark's result, which can be read as fields, printed as a table or written as JSON."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxspec.outputs.completion import Completion
from jaxspec.outputs.plots import Bars, Plottable, acceptance_bars


class Round(NamedTuple):
    """One timed run of one engine on one batch."""

    completions: list[Completion]
    prompt_tokens: int
    seconds: float  # This excludes compilation.


@dataclasses.dataclass(frozen=True)
class Figures:
    """One engine's measurements. None of the times includes compilation."""

    tokens_per_second: float  # This is the decode throughput of the whole batch, without prefill.
    first_token_seconds: float  # This is the mean prefill time, without any wait for the batch's other prompts.
    prompt_tokens_per_second: float
    tokens_per_step: float
    acceptance: list[float]  # This has an entry for each draft position that any step reached.

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> Self:
        stats = [completion.stats for one in rounds for completion in one.completions]
        counts = [count for one in stats for count in one.tokens_by_step]
        prompt_seconds = sum(one.prompt_seconds for one in stats)
        accepted, drafted = np.sum([[one.accepted, one.drafted] for one in stats], axis=0)
        return cls(
            tokens_per_second=sum(counts) / (sum(one.seconds for one in rounds) - prompt_seconds),
            first_token_seconds=prompt_seconds / len(stats),
            prompt_tokens_per_second=sum(one.prompt_tokens for one in rounds) / prompt_seconds,
            tokens_per_step=sum(counts) / len(counts),
            acceptance=(accepted[drafted > 0] / drafted[drafted > 0]).tolist(),
        )


ROWS: dict[str, Callable[[Figures], str]] = {
    "Decode, tokens/s": lambda figures: f"{figures.tokens_per_second:.1f}",
    "Time to first token, ms": lambda figures: f"{1e3 * figures.first_token_seconds:.0f}",
    "Prompt, tokens/s": lambda figures: f"{figures.prompt_tokens_per_second:.0f}",
    "Tokens per step": lambda figures: f"{figures.tokens_per_step:.2f}",
    "Acceptance by position": lambda figures: " ".join(f"{share:.2f}" for share in figures.acceptance),
}


@dataclasses.dataclass(frozen=True)
class Benchmark(Plottable):
    """The result of `benchmark`. `str` formats it as a table."""

    model: str
    drafter: str
    depth: int | str
    batch: int
    device: str
    kernels: dict[str, str]
    prompts: int
    equal_outputs: int  # Both engines gave the same tokens for this many prompts.
    plain: Figures
    speculative: Figures
    speed_up: float
    bandwidth: float  # This is the device's memory bandwidth in bytes per second, measured before each batch.
    bandwidth_share: float | None  # Plain decoding used this share of it. This is None unless the batch size is 1.

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def __str__(self) -> str:
        rows = [("", "Plain", "Speculative")]
        rows += [(name, show(self.plain), show(self.speculative)) for name, show in ROWS.items()]
        share = "" if self.bandwidth_share is None else f", and plain decoding uses {self.bandwidth_share:.0%} of that"
        return "\n".join(
            [
                f"{self.model} with {self.drafter}, depth {self.depth}, batch {self.batch}",
                f"On {self.device}, with {self.kernels['paged_attention']} kernels\n",
                *(f"{name:<25}{plain:<9}{speculative}".rstrip() for name, plain, speculative in rows),
                f"\nSpeed-up: {self.speed_up:.2f}. The tokens are equal for {self.equal_outputs} of {self.prompts}.",
                f"Memory reads at {self.bandwidth / 1e9:.1f} GB/s{share}.",
            ]
        )

    def _panels(self) -> list[Bars]:
        speeds = {"Plain": self.plain.tokens_per_second, "Speculative": self.speculative.tokens_per_second}
        return [Bars("Decode, tokens/s", "", speeds, "%.1f"), acceptance_bars(self.speculative.acceptance)]
