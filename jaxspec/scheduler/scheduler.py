"""Chooses the next batch, which is one prompt chunk or one decode step, and applies each batch's results.

A batch is scheduled while the one before it is still running. That works because the device finds stop tokens and
length limits itself, and because each request has pages for all the tokens that the batch in flight may add.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.config import CacheConfig, pages_for
from jaxspec.scheduler.buckets import BatchShape, Buckets
from jaxspec.scheduler.depth import DepthController
from jaxspec.scheduler.kv_cache_manager import KVCacheManager, PrefixCacheConfig, RunningRequest
from jaxspec.scheduler.request import Request, RequestOutput

MOST_CHUNKS_IN_A_ROW = 8  # Prompts go first, which fills the batch, but they must not starve the running requests.


class SchedulerOutput(NamedTuple):
    """One batch for the model runner."""

    rows: list[RunningRequest]
    shape: BatchShape
    width: int  # The target runs this many tokens of each row: a chunk, or depth + 1.
    chunk_start: int | None = None  # This is None for a decode step.
    # Before the forward pass, the runner does these three things in order:
    admitted: Sequence[RunningRequest] = ()  # These requests are written to their slots.
    slot_copies: Sequence[tuple[int, int]] = ()  # Snapshots are restored or taken, from one slot to another.
    catching_up: Sequence[RunningRequest] = ()  # The drafter runs the tokens that it skipped in these requests.

    @property
    def most_new_tokens(self) -> int:
        return self.width if self.chunk_start is None else 1


class Scheduler:
    def __init__(
        self,
        cache_config: CacheConfig,
        prefix_cache: PrefixCacheConfig | None,
        buckets: Buckets,
        depths: DepthController,
        drafter_rests: bool,
    ):
        self._cache_config, self._prefix_cache, self._buckets = cache_config, prefix_cache, buckets
        self._depths, self._drafter_rests = depths, drafter_rests
        self._unfinished: dict[Request, None] = {}  # This is in order of arrival. `reset` rebuilds all else from it.
        self._chunks_in_a_row = 0
        self.reset()

    def reset(self) -> None:
        """Forgets the KV cache, and queues every unfinished request again with the tokens that it has so far."""
        self._unfinished = {request: None for request in self._unfinished if not request.finish_reason}
        for request in self._unfinished:
            request.rebuild_tokens()
        self.waiting = collections.deque(self._unfinished)
        self.running: list[RunningRequest] = []  # The oldest comes first.
        self.kv_cache = KVCacheManager(self._cache_config, self._prefix_cache)

    def add_request(self, request: Request) -> None:
        self._unfinished[request] = None
        self.waiting.append(request)

    def abort(self, request: Request) -> None:
        """Removes a request and frees its pages. It does nothing if the request has already left."""
        if request in self._unfinished:
            del self._unfinished[request]
            if request in self.waiting:
                self.waiting.remove(request)
            for running in [running for running in self.running if running.request is request]:
                self._free(running)

    def schedule(self, compile_seconds: float) -> SchedulerOutput | None:
        """Returns the next batch, or None if nothing can run until the batch in flight has been fetched.

        `compile_seconds` is how long a step at a new depth may take to compile.
        """
        if not self._reserve_pages():
            return None
        decoding, prefilling = self._ready_to_decode(), None
        if self._chunks_in_a_row < MOST_CHUNKS_IN_A_ROW or not decoding:
            # Prompts run one at a time, so that each can reuse the pages of those before it.
            prefilling = next((running for running in self.running if running.is_prefilling), None) or self._admit()
        self._chunks_in_a_row = self._chunks_in_a_row + 1 if prefilling else 0
        if not prefilling and not decoding:
            return None
        batch = self._schedule_chunk(prefilling) if prefilling else self._schedule_step(decoding, compile_seconds)
        for running in batch.rows:
            running.pending_tokens += batch.most_new_tokens
        return batch

    def update(self, batch: SchedulerOutput, outputs: list[RequestOutput], idle_seconds: float = 0) -> None:
        """Appends a batch's results to its requests. The host was away for `idle_seconds` while the batch ran."""
        is_step, seconds = batch.chunk_start is None, outputs[0].seconds
        if is_step:
            is_pure_step_time = not batch.catching_up and idle_seconds < seconds / 2
            counts = [(row.drafted, row.accepted) for row in outputs if row.token_ids]
            self._depths.record(batch.shape, batch.width - 1, counts, seconds if is_pure_step_time else None)
        for running, row in zip(batch.rows, outputs, strict=True):
            if running not in self.running:  # It finished or was aborted after this batch was scheduled.
                continue
            running.pending_tokens -= batch.most_new_tokens
            running.request.append(row)
            if not is_step:
                self.kv_cache.cache_pages(running, running.prefilled)
            # A drafter that rests is skipped at depth 0 and writes no KV, so those pages must not be cached.
            elif batch.width > 1 or not self._drafter_rests:
                self.kv_cache.cache_pages(running, len(running.request.tokens) - 1)
            if row.finish_reason:
                self.abort(running.request)
            elif is_step and not row.token_ids:  # Its caller would otherwise wait forever.
                self.fail(running.request, "The device ended it for no known reason. This is a fault in jaxspec.")

    def fail(self, request: Request, reason: str) -> None:
        request.append(RequestOutput(finish_reason="error", error=reason))
        self.abort(request)

    def isolate(self, batch: SchedulerOutput, reason: str) -> None:
        """Makes the requests of a failed batch run one at a time. One that already ran alone fails."""
        for request in (running.request for running in batch.rows if running in self.running):
            if request.runs_alone:
                self.fail(request, reason)
            request.runs_alone = True

    def _reserve_pages(self) -> bool:
        """Gives each running request the pages for its next step, and preempts the newest if there are too few.

        Returns False if there are too few while a batch is in flight, since that batch may yet free some.
        """
        while sum(map(self._missing_pages, self.running)) > self.kv_cache.pages.available():
            if any(running.pending_tokens for running in self.running):
                return False
            self.waiting.appendleft(self.running[-1].request)
            self._free(self.running[-1])
        for running in self.running:
            running.pages += self.kv_cache.pages.allocate(self._missing_pages(running))
        return True

    def _admit(self) -> RunningRequest | None:
        if not self.waiting:
            return None
        for earlier in self.running:  # A chunk in flight runs before the new request does, so it can be shared already.
            self.kv_cache.cache_pages(earlier, earlier.prefilled)
        if running := self.kv_cache.allocate(self.waiting[0], self._pages_needed(self.waiting[0], 1)):
            self.waiting.popleft()
            self.running.append(running)
        return running

    def _schedule_chunk(self, running: RunningRequest) -> SchedulerOutput:
        start, is_new = running.prefilled, running.prefilled == running.reused
        width = self._buckets.chunk_width(running.prefill_length - start)
        running.prefilled = min(start + width, running.prefill_length)
        copies = [(running.snapshot, running.slot)] if is_new and running.snapshot is not None else []
        if (snapshot := self.kv_cache.allocate_snapshot(running, start, width)) is not None:
            copies.append((running.slot, snapshot))
        shape = self._buckets.shape_of([running.request])._replace(rows=1)
        return SchedulerOutput([running], shape, width, start, [running] * is_new, copies)

    def _schedule_step(self, rows: list[RunningRequest], compile_seconds: float) -> SchedulerOutput:
        shape = self._buckets.shape_of([running.request for running in rows])
        depth = self._depths.choose(shape, compile_seconds, sum(running.backlog for running in rows))
        catching_up = [running for running in rows if depth and running.backlog]
        for running in rows:
            running.backlog = running.backlog + 1 if self._drafter_rests and not depth else 0
        return SchedulerOutput(rows, shape, depth + 1, catching_up=catching_up)

    def _ready_to_decode(self) -> list[RunningRequest]:
        """Returns the requests for the next step. It leaves out those that the batch in flight is sure to finish."""
        rows = [
            running
            for running in self.running
            if not running.is_prefilling
            and len(running.request.tokens) + min(running.pending_tokens, 1) < running.request.max_length
        ]
        return [running for running in rows if running.request.runs_alone][:1] or rows

    def _free(self, running: RunningRequest) -> None:
        self.running.remove(running)
        self.kv_cache.free(running)

    def _pages_needed(self, request: Request, pending_tokens: int) -> int:
        return pages_for(min(len(request.tokens) + pending_tokens + self._depths.deepest, request.max_length))

    def _missing_pages(self, running: RunningRequest) -> int:
        return max(self._pages_needed(running.request, running.pending_tokens) - len(running.pages), 0)
