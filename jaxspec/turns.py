"""Lets threads share a scheduler. There is no thread of our own: whoever waits for a result does everyone's work."""

import collections
import contextlib
import threading
from collections.abc import Iterator

from jaxspec.request import Request
from jaxspec.scheduler import Scheduler


class Turns:
    def __init__(self, scheduler: Scheduler):
        self._scheduler, self._thread = scheduler, threading.local()
        # A plain lock goes back to the thread that has just released it. The next in line holds the turnstile.
        self._turnstile, self._lock = threading.RLock(), threading.RLock()
        self._cancelled: collections.deque[list[Request]] = collections.deque()

    @contextlib.contextmanager
    def take(self) -> Iterator[Scheduler]:
        """Requests change only within a turn, so that is also when to read them."""
        try:
            self._thread.in_turn = True
            with contextlib.ExitStack() as stack:
                with self._turnstile:
                    stack.enter_context(self._lock)
                stack.callback(self._drop_cancelled)
                self._drop_cancelled()
                yield self._scheduler
        finally:
            self._thread.in_turn = False

    @contextlib.contextmanager
    def running(self, requests: list[Request]) -> Iterator[None]:
        """However it ends, the requests give up their pages."""
        try:
            with self.take() as scheduler:
                scheduler.submit(requests)
            yield
        finally:
            self._cancelled.append(requests)
            # The garbage collector may close an abandoned stream in the middle of a turn.
            if not getattr(self._thread, "in_turn", False):
                with self.take():
                    pass

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._scheduler.cancel(self._cancelled[0])
            self._cancelled.popleft()
