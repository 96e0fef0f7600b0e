"""Stores the training features, which are the target's tokens and hidden states, in one file of bounded size."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxspec.errors import TrainingError
from jaxspec.train.teacher import Trace


class Features:
    """A file with one entry for each token: its id, whether it begins a text, and the target's hidden state.

    The first entries are held out for evaluation. The rest form a ring buffer, in which new entries replace the oldest.
    The caller counts the entries, so any that were written after its last checkpoint are ignored.
    """

    def __init__(self, path: Path, hidden: int, max_bytes: int):
        self._path = path
        self._entry = np.dtype([("token", "<i4"), ("begins", "?"), ("state", "<f2", hidden)])
        self.capacity = max_bytes // self._entry.itemsize
        path.touch()

    def check_size(self, count: int) -> None:
        """Raises if the file is too short for `count` entries. Writing past its end would fill the gap with zeros."""
        if self._path.stat().st_size < min(count, self.capacity) * self._entry.itemsize:
            raise TrainingError(f"{self._path} is missing or cut short. Start a new run from this head, with --init.")

    def to_entries(self, traces: Iterable[Trace]) -> np.ndarray:
        parts = [np.zeros(0, self._entry)]
        for tokens, states in (trace for trace in traces if len(trace.tokens)):
            parts.append(part := np.zeros(len(tokens), self._entry))
            part["token"], part["state"], part["begins"][0] = tokens, states, True
            if not np.isfinite(part["state"]).all():
                raise TrainingError("The target's final hidden states hold a NaN, or are too large for float16.")
        return np.concatenate(parts)

    def write(self, entries: np.ndarray, first: int, ring: range) -> None:
        """Writes entries to the file positions in `ring`, starting at its index `first` and wrapping around."""
        with self._path.open("rb+") as file:
            for start, part in _contiguous_parts(first, len(entries), ring):
                file.seek(start * self._entry.itemsize)
                file.write(entries[part].tobytes())
            file.flush()
            os.fsync(file.fileno())

    def read(self, first: int, count: int, ring: range) -> np.ndarray:
        """Reads `count` entries, wrapping around. The file is not mapped, so memory use does not grow with it."""
        entries = np.zeros(count, self._entry)
        for start, part in _contiguous_parts(first, count, ring):
            offset = start * self._entry.itemsize
            entries[part] = np.fromfile(self._path, self._entry, part.stop - part.start, offset=offset)
            entries["begins"][part.start] = True
        return entries

    def count_tokens(self, ring: range, vocab_size: int) -> np.ndarray:
        counts = np.zeros(vocab_size, np.int64)
        for first in range(0, len(ring), 4096):
            counts += np.bincount(self.read(first, min(4096, len(ring) - first), ring)["token"], minlength=vocab_size)
        return counts


def _contiguous_parts(first: int, count: int, ring: range) -> Iterable[tuple[int, slice]]:
    """Splits a span of the ring where it wraps. Yields each part's position in the file and its slice of the span."""
    done = 0
    while done < count:
        index = (first + done) % len(ring)
        size = min(count - done, len(ring) - index)
        yield ring[index], slice(done, done + size)
        done += size
