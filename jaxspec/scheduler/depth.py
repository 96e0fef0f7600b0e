"""Chooses each step's depth: the one with the most tokens per second, by running estimates of acceptance and cost."""

import collections
import itertools
import statistics
from collections.abc import Sequence

import numpy as np

from jaxspec.config import MAX_DEPTH
from jaxspec.errors import OptionError
from jaxspec.scheduler.buckets import BatchShape

CANDIDATE_DEPTHS, USUAL_DEPTH = (0, 1, 2, 4, 7), 4
PRIOR_ACCEPTANCE = 0.75
# A position's acceptance counts decay over ACTIVE_WINDOW steps while it is drafted, and over IDLE_WINDOW otherwise.
ACTIVE_WINDOW, IDLE_WINDOW = 32, 128
RETRY_STEPS = 2000  # A depth that seems x% slower is tried again after x% of this many steps.
SAMPLES = 5  # A step time is the median of this many, because any one step may stall.
# A drafter that is skipped at depth 0 must later run those tokens. Where that costs more than CATCH_UP_SHARE of each
# skipped step, drafting must repay the excess within CATCH_UP_STEPS steps.
CATCH_UP_SHARE, CATCH_UP_STEPS = 0.04, 8
# Until they are measured, a plain step takes GUESSED_SECONDS, and each draft adds GUESSED_DRAFT_COST of a pass.
GUESSED_SECONDS, GUESSED_DRAFT_COST = 1e-3, 0.08
GUESSED_PADDING_COST = 0.01  # A step that runs in a deeper program loses this share of its time to each unused draft.


def candidate_depths(depth: int | str, max_depth: int | None, *, may_vary: bool = True) -> tuple[int, ...]:
    """Returns the depths that steps may have, in rising order. `max_depth` is the drafter's limit."""
    most = MAX_DEPTH if max_depth is None else min(max_depth, MAX_DEPTH)
    if most == 0:
        return (0,)
    if isinstance(depth, int):
        if depth > most:
            raise OptionError(f"depth is {depth}, but this drafter's block holds at most {most} drafts. Lower depth.")
        return (depth,)
    if not may_vary:
        return (min(USUAL_DEPTH, most),)
    return (*(one for one in CANDIDATE_DEPTHS if one < most), most) if max_depth else CANDIDATE_DEPTHS


class AcceptanceEstimator:
    """Estimates, for each draft position, the chance that a row gets past it once it has reached it.

    Old counts decay towards the prior rate, so an unused drafter is eventually retried.
    """

    def __init__(self, deepest: int, prior: float):
        self._tried, self._hits, self._prior = np.zeros(deepest), np.zeros(deepest), prior

    def record(self, depth: int, passed: np.ndarray) -> None:
        """Takes how many of `depth` positions each row [rows] got past."""
        positions = np.arange(len(self._tried))
        tried = (positions < np.minimum(depth, passed + 1)[:, None]).sum(axis=0)
        kept = 1 - 1 / np.where(tried, ACTIVE_WINDOW, IDLE_WINDOW)
        self._tried = kept * self._tried + tried
        self._hits = kept * self._hits + (positions < passed[:, None]).sum(axis=0)

    def expected(self, worth: np.ndarray | float = 1) -> np.ndarray:
        """Returns, for each depth [deepest + 1], the mean sum of `worth` [deepest] over the positions passed.

        Few steps reach a late position, so the rate of the position before it serves as its prior.
        """
        rates = [self._prior]
        for position, (hits, tried) in enumerate(zip(self._hits.tolist(), self._tried.tolist(), strict=True)):
            weight = 4 if position else 1
            rates.append((hits + weight * rates[-1]) / (tried + weight))
        return np.cumsum([0, *np.cumprod(rates[1:]) * worth])


class CostModel:
    """Estimates how long a step of one batch shape takes at each candidate depth, when every draft is made.

    Context length and machine load scale all these times together. So the first steps after a change of depth measure
    that depth, and later steps measure a scale that all depths share.
    """

    def __init__(self, depths: np.ndarray, passes: np.ndarray):
        """`passes` [depths] guesses the target's time at each depth, as a multiple of a pass over one token."""
        self._depths, self._with_drafts = depths, 1 + GUESSED_DRAFT_COST * depths
        self._guesses = GUESSED_SECONDS * passes * self._with_drafts
        self._scales, self._latest, self._streak = collections.deque([1.0] * SAMPLES, SAMPLES), -1, 0
        self._samples: dict[int, collections.deque[float]] = {}  # The keys are indices into `depths`.

    def record(self, drafts: float, seconds: float) -> None:
        """Takes a step's mean count of drafts. If that lies between two depths, its time is scaled to the higher."""
        if self._depths[index := int(self._depths.searchsorted(drafts))] > drafts:
            known = self.seconds()
            seconds *= known[index] / np.interp(drafts, self._depths, known)
        self._latest, self._streak = index, self._streak + 1 if index == self._latest else 1
        if self._streak <= SAMPLES:
            samples = self._samples.setdefault(index, collections.deque(maxlen=SAMPLES))
            samples.append(seconds / statistics.median_low(self._scales))
        else:
            self._scales.append(seconds / statistics.median_low(self._samples[index]))

    def seconds(self) -> np.ndarray:
        """Returns the times [depths]. An unmeasured depth's guess is corrected by its measured neighbours' errors."""
        if not (measured := sorted(self._samples)):
            return self._guesses
        errors = [statistics.median_low(self._samples[index]) / self._guesses[index] for index in measured]
        seconds = self._guesses * np.interp(np.arange(len(self._guesses)), measured, errors)
        if (top := measured[-1]) + 1 < len(seconds):  # Assume that the next depth verifies for free, so it is tried.
            seconds[top + 1] = seconds[top] * self._with_drafts[top + 1] / self._with_drafts[top]
        return seconds * statistics.median_low(self._scales)


