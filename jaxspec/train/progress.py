"""Tracks a run's progress, and divides its budget between collecting data and training."""

import dataclasses
import math
from typing import Any, NamedTuple

DATA_SHARE = 0.6  # Data collection gets this share of a budget in minutes.
# A budget in steps collects enough data for this many epochs. With any budget, stored tokens are replaced only after
# they have been used about this many times.
EPOCHS = 3
MIN_TOKENS = 256  # This many tokens are collected however small the budget is.


class Point(NamedTuple):
    """One evaluation of the head during a run."""

    step: int
    minutes: float
    tokens: int  # The target had produced this many tokens of data by then.
    loss: float  # This is the mean since the previous evaluation.
    # For each depth, this is how often all drafts up to it equal the target's greedy tokens on held-out text.
    acceptance: list[float]


@dataclasses.dataclass
class TrainProgress:
    """A run's budget and counters. Checkpoints store them under these field names, so the names must not change."""

    settings: dict[str, Any]  # These options must stay the same when the run resumes.
    minutes: float | None = None  # This and `steps` are the budget. The run ends when either is used up.
    steps: int | None = None
    step: int = 0
    tasks: int = 0  # The target has run this many tasks.
    exhausted: bool = False  # This is set once the data has run out.
    held_out: int = 0  # This many tokens at the start of the feature file are held out.
    written: int = 0  # This counts the training tokens written to the file, including those since overwritten.
    seconds: float = 0.0
    gathering_seconds: float = 0.0  # This is the time spent on collecting data.
    training_seconds: float = 0.0
    curve: list[Point] = dataclasses.field(default_factory=list)

    @property
    def collection_seconds_left(self) -> float:
        if self.minutes is None:
            return math.inf
        return max(min(DATA_SHARE * 60 * self.minutes - self.gathering_seconds, 60 * self.minutes - self.seconds), 0)

    def tokens_to_collect(self, limit: int, capacity: int, step_tokens: int) -> int:
        """Returns how many tokens to collect now, up to `limit`, or 0 if a training step comes next.

        Data is collected first, as far as it fits in the feature file, so that the steps see all of it shuffled.
        """
        wanted = limit if self.steps is None else self.steps * step_tokens // EPOCHS - self.written
        room = capacity - self.held_out + self.step * step_tokens // EPOCHS - self.written
        if self.exhausted:
            return 0
        if self.written < MIN_TOKENS:
            return min(max(wanted, 2 * MIN_TOKENS), limit)
        return min(wanted, limit) if self.collection_seconds_left and 0 < min(wanted, limit) <= room else 0

    @property
    def training_fraction(self) -> float:
        """Returns how much of the training is done, from 0 to 1. Time spent on collecting data does not count."""
        by_steps = self.step / self.steps if self.steps else 0.0
        if self.minutes is None or not self.step:
            return by_steps
        if (left := 60 * self.minutes - self.seconds) <= 0:
            return 1.0
        left -= 0 if self.exhausted else min(self.collection_seconds_left, DATA_SHARE * left)
        return max(by_steps, self.training_seconds / (self.training_seconds + left))

    @property
    def budget_fraction(self) -> float:
        """Returns how much of the whole budget is used, from 0 to 1."""
        shares = self.step / self.steps if self.steps else 0, self.seconds / 60 / self.minutes if self.minutes else 0
        return min(max(shares), 1)
