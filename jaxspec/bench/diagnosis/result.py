"""A check's result, which can be read as fields, printed as a report or written as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from jaxspec.outputs.completion import Completion
from jaxspec.outputs.plots import Bars, Plottable, acceptance_bars

# Causes are looked for below this acceptance. A drafter whose feature layers are off by one can still reach 0.6.
POOR_ACCEPTANCE = 0.7
CauseName = Literal["chat template", "other target", "rope base", "feature layers", "first row", "context limit"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """The first token at which an output differs from plain decoding's."""

    prompt: int
    position: int
    depth: int | str
    # Plain decoding preferred its own token by this many logits, including sampling noise. This is None if one of the
    # two outputs ended here.
    margin: float | None
    is_near_tie: bool

    def __str__(self) -> str:
        how = "where only one of the two ends" if self.margin is None else f"by a margin of {self.margin:.1e}"
        verdict = "a near tie" if self.is_near_tie else "NOT a near tie"
        return f"Prompt {self.prompt} at depth {self.depth} differs from token {self.position}, {how}: {verdict}."


@dataclasses.dataclass(frozen=True)
class Agreement:
    """How closely the speculative outputs match plain decoding's."""

    outputs: int
    differences: list[Difference]
    logprob_error: float  # This is the largest logprob difference, over the tokens before any that differs.
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.logprob_error <= self.tolerance and all(one.is_near_tie for one in self.differences)

    def __str__(self) -> str:
        lines = [
            f"{self.outputs - len(self.differences)} of {self.outputs} outputs equal plain decoding's. "
            f"Logprobs differ by at most {self.logprob_error:.1e}, where rounding explains {self.tolerance:.0e}."
        ]
        lines += map(str, self.differences)
        return "\n".join(lines + ([] if self.holds else ["This is a fault in jaxspec. Please report it."]))


@dataclasses.dataclass(frozen=True)
class DepthFigures:
    """The cost and the gain of one depth."""

    depth: int | str
    step_cost: float  # This is a step's time, as a multiple of a plain step's.
    tokens_per_step: float
    speed_up: float
    break_even: float | None  # At this acceptance per position, the depth would be exactly as fast as plain decoding.

    @classmethod
    def of(cls, depth: int | str, outs: Sequence[Completion], plain: Sequence[Completion]) -> Self:
        def step_seconds(some: Sequence[Completion]) -> float:
            return sum(out.stats.decode_seconds for out in some) / sum(len(out.stats.tokens_by_step) for out in some)

        cost = step_seconds(outs) / step_seconds(plain)
        tokens = float(np.mean([count for out in outs for count in out.stats.tokens_by_step]))
        return cls(depth, cost, tokens, tokens / cost, None if isinstance(depth, str) else break_even(depth, cost))


def break_even(depth: int, step_cost: float) -> float | None:
    """Returns the acceptance per position that pays for a step's cost, or None if even a perfect drafter cannot."""
    rates = np.linspace(0, 1, 101)
    tokens = np.polyval(np.ones(depth + 1), rates)
    return float(np.interp(step_cost, tokens, rates)) if step_cost <= tokens[-1] else None


@dataclasses.dataclass(frozen=True)
class Cause:
    name: CauseName
    advice: str
    acceptance: float | None  # This is the acceptance of first drafts with the fix, or None if no fix helped.


@dataclasses.dataclass(frozen=True)
class Check(Plottable):
    """The result of `check`. `str` formats it as a report."""

    model: str
    drafter: str
    kernels: dict[str, str]
    agreement: Agreement
    acceptance: list[float]  # This has an entry for each draft position, over all steps at the greatest depth.
    depths: list[DepthFigures]
    causes: list[Cause]

    @property
    def best_depth(self) -> int:
        """Returns the fastest fixed depth, or 0 if none beats plain decoding."""
        speed_ups = {0: 1.0} | {one.depth: one.speed_up for one in self.depths if isinstance(one.depth, int)}
        return max(speed_ups, key=speed_ups.__getitem__)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self) | {"holds": self.agreement.holds, "best_depth": self.best_depth})

    def __str__(self) -> str:
        lines = [
            f"{self.model} with {self.drafter}",
            f"Kernels: {', '.join(f'{operation} {kernel}' for operation, kernel in self.kernels.items())}\n",
            f"{self.agreement}\n",
            f"Acceptance by position: {' '.join(f'{share:.2f}' for share in self.acceptance)}\n",
            "Depth  Step cost  Tokens per step  Speed-up  Break-even acceptance",
        ]
        for one in self.depths:
            needed = "" if one.depth == "auto" else "never" if one.break_even is None else f"{one.break_even:.2f}"
            row = f"{one.depth:<7}{one.step_cost:<11.2f}{one.tokens_per_step:<17.2f}{one.speed_up:<10.2f}{needed}"
            lines.append(row.rstrip())
        lines.append(f"\nThe best depth is {self.best_depth}" + ("." if self.best_depth else ": plain decoding."))
        for cause in self.causes:
            gain = "" if cause.acceptance is None else f" That raises acceptance to {cause.acceptance:.2f}."
            lines.append(f"Likely cause: {cause.advice}{gain}")
        if self.acceptance[0] < POOR_ACCEPTANCE and not self.causes:
            lines.append("No usual mistake explains this acceptance. `jaxspec train` fits a head to your prompts.")
        return "\n".join(lines)

    def _panels(self) -> list[Bars]:
        speed_ups = {str(one.depth): one.speed_up for one in self.depths}
        return [acceptance_bars(self.acceptance), Bars("Speed-up", "Depth", speed_ups)]
