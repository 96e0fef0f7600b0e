"""Shares one core between callers. Every step, for a thread or for a task, runs in `Stepper.advance`."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxspec.engine.calls import Call
from jaxspec.engine.core import EngineCore
from jaxspec.engine.lock import FairLock, Result
from jaxspec.engine.output_processor import OutputProcessor
from jaxspec.errors import EngineClosedError
from jaxspec.utils.fork import check_not_forked


class Stepper:
    def __init__(self, core: EngineCore):
        self._core: EngineCore | None = core
        self._lock, self._stepped_at, self._is_closed = FairLock(), 0.0, False
        # These are the unfinished requests of all callers. The lock guards them and the core.
        self._active: dict[OutputProcessor, None] = {}

    @property
    def core(self) -> EngineCore:
        if (core := self._core) is None:
            raise EngineClosedError
        return core

    def check_usable(self) -> None:
        check_not_forked()
        if self._is_closed:
            raise EngineClosedError

    def run(self, work: Callable[[], Result]) -> Result:
        """Calls `work` between two steps, unless the engine is closed."""

        def check_and_work() -> Result:
            self.check_usable()
            return work()

        return self._lock.run(check_and_work)

    def advance(self, calls: Sequence[Call]) -> list[Any]:
        """Returns what each call reads. If others' steps have given none of them anything, it runs one step first."""

        def step_and_read() -> list[Any]:
            for call in calls:
                call.submit(self._add)
            if any(news := [call.read() for call in calls]) or not self._active:
                return news
            self._step()
            return [call.read() for call in calls]

        return self.run(step_and_read)

    def abandon(self, call: Call, *, wait: bool = True) -> None:
        """Frees a call's unfinished requests. Without `wait`, that is left to the next holder of the lock."""

        def remove() -> None:
            call.waiting.clear()
            self._remove(call.submitted)

        (self._lock.run_soon if wait else self._lock.defer)(remove)

    def close(self, release: Callable[[], None]) -> None:
        """Frees the KV cache and drops the core, after the step in progress. `release` then runs under the lock too."""

        def free() -> None:
            if self._core:
                self._core.sleep()
            for processor in self._active:
                processor.request.release()
            self._active, self._core = {}, None
            release()

        self._is_closed = True
        self._lock.run_soon(free)  # A signal handler may close the engine in the middle of its own thread's step.

    def _add(self, processor: OutputProcessor) -> None:
        self._active[processor] = None
        self.core.add_request(processor.request)

    def _step(self) -> None:
        try:
            self.core.step(idle_seconds=time.perf_counter() - self._stepped_at)
        finally:  # A step that ends in Ctrl-C may have finished some requests too.
            for processor in self._active:
                processor.update()
            self._remove([processor for processor in self._active if processor.completion])
            self._stepped_at = time.perf_counter()

    def _remove(self, processors: Iterable[OutputProcessor]) -> None:
        """Removes finished or abandoned requests. The core knows nothing of stop strings, so it must abort."""
        for processor in processors:
            if processor in self._active:
                self.core.abort(processor.request)
                del self._active[processor]
                processor.request.release()
