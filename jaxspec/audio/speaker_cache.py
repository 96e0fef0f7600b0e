"""Chooses the earlier positions that the diarizer sees before each window, so that speakers keep their indices.

This is Streaming Sortformer's arrival-order speaker cache. It holds positions rather than embeddings. It runs on the
host, because choosing a few hundred positions costs little compared with encoding a window.
"""

import dataclasses
import math

import numpy as np

SILENCE = -1  # This stands in for a position, and selects the learned embedding of silence.


@dataclasses.dataclass(frozen=True)
class CachePolicy:
    speakers: int
    capacity: int  # This field and the next three count positions.
    queue_capacity: int
    update_period: int  # When the queue overflows, at least this many positions move from it to the cache.
    silences_per_speaker: int
    probability_floor: float
    recency_bonus: float
    strong_share: float  # This field and the next two are fractions of one speaker's equal share of the cache.
    weak_share: float
    clean_share: float

    def quota(self, share: float) -> int:
        return math.floor((self.capacity // self.speakers - self.silences_per_speaker) * share)


class SpeakerCache:
    def __init__(self, policy: CachePolicy):
        self._policy = policy
        self._cached, self._queued = np.zeros(0, int), np.zeros(0, int)
        # [cached, speakers]. Compressing the cache reorders it, so from then on its probabilities are saved and reused.
        self._saved_probabilities: np.ndarray | None = None

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([self._cached, self._queued])

    def add(self, new: np.ndarray, probabilities: np.ndarray) -> None:
        """Queues a window's new positions, moves any overflow to the cache, and compresses the cache if it is full.

        `probabilities` [rows, speakers] covers `self.positions` and then `new`.
        """
        policy, queued = self._policy, np.concatenate([self._queued, new])
        excess = len(queued) - policy.queue_capacity
        moved = max(excess, policy.update_period) if excess > 0 else 0
        self._cached, self._queued = np.concatenate([self._cached, queued[:moved]]), queued[moved:]
        if len(self._cached) > policy.capacity:
            probabilities = probabilities[: len(self._cached)]
            if self._saved_probabilities is not None:
                probabilities = np.concatenate(
                    [self._saved_probabilities, probabilities[len(self._saved_probabilities) :]]
                )
            kept = _choose(_scores(probabilities, policy), policy)
            self._cached = np.where(kept == SILENCE, SILENCE, self._cached[kept])
            self._saved_probabilities = np.where(kept[:, None] == SILENCE, 0, probabilities[kept])


def _scores(probabilities: np.ndarray, policy: CachePolicy) -> np.ndarray:
    """Returns scores [speakers, rows] for how clearly each speaker talks alone in each row. -inf rules a row out."""
    talking, quiet = (np.log(np.maximum(p.T, policy.probability_floor)) for p in (probabilities, 1 - probabilities))
    scores = np.where(probabilities.T > 0.5, talking - quiet + quiet.sum(axis=0) + math.log(2), -np.inf)
    clean = scores > 0
    scores[~clean & (clean.sum(axis=1, keepdims=True) >= policy.quota(policy.clean_share))] = -np.inf
    scores[:, policy.capacity :] += policy.recency_bonus
    # Boost each speaker's best rows, so that one talkative speaker cannot fill the cache.
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    scores[ranks < policy.quota(policy.strong_share)] += 2 * math.log(2)
    scores[ranks < policy.quota(policy.weak_share)] += math.log(2)
    return scores


def _choose(scores: np.ndarray, policy: CachePolicy) -> np.ndarray:
    """Returns the [capacity] rows to keep: each speaker's rows in order, then its silences. SILENCE fills the rest."""
    rows = scores.shape[1]
    scores = np.pad(scores, ((0, 0), (0, policy.silences_per_speaker)), constant_values=np.inf)
    best = np.argsort(-scores, axis=None, kind="stable")[: policy.capacity]
    kept = np.sort(best[scores.ravel()[best] > -np.inf]) % scores.shape[1]
    return np.pad(np.where(kept < rows, kept, SILENCE), (0, policy.capacity - len(kept)), constant_values=SILENCE)
