"""Lets threads share an engine. Whichever of them holds the lock steps for all."""

import collections
import threading
from collections.abc import Callable
from typing import TypeVar

from jaxspec.utils.fork import check_not_forked

Result = TypeVar("Result")


class FairLock:
    def __init__(self) -> None:
        # A waiting thread holds the outer lock, so the thread that just ran cannot take the inner one again first.
        self._outer, self._inner, self._thread = threading.RLock(), threading.RLock(), threading.local()
        self._queued: collections.deque[Callable[[], None]] = collections.deque()

    def run(self, work: Callable[[], Result]) -> Result:
        """Calls `work` with the lock held.

        This is not a context manager, because Ctrl-C in the Python code of `__enter__` would leave the lock held.
        """
        check_not_forked()
        try:
            self._thread.is_inside = True
            with self._outer:
                self._inner.acquire()
            self._run_queued()
            result = work()
            self._run_queued()
            return result
        finally:
            try:
                self._inner.release()
            except RuntimeError:  # Ctrl-C came before the lock was acquired.
                pass
            finally:
                self._thread.is_inside = False

    def run_soon(self, work: Callable[[], None]) -> None:
        """Calls `work` with the lock held: now, or after the work that this thread is in the middle of.

        The garbage collector may close an abandoned stream at any point. If Ctrl-C interrupts `work`, it runs again.
        """
        self.defer(work)
        if not getattr(self._thread, "is_inside", False):
            self.run(lambda: None)

    def defer(self, work: Callable[[], None]) -> None:
        """Leaves `work` to the thread that holds the lock, or else to the next that takes it. It never blocks."""
        self._queued.append(work)

    def _run_queued(self) -> None:
        while self._queued:
            self._queued[0]()
            self._queued.popleft()
