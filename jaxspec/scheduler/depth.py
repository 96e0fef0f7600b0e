"""Chooses each step's depth: the one that gives the most tokens a second, by running estimates of both."""

import collections
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxspec.drafters.base import Drafter
from jaxspec.drafters.none import NoDrafter
from jaxspec.errors import OptionError
from jaxspec.sampling.sampler import SamplerMode
from jaxspec.utils import validation

CANDIDATE_DEPTHS, USUAL_DEPTH, MAX_DEPTH = (0, 1, 2, 4, 7), 4, 64
PRIOR_ACCEPTANCE = 0.75  # The acceptance that is assumed without evidence.
MEMORY, FADING = 32, 128  # Steps for which evidence counts: while more comes in, and while none does.
PATIENCE = 2000  # A depth that seems x% slower is tried again after x% of this many steps.
SAMPLES = 5  # Times of which a median is taken, since any step may stall.
# To try a resting drafter is to run all that it skipped. Beyond this share of a step, that must pay within a few steps.
CATCH_UP_SHARE, CATCH_UP_STEPS = 0.04, 8
GUESSED_SECONDS, GUESSED_DRAFT_COST = 1e-3, 0.08  # Until measured: a plain step, and a draft's share of a pass.


def parse_depth(depth: object) -> int | str:
    if depth is None:
        return "auto"
    if isinstance(depth, str) and depth != "auto":
        raise OptionError(f'depth must be "auto" or an integer from 0 to {MAX_DEPTH}, not {depth!r}.')
    return depth if isinstance(depth, str) else validation.integer("depth", depth, 0, MAX_DEPTH)


def ladder_for(depth: int | str, drafter: Drafter, *, may_vary: bool) -> tuple[int, ...]:
    """The depths that steps may have, from the shallowest."""
    if isinstance(drafter, NoDrafter):
        return (0,)
    most = min(drafter.max_depth or MAX_DEPTH, MAX_DEPTH)
    if isinstance(depth, int):
        if depth > most:
            raise OptionError(f"depth is {depth}, but this drafter's block holds at most {most} drafts. Lower depth.")
        return (depth,)
    if not may_vary:
        return (min(USUAL_DEPTH, most),)
    return (*(rung for rung in CANDIDATE_DEPTHS if rung < most), most) if drafter.max_depth else CANDIDATE_DEPTHS


class BatchShape(NamedTuple):
    """All that selects a step's program but its depth."""

    rows: int
    mode: SamplerMode = SamplerMode.FUSED
    top_logprobs: int = 0


class AcceptanceEstimator:
    """How far a row's drafts get, from each position's rate of being passed when those before it were.

    Evidence fades towards `hope`, so a drafter that has been resting for some time is tried again.
    """

    def __init__(self, deepest: int, hope: float):
        self._tried, self._hits, self._hope = np.zeros(deepest), np.zeros(deepest), hope

    def record(self, depth: int, reached: np.ndarray) -> None:
        """Takes [rows] counts out of `depth`."""
        positions = np.arange(len(self._tried))
        tried = (positions < np.minimum(depth, reached + 1)[:, None]).sum(axis=0)
        kept = 1 - 1 / np.where(tried, MEMORY, FADING)
        self._tried = kept * self._tried + tried
        self._hits = kept * self._hits + (positions < reached[:, None]).sum(axis=0)

    def expected(self, worth: np.ndarray | float = 1) -> np.ndarray:
        """[deepest + 1], by depth: the mean sum of `worth` [deepest] over the positions that are passed.

        Few steps reach a late position, so it leans on the one before.
        """
        rates = [self._hope]
        for position, (hits, tried) in enumerate(zip(self._hits.tolist(), self._tried.tolist(), strict=True)):
            weight = 4 if position else 1
            rates.append((hits + weight * rates[-1]) / (tried + weight))
        return np.cumsum([0, *np.cumprod(rates[1:]) * worth])


