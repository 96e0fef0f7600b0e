"""Splits a long sequence of positions into windows, each with some context from its neighbours."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    positions: np.ndarray  # These positions are encoded together: the window and its context.
    kept: slice  # This slice of `positions` leaves out the context. Only its results are kept.


@dataclasses.dataclass(frozen=True)
class Windows:
    length: int  # The length and both contexts count positions.
    left_context: int
    right_context: int

    @property
    def widest(self) -> int:
        return self.left_context + self.length + self.right_context

    def over(self, positions: int, padding: int = 0) -> Iterator[Window]:
        """Yields the windows that cover `positions`. The `padding` positions after them serve only as context."""
        for start in range(0, positions, self.length):
            first = max(start - self.left_context, 0)
            with_context = np.arange(first, min(start + self.length + self.right_context, positions + padding))
            yield Window(with_context, slice(start - first, min(start + self.length, positions) - first))
