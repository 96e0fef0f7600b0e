"""The target's tokens and states, in one file of bounded size."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxspec.errors import TrainingError
from jaxspec.train.teacher import Trace


class Features:
    """One stream of entries. Its beginning is held out. The rest is a ring, in which new entries replace the oldest.

    The caller keeps the counts, so that entries which were written after its last checkpoint do not count.
    """

    def __init__(self, path: Path, hidden: int, most_bytes: int):
        self._path = path
        self._entry = np.dtype([("token", "<i4"), ("begins", "?"), ("state", "<f2", hidden)])
        self.capacity = most_bytes // self._entry.itemsize
        path.touch()

    def require(self, count: int) -> None:
        """A write past the end of a cut file would leave zeros in place of the lost entries."""
        if self._path.stat().st_size < min(count, self.capacity) * self._entry.itemsize:
            raise TrainingError(f"{self._path} is missing or cut short. Start a new run from this head, with --init.")

    def entries(self, traces: Iterable[Trace]) -> np.ndarray:
        parts = [np.zeros(0, self._entry)]
        for tokens, states in (trace for trace in traces if len(trace.tokens)):
            parts.append(part := np.zeros(len(tokens), self._entry))
            part["token"], part["state"], part["begins"][0] = tokens, states, True
            if not np.isfinite(part["state"]).all():
                raise TrainingError("The target's final states hold a NaN, or are too large for float16.")
        return np.concatenate(parts)

    def write(self, entries: np.ndarray, first: int, ring: range) -> None:
        """From the `first`th place of a range, and round it."""
        with self._path.open("rb+") as file:
            for start, part in _runs(first, len(entries), ring):
                file.seek(start * self._entry.itemsize)
                file.write(entries[part].tobytes())
            file.flush()
            os.fsync(file.fileno())

    def read(self, first: int, count: int, ring: range) -> np.ndarray:
        """Not mapped, so the process does not grow with the file."""
        entries = np.zeros(count, self._entry)
        for start, part in _runs(first, count, ring):
            offset = start * self._entry.itemsize
            entries[part] = np.fromfile(self._path, self._entry, part.stop - part.start, offset=offset)
            entries["begins"][part.start] = True
        return entries

    def count_tokens(self, ring: range, vocab_size: int) -> np.ndarray:
        counts = np.zeros(vocab_size, np.int64)
        for first in range(0, len(ring), 4096):
            counts += np.bincount(self.read(first, min(4096, len(ring) - first), ring)["token"], minlength=vocab_size)
        return counts


def _runs(first: int, count: int, ring: range) -> Iterable[tuple[int, slice]]:
    """The stretches that do not wrap: where each is in the file, and among the entries."""
    done = 0
    while done < count:
        place = (first + done) % len(ring)
        size = min(count - done, len(ring) - place)
        yield ring[place], slice(done, done + size)
        done += size
