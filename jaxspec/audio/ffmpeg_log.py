"""Collects FFmpeg's log, which is the only place where it reports some kinds of damage."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_settings_lock = threading.Lock()


class FFmpegLog:
    """The warnings and errors of one thread. Each of `entries` has a level, the name of its source and a message."""

    def __init__(self, av: Any):
        self._logging, self._capture = av.logging, av.logging.Capture()
        self.entries: list[tuple[int, str, str]] = self._capture.logs

    def mentions(self, words: str) -> bool:
        return any(words in message for _, _, message in self.entries)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """PyAV's log settings belong to the whole process, so one thread changes them at a time, and restores them."""
        with _settings_lock, self._capture:
            level, skips_repeats = self._logging.get_level(), self._logging.get_skip_repeated()
            try:
                self._logging.set_level(self._logging.WARNING)
                self._logging.set_skip_repeated(False)
                yield
            finally:
                self._logging.set_level(level)
                self._logging.set_skip_repeated(skips_repeats)
