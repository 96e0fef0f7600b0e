"""Waits for calls on behalf of asyncio tasks, on two threads that all tasks and event loops share."""

import asyncio
import collections
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any

from jaxspec.engine.calls import Call
from jaxspec.engine.lock import Result
from jaxspec.engine.stepper import Stepper

Waiter = tuple[Call, Future]


class AsyncDriver:
    """Each thread starts on first use. An idle one refers to nothing, so a dropped engine is collected and it ends."""

    def __init__(self, stepper: Stepper, window: int):
        """A new call waits while `window` others are awaited, so a step's cost does not grow with the queue."""
        self._stepper, self._window = stepper, window
        # One thread prepares requests in the order of their calls, which is the order in which they draw seeds.
        self._preparing = ThreadPoolExecutor(1, "jaxspec-prepare")
        self._stepping = ThreadPoolExecutor(1, "jaxspec-step")
        self._new, self._started = collections.deque[Waiter](), collections.deque[Waiter]()
        self._driving: Future | None = None

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Calls `work` off the event loop, where it delays no step."""
        return await asyncio.wrap_future(self._submit(self._preparing, work))

    async def read(self, call: Call) -> Any:
        """Returns the next thing that the call reads, while the stepping thread runs the steps for it."""
        future: Future = Future()
        (self._started if call.has_started else self._new).append((call, future))
        try:
            self._wake()
            return await asyncio.wrap_future(future)
        finally:
            future.cancel()

    def abandon(self, call: Call) -> None:
        """Frees the call's requests after the step in progress, and does not wait for that."""
        self._stepper.abandon(call, wait=False)
        with contextlib.suppress(RuntimeError):  # The engine is closed, or Python is exiting.
            self._wake()

    def close(self) -> None:
        """Ends the threads, once they have failed the calls that are waiting."""
        self._preparing.shutdown(wait=False)
        self._stepping.shutdown(wait=False)

    def _submit(self, thread: ThreadPoolExecutor, work: Callable[[], Any]) -> Future:
        self._stepper.check_usable()
        try:
            return thread.submit(work)
        except RuntimeError:  # Another thread may have closed the engine since the check.
            self._stepper.check_usable()
            raise

    def _wake(self) -> None:
        """Makes sure that a `_drive` starts after now. One that is running may already have found nothing to do."""
        if (driving := self._driving) is None or driving.running() or driving.done():
            self._driving = self._submit(self._stepping, self._drive)

    def _drive(self) -> None:
        waiters: list[Waiter] = []
        while waiters := self._with_arrivals(waiters):
            try:
                news = self._stepper.advance([call for call, _ in waiters])
            except BaseException as error:  # No one call is to blame for a failed step, and none may wait forever.
                for call, future in waiters:
                    self._stepper.abandon(call, wait=False)
                    _settle(future.set_exception, error)
            else:
                for (_, future), new in zip(waiters, news, strict=True):
                    if new:
                        _settle(future.set_result, new)
        self._stepper.run(lambda: None)  # Taking the lock frees the requests of abandoned calls.

    def _with_arrivals(self, waiters: list[Waiter]) -> list[Waiter]:
        waiters = [(call, future) for call, future in waiters if not future.done()]
        while self._started or (self._new and len(waiters) < self._window):
            call, future = (self._started or self._new).popleft()
            if not future.done():
                waiters.append((call, future))
        return waiters


def _settle(setter: Callable[[Any], None], value: Any) -> None:
    with contextlib.suppress(InvalidStateError):  # Its task was cancelled during the step.
        setter(value)
