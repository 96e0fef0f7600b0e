"""Which earlier positions the diarizer hears again before each window, so that speakers keep their numbers.

This is Streaming Sortformer's arrival-order speaker cache. It holds positions rather than embeddings, and runs on the
host: choosing a few hundred positions costs nothing beside the window that they join.
"""

import dataclasses
import math

import numpy as np

SILENCE = -1  # In place of a position: the learned embedding of silence.


@dataclasses.dataclass(frozen=True)
class CachePolicy:
    speakers: int
    capacity: int  # Positions, like the next three.
    queue_capacity: int
    update_period: int  # The least that move to the cache when the queue overflows.
    silences_per_speaker: int
    probability_floor: float
    recency_bonus: float
    strong_share: float  # Of a speaker's even part of the cache, like the next two.
    weak_share: float
    clean_share: float

    def quota(self, share: float) -> int:
        return math.floor((self.capacity // self.speakers - self.silences_per_speaker) * share)


class SpeakerCache:
    def __init__(self, policy: CachePolicy):
        self._policy = policy
        self._cached, self._queued = np.zeros(0, int), np.zeros(0, int)
        self._frozen: np.ndarray | None = None  # [cached, speakers]: the probabilities, once the cache is out of order.

    @property
    def positions(self) -> np.ndarray:
        return np.concatenate([self._cached, self._queued])

    def add(self, new: np.ndarray, probabilities: np.ndarray) -> None:
        """Takes a window's own positions, and its probabilities [rows, speakers] for `positions` and then those."""
        policy, queued = self._policy, np.concatenate([self._queued, new])
        excess = len(queued) - policy.queue_capacity
        moved = max(excess, policy.update_period) if excess > 0 else 0
        self._cached, self._queued = np.concatenate([self._cached, queued[:moved]]), queued[moved:]
        if len(self._cached) > policy.capacity:
            probabilities = probabilities[: len(self._cached)]
            if self._frozen is not None:
                probabilities = np.concatenate([self._frozen, probabilities[len(self._frozen) :]])
            kept = _choose(_scores(probabilities, policy), policy)
            self._cached = np.where(kept == SILENCE, SILENCE, self._cached[kept])
            self._frozen = np.where(kept[:, None] == SILENCE, 0, probabilities[kept])


def _scores(probabilities: np.ndarray, policy: CachePolicy) -> np.ndarray:
    """[speakers, rows]: how clearly a row has that speaker alone. It is -inf where the row is of no use for them."""
    talking, quiet = (np.log(np.maximum(p.T, policy.probability_floor)) for p in (probabilities, 1 - probabilities))
    scores = np.where(probabilities.T > 0.5, talking - quiet + quiet.sum(axis=0) + math.log(2), -np.inf)
    clean = scores > 0
    scores[~clean & (clean.sum(axis=1, keepdims=True) >= policy.quota(policy.clean_share))] = -np.inf
    scores[:, policy.capacity :] += policy.recency_bonus
    # Each speaker's best rows get a lead, so that a talkative one cannot crowd the others out.
    ranks = np.argsort(np.argsort(-scores, axis=1, kind="stable"), axis=1)
    scores[ranks < policy.quota(policy.strong_share)] += 2 * math.log(2)
    scores[ranks < policy.quota(policy.weak_share)] += math.log(2)
    return scores


def _choose(scores: np.ndarray, policy: CachePolicy) -> np.ndarray:
    """[capacity] rows: each speaker's in order and then their silences, with silence in any places left over."""
    rows = scores.shape[1]
    scores = np.pad(scores, ((0, 0), (0, policy.silences_per_speaker)), constant_values=np.inf)
    best = np.argsort(-scores, axis=None, kind="stable")[: policy.capacity]
    kept = np.sort(best[scores.ravel()[best] > -np.inf]) % scores.shape[1]
    return np.pad(np.where(kept < rows, kept, SILENCE), (0, policy.capacity - len(kept)), constant_values=SILENCE)