class ShapeHistory:
    """What is known about the steps of one batch shape. Each array has an entry for each candidate depth."""

    def __init__(self, costs: CostModel, depths: int):
        self.costs, self.is_compiled = costs, np.zeros(depths, bool)
        self.ages = np.zeros(depths)  # This counts the steps since each depth last ran.
        self.missed_seconds = np.zeros(depths)  # Each depth would have saved this much by now, had it been compiled.


class DepthController:
    """Chooses among the candidate depths. The output tokens do not depend on its choice."""

    def __init__(
        self, candidates: Sequence[int], platform: str = "cpu", *, padding_is_free: bool = True, may_pad: bool = False
    ):
        """`may_pad` says that a step may run in the program of a greater depth."""
        self.candidates, self.deepest, self._padding_is_free = tuple(candidates), candidates[-1], padding_is_free
        self._free_tokens = 5 if platform == "cpu" else 128  # A pass with more tokens is bound by compute.
        self._may_pad = may_pad
        self._catch_up_is_compiled, self._missed_without_catch_up = False, 0.0
        self.ignores_compile_time = False  # This is set after a warm-up, and by benchmarks.
        self._accepted = AcceptanceEstimator(self.deepest, PRIOR_ACCEPTANCE)
        self._drafted = AcceptanceEstimator(self.deepest, 1)  # This estimates where a drafter stops early.
        self._histories: dict[BatchShape, ShapeHistory] = {}

    def choose(self, shape: BatchShape, compile_seconds: float, backlog: int) -> int:
        """Returns the next step's depth. The drafter would first have to run `backlog` skipped tokens.

        A further program is compiled only once doing without it has cost as long as compiling takes.
        """
        if len(self.candidates) == 1:
            return self.deepest
        history, depths = self._history(shape), [*self.candidates]
        full = history.costs.seconds()
        added = np.diff(np.interp(np.arange(self.deepest + 1), depths, full))  # Each draft position adds this time.
        seconds = full[0] + self._drafted.expected(added)[depths]
        if backlog:
            each_draft = ((full[1:] - full[0]) / depths[1:]).min()
            each_step = each_draft * min(shape.rows / self._free_tokens, 1)  # Catching up a step takes at most this.
            excess = max(each_step - CATCH_UP_SHARE * seconds[0], 0) * backlog / shape.rows
            seconds = seconds + np.sign(depths) * excess / CATCH_UP_STEPS
        speeds = (1 + self._accepted.expected()[depths]) / seconds * (1 + history.ages / RETRY_STEPS)
        if self.ignores_compile_time:
            compile_seconds = 0
        if backlog and not self._catch_up_is_compiled:  # Catching up needs a program of its own.
            self._missed_without_catch_up += seconds[0] * (1 - speeds[0] / speeds.max())
            if self._missed_without_catch_up < compile_seconds:
                speeds[1:] = 0
        depth = self._fastest_worth_compiling(shape, speeds, seconds, compile_seconds)
        self._catch_up_is_compiled |= bool(backlog and depth)
        return depth

    def program_for(self, shape: BatchShape, depth: int) -> int:
        """Returns the depth of the program that runs a step of this depth. That is the nearest that is compiled."""
        if not self._may_pad:
            return depth
        compiled = itertools.compress(self.candidates, self._history(shape).is_compiled)
        return next((one for one in compiled if one >= depth), depth)

    def record(self, shape: BatchShape, depth: int, counts: Sequence[tuple[int, int]], seconds: float | None) -> None:
        """Takes each live row's drafted and accepted counts, and the step's time unless that includes other work."""
        if len(self.candidates) == 1:
            return
        history, (drafted, accepted) = self._history(shape), np.array(counts, int).reshape(-1, 2).T
        if not self._padding_is_free:  # A missing draft then costs as much as a wrong one.
            drafted = np.full_like(drafted, depth)
        self._accepted.record(depth, accepted[drafted > 0])
        self._drafted.record(depth, drafted[drafted > 0])
        history.ages += 1
        # A step with no draft to verify, which n-grams often give, says nothing about the cost of its depth.
        if not depth or drafted.any():
            history.ages[self.candidates.index(depth)] = 0
            if seconds and len(drafted):
                history.costs.record(drafted.mean(), seconds)

    def _fastest_worth_compiling(
        self, shape: BatchShape, speeds: np.ndarray, seconds: np.ndarray, compile_seconds: float
    ) -> int:
        """Takes each candidate's speed and step time. Returns the best, or the best that needs no new program."""
        history, best = self._history(shape), int(speeds.argmax())
        padding = np.array([self.program_for(shape, depth) - depth for depth in self.candidates])
        can_run = history.is_compiled | (padding > 0)
        ready = int(np.where(can_run, speeds, 0).argmax())
        share_kept = speeds[ready] / speeds[best] / (1 + GUESSED_PADDING_COST * padding[ready])
        history.missed_seconds[best] += seconds[ready] * (1 - share_kept)
        if not can_run[ready] or history.missed_seconds[best] >= compile_seconds:
            history.is_compiled[best] = True
        return self.candidates[best if history.is_compiled[best] else ready]

    def _history(self, shape: BatchShape) -> ShapeHistory:
        if shape not in self._histories:
            depths = np.array(self.candidates)
            passes = np.maximum(shape.rows * (depths + 1) / self._free_tokens, 1)
            self._histories[shape] = ShapeHistory(CostModel(depths, passes), len(depths))
        return self._histories[shape]
