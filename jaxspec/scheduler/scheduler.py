"""Decides which requests run next. Ordinary Python: all device work goes through the dispatcher."""

import collections
import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxspec.decoding import step
from jaxspec.engine.dispatcher import Dispatcher
from jaxspec.layers.kv_cache import pages_for
from jaxspec.sampling.sampler import Logprobs
from jaxspec.scheduler.depth import BatchShape
from jaxspec.scheduler.kv_cache_manager import KVCacheManager, PrefixCacheConfig, RunningRequest
from jaxspec.scheduler.request import Request

logger = logging.getLogger("jaxspec")
MOST_CHUNKS_IN_A_ROW = 8  # Prompts come first, which fills the batch, but must not starve the running requests.


class Flight(NamedTuple):
    """A dispatched step or prompt chunk whose results have not been read."""

    seats: list[RunningRequest]
    results: tuple[step.StepOutput, Logprobs | None]  # The second is for a chunk's prompt tokens.
    dispatched_at: float
    chunk_start: int | None = None
    shape: BatchShape | None = None  # Of a step.
    follows_catching_up: bool = False

    @property
    def depth(self) -> int:
        return self.results[0].tokens.shape[1] - 1


class Scheduler:
    def __init__(self, dispatcher: Dispatcher, reuse: PrefixCacheConfig | None):
        self._dispatcher, self._reuse, self._clock = dispatcher, reuse, dispatcher.runner.clock
        self._unfinished: dict[Request, None] = {}  # In order of arrival. All else can be rebuilt from this.
        self._waiting: collections.deque[Request]
        self._landed_at, self._chunks_in_a_row = 0.0, 0
        self._left_at, self._seconds_away = 0.0, 0.0  # Between two turns, as when a stream's reader pauses.
        self._at_work: list[RunningRequest] = []  # Whose pass is being dispatched or read, should the device fail.
        self._interrupt: KeyboardInterrupt | None = None
        self.start_afresh()

    def submit(self, requests: list[Request]) -> None:
        self._unfinished |= dict.fromkeys(requests)
        self._waiting.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        if cancelled := self._unfinished.keys() & requests:
            try:
                for request in cancelled:
                    del self._unfinished[request]
                self._waiting = collections.deque(request for request in self._waiting if request not in cancelled)
                for seat in [seat for seat in self._seats if seat.request in cancelled]:
                    self._release(seat)
            except BaseException:  # A second Ctrl-C.
                self.start_afresh()
                raise

    def advance(self) -> None:
        """Dispatches one prompt chunk or one step, then reads the one before it."""
        self._guard(self._advance)

    def warm_up(self, *, takes_audio: bool) -> None:
        self._guard(self._land)
        try:
            takes_snapshots = self._reuse is not None and self._reuse.needs_snapshot
            self._dispatcher.warm_up(takes_audio=takes_audio, takes_snapshots=takes_snapshots)
        except BaseException:
            self.start_afresh()
            raise

    def _guard(self, work: Callable[[], None]) -> None:
        self._interrupt, self._seconds_away = None, self._clock() - self._left_at
        try:
            try:
                work()
            except jax.errors.JaxRuntimeError as error:  # Such as no memory for one request's bucket.
                self._blame(error)
                self.start_afresh()
        except BaseException:
            self.start_afresh()
            raise
        self._left_at = self._clock()
        if self._interrupt:
            raise self._interrupt

    def _blame(self, error: Exception) -> None:
        """The requests of a failed pass try again one at a time. Only one that fails then is given up."""
        seats = self._at_work
        try:
            self._land()
        except jax.errors.JaxRuntimeError as earlier:  # It has spoilt the state for the pass after it.
            error, seats = earlier, self._at_work
        logger.warning("A pass with %d request(s) failed on the device: %s", len(seats), error)
        for request in (seat.request for seat in seats if not seat.request.finish_reason):
            if request.runs_alone:
                request.fail(f"The device could not run it: {error}")
            request.runs_alone = True

    def start_afresh(self) -> None:
        """After an interruption neither the device's state nor the books can be trusted. Tokens so far are kept."""
        self._unfinished = {request: None for request in self._unfinished if not request.finish_reason}
        self._waiting = collections.deque(self._unfinished)
        self._seats: list[RunningRequest] = []  # Oldest first.
        self._flight: Flight | None = None
        self.seating = KVCacheManager(self._dispatcher.layout, self._reuse)
        self._dispatcher.runner.reset()

    def _advance(self) -> None:
        self._grow()
        prompting = None
        if self._chunks_in_a_row < MOST_CHUNKS_IN_A_ROW or not self._decoding():
            # Prompts run one at a time, so that each can reuse the pages of those before it.
            prompting = next((seat for seat in self._seats if seat.next_chunk is not None), None) or self._admit()
        self._chunks_in_a_row = self._chunks_in_a_row + 1 if prompting else 0
        flight = self._prefill(prompting) if prompting else self._decode()
        # The device finds stops and limits itself, so this went out before the last one was read.
        self._land()
        self._flight = flight if self._seats else None
        if self._seats == [prompting] and self._seats[0].next_chunk is None and not self._waiting:
            self._land()  # A lone request's first token should not wait for the step to compile.

    def _grow(self) -> None:
        """Gives each seat the pages of its next step. When they run out, the newest request starts over later."""
        while sum(self._missing_pages(seat) for seat in self._seats) > self.seating.pages.free():
            if self._flight:
                self._land()
            else:
                self._waiting.appendleft(self._seats[-1].request)
                self._release(self._seats[-1])
        for seat in self._seats:
            seat.pages += self.seating.pages.take(self._missing_pages(seat))

    def _admit(self) -> RunningRequest | None:
        if not self._waiting or not (seat := self.seating.seat(self._waiting[0], self._pages(self._waiting[0], 1))):
            return None
        self._waiting.popleft().note_admission(seat.reused)
        self._seats.append(seat)
        self._at_work = [seat]
        self._dispatcher.admit(seat)
        return seat

    def _prefill(self, seat: RunningRequest) -> Flight | None:
        request, start = seat.request, seat.next_chunk or 0
        width = self._dispatcher.chunk_width(len(request.tokens) - start)
        if request.audio and request.audio.needs_encoding(start):
            self._land()  # Or the flight's time would include the encoding.
            request.encode_audio()
        if request.finish_reason:
            self._retire_if_finished(seat)
            return None
        began, self._at_work = self._clock(), [seat]
        if (spare := self.seating.slot_for_snapshot(seat, start, width)) is not None:
            self._dispatcher.copy_slot(seat.slot, spare)
        audio = request.audio.window(start, width + 1) if request.audio else None
        results = self._dispatcher.prefill(seat, start, width, audio)
        seat.next_chunk = start + width if start + width < len(request.tokens) else None
        self.seating.remember_pages(seat, min(start + width, len(request.tokens)))
        return Flight([seat], jax.copy_to_host_async(results), began, start)

    def _decoding(self) -> list[RunningRequest]:
        """The seats of the next step."""
        seats = [seat for seat in self._seats if seat.next_chunk is None]
        seats = [seat for seat in seats if len(seat.request.tokens) + self._flies(seat) < seat.request.max_length]
        return [seat for seat in seats if seat.request.runs_alone][:1] or seats

    def _decode(self) -> Flight | None:
        if not (seats := self._decoding()):
            return None
        began, self._at_work, dispatcher = self._clock(), seats, self._dispatcher
        shape, backlog = dispatcher.shape(seats), sum(seat.backlog for seat in seats)
        depth = dispatcher.depths.choose(shape, dispatcher.runner.longest_compilation, backlog)
        behind = [seat for seat in seats if depth and seat.backlog]
        for seat in behind:
            dispatcher.catch_up([seat])
        for seat in seats:
            seat.backlog = seat.backlog + 1 if dispatcher.runner.drafter_rests and not depth else 0
        outcome = jax.copy_to_host_async(dispatcher.decode(seats, shape, depth))
        return Flight(seats, (outcome, None), began, shape=shape, follows_catching_up=bool(behind))

    def _land(self) -> None:
        if self._flight is None:
            return
        flight, self._flight = self._flight, None
        self._at_work = flight.seats
        try:
            jax.block_until_ready(flight.results[0].tokens)
        except KeyboardInterrupt as interrupt:  # Most come here. Raising it a moment later saves the cache.
            self._interrupt = interrupt
        outcome, prompt_logprobs = jax.tree.map(np.asarray, flight.results)
        began, self._landed_at = max(flight.dispatched_at, self._landed_at), self._clock()
        self._inform_depths(flight, outcome, self._landed_at - began)
        for row, seat in enumerate(flight.seats):
            if seat not in self._seats:
                continue
            request = seat.request
            if prompt_logprobs is not None:
                request.record_prompt_logprobs(flight.chunk_start or 0, prompt_logprobs)
            request.record(outcome, row, flight.chunk_start is None)
            if flight.chunk_start is None:
                request.stats.decode_seconds += self._landed_at - began
                if flight.depth or not self._dispatcher.runner.drafter_rests:  # Or its pages have gaps.
                    self.seating.remember_pages(seat, len(request.tokens) - 1)
            else:
                request.stats.prompt_seconds += self._landed_at - began
            self._retire_if_finished(seat)

    def _inform_depths(self, flight: Flight, outcome: step.StepOutput, seconds: float) -> None:
        if flight.shape is not None:
            is_pure, live = not flight.follows_catching_up and self._seconds_away < seconds / 2, outcome.counts > 0
            counts = np.asarray(outcome.drafted)[live], np.asarray(outcome.accepted)[live]
            self._dispatcher.depths.record(flight.shape, flight.depth, *counts, seconds if is_pure else None)

    def _retire_if_finished(self, seat: RunningRequest) -> None:
        if seat.request.finish_reason:
            self._release(seat)
            del self._unfinished[seat.request]
            seat.request.drop_working_data()

    def _release(self, seat: RunningRequest) -> None:
        self._seats.remove(seat)
        self.seating.release(seat)

    def _flies(self, seat: RunningRequest) -> bool:
        return self._flight is not None and seat in self._flight.seats

    def _pages(self, request: Request, unread_tokens: int) -> int:
        return pages_for(min(len(request.tokens) + unread_tokens + self._dispatcher.depths.deepest, request.max_length))

    def _missing_pages(self, seat: RunningRequest) -> int:
        unread_tokens = self._flight.depth + 1 if self._flight and self._flies(seat) else 0
        return max(self._pages(seat.request, unread_tokens) - len(seat.pages), 0)
