"""Decides which requests run, and in which pages. Ordinary Python: all device work goes through the runner."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxspec import step
from jaxspec.cache import NULL_PAGE, pages_for
from jaxspec.request import Request
from jaxspec.runner import Runner

FEWEST_TOP_LOGPROBS = 32


@dataclasses.dataclass(eq=False)
class Seat:
    """A running request's place on the device."""

    request: Request
    slot: int
    pages: list[int]
    next_chunk: int | None = 0  # Where its prompt pass goes on; None once it is decoding.


class Flight(NamedTuple):
    """A dispatched step whose outcome has not been read."""

    seats: list[Seat]
    outcome: step.Outcome
    dispatched_at: float


class Scheduler:
    def __init__(self, runner: Runner, depth: int, chunk_tokens: int):
        self._runner, self._layout = runner, runner.layout
        self._depth, self._chunk_tokens = depth, chunk_tokens
        self._waiting: collections.deque[Request] = collections.deque()
        self._seats: list[Seat] = []  # Oldest first.
        self._flight: Flight | None = None
        self._landed_at = 0.0
        self._cancelled: set[Request] = set()
        self._advancing = False
        self._free_all_pages()

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    def submit(self, requests: Iterable[Request]) -> None:
        self._waiting.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        self._cancelled.update(requests)
        if not self._advancing:  # The garbage collector may close an abandoned stream in the middle of a turn.
            self._drop_cancelled()

    def advance(self) -> None:
        """Runs one prompt chunk or one step. If that is interrupted, the running requests wait to start afresh."""
        try:
            self._advancing = True
            self._advance()
        except BaseException:
            unfinished = [seat.request for seat in self._seats if not seat.request.finish_reason]
            self._waiting.extendleft(reversed(unfinished))
            self._seats, self._flight = [], None
            self._free_all_pages()
            self._runner.reset()
            raise
        finally:
            self._drop_cancelled()
            self._advancing = False

    def _drop_cancelled(self) -> None:
        cancelled, self._cancelled = self._cancelled, set()
        if cancelled:
            self._waiting = collections.deque(request for request in self._waiting if request not in cancelled)
            for seat in [seat for seat in self._seats if seat.request in cancelled]:
                self._release(seat)

    def _advance(self) -> None:
        self._grow()
        self._admit()
        if seat := next((seat for seat in self._seats if seat.next_chunk is not None), None):
            self._land()
            self._prefill(seat)
            return
        # The device finds stops and limits itself, so the next step can go out before this one is read.
        flight = self._decode()
        self._land()
        self._flight = flight if self._seats else None

    def _grow(self) -> None:
        """Gives each seat the pages of its next step. When they run out, the newest request starts over later."""
        while sum(self._missing_pages(seat) for seat in self._seats) > len(self._free_pages):
            if self._flight:
                self._land()
            else:
                self._waiting.appendleft(self._seats[-1].request)
                self._release(self._seats[-1])
        for seat in self._seats:
            seat.pages += self._take_pages(self._missing_pages(seat))

    def _admit(self) -> None:
        while self._waiting and len(self._seats) < self._layout.slots:
            request = self._waiting[0]
            pages = self._pages_needed(request, unread_tokens=1)
            if pages > len(self._free_pages):
                return
            slot = min(set(range(self._layout.slots)) - {seat.slot for seat in self._seats})
            self._seats.append(Seat(self._waiting.popleft(), slot, self._take_pages(pages)))
            row = request.device_row(self._layout.max_context, self._runner.vocab_size)
            self._runner(step.admit, np.int32(slot), row)

    def _prefill(self, seat: Seat) -> None:
        request, start, width = seat.request, seat.next_chunk or 0, self._chunk_tokens
        request.stats.prompt_seconds += request.audio.encode() if request.audio else 0
        began = self._runner.clock()
        audio = request.audio and request.audio.window(start, width + 1)
        outcome, hidden = self._runner(
            step.prefill, self._batch([seat]), np.array([start], np.int32), audio, bucket=self._bucket([seat], width)
        )
        if request.needs_prompt_logprobs:
            following = np.array(request.tokens[start + 1 : start + 1 + width], np.int32)
            following = np.pad(following, (0, width - len(following)))[None]
            top = self._top_width(request.params.prompt_logprobs or 0)
            logprobs = self._runner(step.score_prompt, hidden, following, top=top)
            request.record_prompt_logprobs(start, jax.device_get(logprobs))
        seat.next_chunk = start + width if start + width < len(request.tokens) else None
        self._record(seat, jax.device_get(outcome), row=0)
        request.stats.prompt_seconds += self._runner.clock() - began

    def _decode(self) -> Flight | None:
        seats = [seat for seat in self._seats if len(seat.request.tokens) + self._flies(seat) < seat.request.max_length]
        if not seats:
            return None
        began = self._runner.clock()
        outcome = self._runner(step.decode, self._batch(seats), bucket=self._bucket(seats, self._depth + 1))
        return Flight(seats, jax.copy_to_host_async(outcome), began)

    def _land(self) -> None:
        if self._flight is None:
            return
        flight, self._flight = self._flight, None
        outcome = jax.device_get(flight.outcome)
        began, self._landed_at = max(flight.dispatched_at, self._landed_at), self._runner.clock()
        for row, seat in enumerate(flight.seats):
            if seat in self._seats:
                seat.request.stats.decode_seconds += self._landed_at - began
                self._record(seat, outcome, row)

    def _record(self, seat: Seat, outcome: step.Outcome, row: int) -> None:
        seat.request.record(outcome, row)
        if seat.request.finish_reason:
            seat.request.audio = None  # A long batch must not keep every clip's frames.
            self._release(seat)

    def _release(self, seat: Seat) -> None:
        # A step in flight may still write these pages, but it runs before anything that their next owner dispatches.
        self._seats.remove(seat)
        self._free_pages += reversed(seat.pages)

    def _flies(self, seat: Seat) -> bool:
        return self._flight is not None and seat in self._flight.seats

    def _pages_needed(self, request: Request, unread_tokens: int) -> int:
        return pages_for(min(len(request.tokens) + unread_tokens + self._depth, request.max_length))

    def _missing_pages(self, seat: Seat) -> int:
        return max(self._pages_needed(seat.request, self._flies(seat) * (self._depth + 1)) - len(seat.pages), 0)

    def _take_pages(self, count: int) -> list[int]:
        return [self._free_pages.pop() for _ in range(count)]

    def _free_all_pages(self) -> None:
        # A stack: reusing the latest pages leaves the rest of the pool's memory untouched.
        self._free_pages = list(range(self._layout.pages, NULL_PAGE, -1))

    def _batch(self, seats: list[Seat]) -> step.Batch:
        size = min(_next_power_of_two(len(seats)), self._layout.slots)
        slots = np.full(size, self._layout.slots, np.int32)
        page_table = np.full((size, self._layout.table_width), NULL_PAGE, np.int32)
        for row, seat in enumerate(seats):
            slots[row], page_table[row, : len(seat.pages)] = seat.slot, seat.pages
        return step.Batch._make([slots, page_table])

    def _bucket(self, seats: list[Seat], width: int) -> step.Bucket:
        if not any(seat.request.needs_full_logits for seat in seats):
            return step.Bucket(width, None)
        return step.Bucket(width, self._top_width(max(seat.request.params.logprobs or 0 for seat in seats)))

    def _top_width(self, asked: int) -> int:
        return min(_next_power_of_two(max(asked, FEWEST_TOP_LOGPROBS)), self._runner.vocab_size)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
