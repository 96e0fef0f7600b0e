"""Cuts the stored features into batches. A step's batch depends only on the seed, the step and the features."""

import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.models.base import Target
from jaxspec.train.features import Features
from jaxspec.train.initial import ROW_TOKENS
from jaxspec.train.trainer import Batch

CANDIDATES = 2048  # The loss is computed over this many rows of the LM head, or a multiple for a large batch.


def rank_tokens(counts: np.ndarray, size: int) -> np.ndarray:
    """Returns the `size` most frequent token ids, in falling order of frequency.

    A prior favours low ids where counts are small, because tokenizers number their tokens roughly by frequency.
    """
    prior = 0.05 * counts.sum() / (np.arange(len(counts)) + 50)
    return np.argsort(-(counts + prior), kind="stable")[:size].astype(np.int32)


class Batches:
    def __init__(self, features: Features, target: Target, vocabulary: Vocabulary, size: int, depth: int, seed: int):
        assert vocabulary.lm_head is not None
        assert vocabulary.lm_head.token_ids is not None
        self._features, self._target, self._vocabulary = features, target, vocabulary
        self._size, self._depth, self._seed = size, depth, seed
        self.token_ids = np.asarray(vocabulary.lm_head.token_ids[...])
        self._held_out: list[tuple[Batch, np.ndarray]] = []

    def for_step(self, step: int, ring: range) -> tuple[Batch, np.ndarray]:
        """Returns a step's batch, and the rows of the LM head that its loss is computed over.

        Those rows are the batch's own tokens, and then others that are sampled by Zipf's law.
        """
        rows, starts = math.ceil(len(ring) / ROW_TOKENS), []
        for index in range(step * self._size, (step + 1) * self._size):
            # Each epoch cuts the text into rows at a different offset.
            epoch_rng = np.random.default_rng([self._seed, 0, index // rows])
            starts.append(int(epoch_rng.integers(ROW_TOKENS) + ROW_TOKENS * epoch_rng.permutation(rows)[index % rows]))
        batch, tokens = self._read(starts, ring)
        priorities = np.random.default_rng([self._seed, 1, step]).gumbel(size=len(self.token_ids))
        priorities += 100 * np.isin(self.token_ids, tokens) - np.log(np.arange(len(priorities)) + 1)
        return batch, np.argsort(-priorities)[: CANDIDATES * max(self._size // 8, 1)].astype(np.int32)

    def acceptance(self, predict: Callable[[Batch], np.ndarray], held_out: range) -> list[float]:
        """Returns, for each depth, how often all drafts up to it equal the target's greedy tokens on held-out text."""
        if not self._held_out:
            for first in range(0, len(held_out), self._size * ROW_TOKENS):
                batch, _ = self._read(range(first, first + self._size * ROW_TOKENS, ROW_TOKENS), held_out)
                self._held_out.append((batch, self._greedy_tokens(batch)))
        hits, counts = np.zeros(self._depth), np.zeros(self._depth)
        for batch, greedy_tokens in self._held_out:
            is_accepted = np.ones((self._size, ROW_TOKENS), bool)
            for depth, predictions in enumerate(self.token_ids[predict(batch)]):
                drafted = slice(depth + 1, depth + 1 + ROW_TOKENS)
                same_segment = batch.segment_ids[:, :ROW_TOKENS] == batch.segment_ids[:, drafted]
                is_accepted &= same_segment & (predictions == greedy_tokens[:, drafted])
                hits[depth], counts[depth] = hits[depth] + is_accepted.sum(), counts[depth] + same_segment.sum()
        return (hits / np.maximum(counts, 1)).tolist()

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        return np.asarray(self._vocabulary.embed(self._target, jnp.asarray(tokens)), np.float32)

    def _read(self, starts: Iterable[int], ring: range) -> tuple[Batch, np.ndarray]:
        entries = np.stack([self._features.read(start, ROW_TOKENS + self._depth, ring) for start in starts])
        segment_ids, states = np.cumsum(entries["begins"], axis=1, dtype=np.int32), entries["state"].astype(np.float32)
        return Batch._make([self.embed(entries["token"]), states, segment_ids]), entries["token"]

    def _greedy_tokens(self, batch: Batch) -> np.ndarray:
        head, keys = self._target.head, jnp.zeros((*batch.segment_ids.shape, 2), jnp.uint32)
        states = jnp.asarray(batch.states, head.compute.dtype)
        return np.asarray(head.argmax(states, self._target.vocab_size, jnp.zeros(()), keys)[0])
