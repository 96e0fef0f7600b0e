"""Cuts a long sequence of positions into windows that overlap by their context."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    seen: np.ndarray  # The positions that are encoded together.
    own: slice  # Those among them whose results are kept.


@dataclasses.dataclass(frozen=True)
class Windows:
    length: int  # In positions, like the contexts.
    left_context: int
    right_context: int

    @property
    def widest(self) -> int:
        return self.left_context + self.length + self.right_context

    def over(self, positions: int, padding: int = 0) -> Iterator[Window]:
        """The `padding` positions at the end may be seen, and are in no window's own."""
        for start in range(0, positions, self.length):
            first = max(start - self.left_context, 0)
            seen = np.arange(first, min(start + self.length + self.right_context, positions + padding))
            yield Window(seen, slice(start - first, min(start + self.length, positions) - first))
