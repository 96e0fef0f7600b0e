"""Cuts the stored features into batches. A step's batch depends only on the seed, the step and the features."""

import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np

from jaxspec.drafters.vocabulary import Vocabulary
from jaxspec.models.base import Target
from jaxspec.train.features import Features
from jaxspec.train.initial import ROUNDS
from jaxspec.train.learner import Batch

CANDIDATES = 2048


def rank_tokens(counts: np.ndarray, size: int) -> np.ndarray:
    """The likeliest ids, best first. Where counts are too few to tell, low ids win: tokenizers number by frequency."""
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
        """With the rows of the LM head to train on: the batch's own tokens, and others drawn by Zipf's law."""
        rows, starts = math.ceil(len(ring) / ROUNDS), []
        for index in range(step * self._size, (step + 1) * self._size):
            epoch = np.random.default_rng([self._seed, 0, index // rows])  # Each cuts the text at other places.
            starts.append(int(epoch.integers(ROUNDS) + ROUNDS * epoch.permutation(rows)[index % rows]))
        batch, tokens = self._read(starts, ring)
        merits = np.random.default_rng([self._seed, 1, step]).gumbel(size=len(self.token_ids))
        merits += 100 * np.isin(self.token_ids, tokens) - np.log(np.arange(len(merits)) + 1)
        return batch, np.argsort(-merits)[: CANDIDATES * max(self._size // 8, 1)].astype(np.int32)

    def acceptance(self, guess: Callable[[Batch], np.ndarray], held_out: range) -> list[float]:
        """By depth: how often every draft so far is the token that the target finds likeliest there."""
        if not self._held_out:
            for first in range(0, len(held_out), self._size * ROUNDS):
                batch, _ = self._read(range(first, first + self._size * ROUNDS, ROUNDS), held_out)
                self._held_out.append((batch, self._likeliest(batch)))
        hits, counts = np.zeros(self._depth), np.zeros(self._depth)
        for batch, likeliest in self._held_out:
            is_right = np.ones((self._size, ROUNDS), bool)
            for depth, guesses in enumerate(self.token_ids[guess(batch)]):
                drafted = slice(depth + 1, depth + 1 + ROUNDS)
                in_one_text = batch.texts[:, :ROUNDS] == batch.texts[:, drafted]
                is_right &= in_one_text & (guesses == likeliest[:, drafted])
                hits[depth], counts[depth] = hits[depth] + is_right.sum(), counts[depth] + in_one_text.sum()
        return (hits / np.maximum(counts, 1)).tolist()

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        return np.asarray(self._vocabulary.embed(self._target, jnp.asarray(tokens)), np.float32)

    def _read(self, starts: Iterable[int], ring: range) -> tuple[Batch, np.ndarray]:
        entries = np.stack([self._features.read(start, ROUNDS + self._depth, ring) for start in starts])
        texts, states = np.cumsum(entries["begins"], axis=1, dtype=np.int32), entries["state"].astype(np.float32)
        return Batch._make([self.embed(entries["token"]), states, texts]), entries["token"]

    def _likeliest(self, batch: Batch) -> np.ndarray:
        head, keys = self._target.head, jnp.zeros((*batch.texts.shape, 2), jnp.uint32)
        states = jnp.asarray(batch.states, head.compute.dtype)
        return np.asarray(head.argmax(states, self._target.vocab_size, jnp.zeros(()), keys)[0])
