"""Lets threads share a scheduler. There is no thread of our own: whoever waits for a result does everyone's work."""

import collections
import threading
from collections.abc import Callable
from typing import TypeVar

from jaxspec.scheduler.request import Request
from jaxspec.scheduler.scheduler import Scheduler

Result = TypeVar("Result")


class FairLock:
    def __init__(self, scheduler: Scheduler):
        self._scheduler, self._thread = scheduler, threading.local()
        # A plain lock goes back to the thread that has just released it. The next in line holds the turnstile.
        self._turnstile, self._lock = threading.RLock(), threading.RLock()
        self._cancelled: collections.deque[list[Request]] = collections.deque()

    def take(self, work: Callable[[Scheduler], Result]) -> Result:
        """Requests change only within a turn, so that is also when to read them.

        This is no context manager, because Ctrl-C inside one's own Python code would leave the lock held.
        """
        try:
            self._thread.in_turn = True
            with self._turnstile:
                self._lock.acquire()
            self._drop_cancelled()
            result = work(self._scheduler)
            self._drop_cancelled()
            return result
        finally:
            try:
                self._lock.release()
            except RuntimeError:  # Ctrl-C came before the lock.
                pass
            finally:
                self._thread.in_turn = False

    def cancel(self, requests: list[Request]) -> None:
        """Those that are unfinished give up their pages."""
        self._cancelled.append(requests)
        # The garbage collector may close an abandoned stream in the middle of a turn.
        if not getattr(self._thread, "in_turn", False):
            self.take(lambda scheduler: None)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._scheduler.cancel(self._cancelled[0])
            self._cancelled.popleft()
