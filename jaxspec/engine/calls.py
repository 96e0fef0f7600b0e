"""What one caller waits for: the pieces of a stream, or the completions of a batch."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.outputs.completion import Piece


class Call:
    """The requests of one caller. They are submitted `window` at a time, so that other callers get their share."""

    def __init__(self, processors: Iterable[OutputProcessor], window: int):
        self.waiting, self.window = collections.deque(processors), window
        self.submitted: list[OutputProcessor] = []
        self.has_started = False

    @property
    def unfinished(self) -> int:
        """Returns how many requests have a completion that the caller has yet to read."""
        return len(self.waiting) + len(self.submitted)

    def submit(self, add: Callable[[OutputProcessor], None]) -> None:
        self.has_started = True
        while self.waiting and len(self.submitted) < self.window:
            self.submitted.append(self.waiting.popleft())
            add(self.submitted[-1])

    def read(self) -> Any:
        """Returns the processors that have finished since the last read."""
        finished = [one for one in self.submitted if one.completion]
        self.submitted = [one for one in self.submitted if not one.completion]
        return finished


class StreamCall(Call):
    def __init__(self, processor: OutputProcessor):
        super().__init__([processor], window=1)
        self.processor = processor

    def read(self) -> Piece | None:
        """Returns what is new since the last read, or None if nothing is."""
        piece = self.processor.next_piece()
        if piece and piece.completion:
            self.submitted = []
        return piece