class CostModel:
    """What a step of one shape takes with all the drafts of each rung of the ladder.

    Context and load change all the times together. So the first steps after a change of depth measure that depth, and
    later ones measure a pace that the depths share.
    """

    def __init__(self, ladder: np.ndarray, passes: np.ndarray):
        """`passes` [rungs] is a guess at the target's time, as a multiple of a pass over one row."""
        self._ladder, self._drafts = ladder, 1 + GUESSED_DRAFT_COST * ladder
        self._guesses = GUESSED_SECONDS * passes * self._drafts
        self._paces, self._rung, self._streak = collections.deque([1.0] * SAMPLES, SAMPLES), -1, 0
        self._samples: dict[int, collections.deque[float]] = {}

    def record(self, drafts: float, seconds: float) -> None:
        """A step whose mean count of drafts lies between two rungs is scaled up to the higher."""
        if self._ladder[rung := int(self._ladder.searchsorted(drafts))] > drafts:
            known = self.seconds()
            seconds *= known[rung] / np.interp(drafts, self._ladder, known)
        self._rung, self._streak = rung, self._streak + 1 if rung == self._rung else 1
        if self._streak <= SAMPLES:
            samples = self._samples.setdefault(rung, collections.deque(maxlen=SAMPLES))
            samples.append(seconds / statistics.median_low(self._paces))
        else:
            self._paces.append(seconds / statistics.median_low(self._samples[rung]))

    def seconds(self) -> np.ndarray:
        """[rungs]. A guess is taken to be as far out as those of its measured neighbours."""
        if not (rungs := sorted(self._samples)):
            return self._guesses
        errors = [statistics.median_low(self._samples[rung]) / self._guesses[rung] for rung in rungs]
        seconds = self._guesses * np.interp(np.arange(len(self._guesses)), rungs, errors)
        if (top := rungs[-1]) + 1 < len(seconds):  # The next rung gets the benefit of the doubt: its rows may be free.
            seconds[top + 1] = seconds[top] * self._drafts[top + 1] / self._drafts[top]
        return seconds * statistics.median_low(self._paces)


class Programs:
    """The steps of one shape, one for each rung."""

    def __init__(self, costs: CostModel, rungs: int):
        self.costs, self.is_compiled = costs, np.zeros(rungs, bool)
        self.ages = np.zeros(rungs)  # Steps since each last ran.
        self.missed_seconds = np.zeros(rungs)  # What each would have saved by now, had it been compiled.


class DepthController:
    """The choice itself. A step's tokens do not depend on it."""

    def __init__(self, ladder: Sequence[int], platform: str = "cpu", *, padding_is_free: bool = True):
        self.ladder, self.deepest, self._padding_is_free = tuple(ladder), ladder[-1], padding_is_free
        self._free_rows = 5 if platform == "cpu" else 128  # About as many as a pass runs in the time of one.
        self.all_are_ready = False  # Whether compiling is done, or its time does not count.
        self._accepted, self._drafted = (
            AcceptanceEstimator(self.deepest, PRIOR_ACCEPTANCE),
            AcceptanceEstimator(self.deepest, 1),
        )
        self._programs: dict[BatchShape, Programs] = {}

    def choose(self, shape: BatchShape, compile_seconds: float, backlog: int) -> int:
        """`backlog` is the tokens that a resting drafter must take in first.

        A further depth is compiled only once doing without it has cost as long as that takes.
        """
        if len(self.ladder) == 1:
            return self.deepest
        programs, depths = self._of(shape), [*self.ladder]
        full = programs.costs.seconds()
        added = np.diff(np.interp(np.arange(self.deepest + 1), depths, full))  # By each draft. Late ones may cost more.
        seconds = full[0] + self._drafted.expected(added)[depths]
        if backlog:
            each_draft = ((full[1:] - full[0]) / depths[1:]).min()
            each_step = each_draft * min(shape.rows / self._free_rows, 1)  # At most.
            excess = max(each_step - CATCH_UP_SHARE * seconds[0], 0) * backlog / shape.rows
            seconds = seconds + np.sign(depths) * excess / CATCH_UP_STEPS
        speeds = (1 + self._accepted.expected()[depths]) / seconds * (1 + programs.ages / PATIENCE)
        best, ready = speeds.argmax(), np.where(programs.is_compiled, speeds, 0).argmax()
        programs.missed_seconds[best] += seconds[ready] * (1 - speeds[ready] / speeds[best])
        if self.all_are_ready or not programs.is_compiled.any() or programs.missed_seconds[best] >= compile_seconds:
            programs.is_compiled[best] = True
        return self.ladder[best if programs.is_compiled[best] else ready]

    def record(
        self, shape: BatchShape, depth: int, drafted: np.ndarray, accepted: np.ndarray, seconds: float | None
    ) -> None:
        """Takes a step's counts [live rows], and its time unless that included other work."""
        if len(self.ladder) == 1:
            return
        programs, rung = self._of(shape), self.ladder.index(depth)
        if not self._padding_is_free:  # A missing draft then costs as much as a wrong one.
            drafted = np.full_like(drafted, depth)
        self._accepted.record(depth, accepted[drafted > 0])
        self._drafted.record(depth, drafted[drafted > 0])
        programs.ages += 1
        # Otherwise a step with nothing to verify, as n-grams often give, says nothing about its depth.
        if not depth or drafted.any():
            programs.ages[rung] = 0
            if seconds and len(drafted):
                programs.costs.record(drafted.mean(), seconds)

    def _of(self, shape: BatchShape) -> Programs:
        if shape not in self._programs:
            depths = np.array(self.ladder)
            passes = np.maximum(shape.rows * (depths + 1) / self._free_rows, 1)
            self._programs[shape] = Programs(CostModel(depths, passes), len(depths))
        return self._programs[shape]
