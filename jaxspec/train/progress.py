"""What a run has done so far, and from that and its budget, what it does next."""

import dataclasses
import math
from typing import Any, NamedTuple

DATA_SHARE = 0.6  # Of a budget in minutes.
EPOCHS = 3  # How often a budget in steps uses each token, and how often a token is used before it is replaced.
FEWEST_TOKENS = 256  # They are gathered whatever the budget.


class Point(NamedTuple):
    """One measurement of a run."""

    step: int
    minutes: float
    tokens: int  # That the target had run by then.
    loss: float  # The mean since the last point.
    acceptance: list[float]  # By depth, on held-out text: how often all drafts so far are the target's likeliest token.


@dataclasses.dataclass
class Ledger:
    settings: dict[str, Any]  # What must stay the same when the run resumes.
    minutes: float | None = None  # The budget. With both, the first that runs out ends the run.
    steps: int | None = None
    step: int = 0
    tasks: int = 0  # Those that the target has run.
    exhausted: bool = False  # There are no more.
    held_out: int = 0  # Tokens, at the head of the features.
    written: int = 0  # Tokens after those, replaced ones included.
    seconds: float = 0.0
    gathering_seconds: float = 0.0
    training_seconds: float = 0.0
    curve: list[Point] = dataclasses.field(default_factory=list)

    @property
    def gathering_seconds_left(self) -> float:
        if self.minutes is None:
            return math.inf
        return max(min(DATA_SHARE * 60 * self.minutes - self.gathering_seconds, 60 * self.minutes - self.seconds), 0)

    def tokens_to_gather(self, group: int, capacity: int, step_tokens: int) -> int:
        """0 if a step comes next. Data comes first, as far as it fits, so that the steps see all of it mixed."""
        wanted = group if self.steps is None else self.steps * step_tokens // EPOCHS - self.written
        room = capacity - self.held_out + self.step * step_tokens // EPOCHS - self.written
        if self.exhausted:
            return 0
        if self.written < FEWEST_TOKENS:
            return min(max(wanted, 2 * FEWEST_TOKENS), group)
        return min(wanted, group) if self.gathering_seconds_left and 0 < min(wanted, group) <= room else 0

    @property
    def progress(self) -> float:
        """Of the training alone, from 0 to 1."""
        by_steps = self.step / self.steps if self.steps else 0.0
        if self.minutes is None or not self.step:
            return by_steps
        if (left := 60 * self.minutes - self.seconds) <= 0:
            return 1.0
        left -= 0 if self.exhausted else min(self.gathering_seconds_left, DATA_SHARE * left)
        return max(by_steps, self.training_seconds / (self.training_seconds + left))

    @property
    def spent(self) -> float:
        """The share of the whole budget."""
        shares = self.step / self.steps if self.steps else 0, self.seconds / 60 / self.minutes if self.minutes else 0
        return min(max(shares), 1)
