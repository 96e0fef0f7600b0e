"""Chooses the next batch, which is one prompt chunk or one decode step, and applies each batch's results.

A batch is scheduled while the one before it is still running. That works because the device finds stop tokens and
length limits itself, and because each request has pages for all the tokens that the batch in flight may add.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.config import PAGE_SIZE, CacheConfig, pages_for
from jaxspec.scheduler.buckets import NARROW_CHUNK, BatchShape, Buckets
from jaxspec.scheduler.depth import DepthController
from jaxspec.scheduler.kv_cache_manager import KVCacheManager, PrefixCacheConfig, RunningRequest
from jaxspec.scheduler.request import Request, RequestOutput

# Chunks that end a prompt go before decode steps, because they fill the batch, but they must not starve it.
MOST_CHUNKS_IN_A_ROW = 8
SOLO_BACKOFF = 4  # Each further device error multiplies a request's solo steps by this, in case batching is the cause.


class SchedulerOutput(NamedTuple):
    """One batch for the model runner."""

    rows: list[RunningRequest]  # In a packed chunk, each of these takes one or more of the shape's rows.
    shape: BatchShape
    width: int  # The target runs this many tokens of each of the shape's rows. A decode step has at least depth + 1.
    spans: Sequence[range] = ()  # A prompt chunk runs these positions of each request. A decode step has no spans.
    # Before the forward pass, the runner does these three things in order:
    admitted: Sequence[RunningRequest] = ()  # These requests are written to their slots.
    slot_copies: Sequence[tuple[int, int]] = ()  # Snapshots are restored or taken, from one slot to another.
    catching_up: Sequence[RunningRequest] = ()  # The drafter runs the tokens that it skipped in these requests.
    depth: int = 0  # A decode step verifies at most this many drafts of each row. The rest of its width is padding.

    @property
    def most_new_tokens(self) -> int:
        return 1 if self.spans else self.depth + 1

    @property
    def has_grammar(self) -> bool:
        """Such a batch may verify more than `depth` drafts, and is fetched before the next one is scheduled."""
        return any(running.request.constraint for running in self.rows)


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
        self._chunks_before_step = MOST_CHUNKS_IN_A_ROW
        self._idle_rows = 0  # This sums the free slots over the steps since the last chunk, while requests waited.
        self._was_solo_step = False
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
        decoding, batch = self._ready_to_decode(), None
        if not decoding or (self._chunks_before_step and not self._waits_to_fill_a_chunk(len(decoding))):
            batch = self._schedule_chunk()
        if batch:
            # A long prompt takes turns with the running requests, a chunk and a step at a time.
            self._chunks_before_step = 0 if batch.rows[0].is_prefilling else max(self._chunks_before_step - 1, 0)
            self._idle_rows = 0
        elif decoding:
            batch = self._schedule_step(decoding, compile_seconds)
            self._chunks_before_step = MOST_CHUNKS_IN_A_ROW
            self._idle_rows += self._free_slots if self.waiting else 0
        else:
            return None
        for running in batch.rows:
            running.pending_tokens += batch.most_new_tokens
        return batch

    def update(self, batch: SchedulerOutput, outputs: list[RequestOutput], idle_seconds: float = 0) -> None:
        """Appends a batch's results to its requests. The host was away for `idle_seconds` while the batch ran."""
        is_step, seconds = not batch.spans, outputs[0].seconds
        if is_step:
            has_extra_drafts = any(row.drafted > batch.depth for row in outputs)  # A grammar forced them.
            is_pure_step_time = not batch.catching_up and not has_extra_drafts and idle_seconds < seconds / 2
            live = (row for row in outputs if row.token_ids)
            counts = [(min(row.drafted, batch.depth), min(row.accepted, batch.depth)) for row in live]
            self._depths.record(batch.shape, batch.depth, counts, seconds if is_pure_step_time else None)
        for running, row in zip(batch.rows, outputs, strict=True):
            if running not in self.running:  # It finished or was aborted after this batch was scheduled.
                continue
            running.pending_tokens -= batch.most_new_tokens
            running.request.append(row)
            running.request.solo_steps = max(running.request.solo_steps - is_step, 0)
            if not is_step:
                self.kv_cache.cache_pages(running, running.prefilled)
            # A drafter that rests is skipped at depth 0 and writes no KV, so those pages must not be cached.
            elif batch.depth or not self._drafter_rests:
                unseen = sum(row.forced)  # The drafter may not have run these yet.
                self.kv_cache.cache_pages(running, len(running.request.tokens) - 1 - unseen)
            if row.finish_reason:
                self.abort(running.request)
            elif is_step and not row.token_ids:  # Its caller would otherwise wait forever.
                self.fail(running.request, "The device ended it for no known reason. This is a fault in jaxspec.")

    def fail(self, request: Request, reason: str) -> None:
        request.append(RequestOutput(finish_reason="error", error=reason))
        self.abort(request)

    def isolate(self, batch: SchedulerOutput, reason: str) -> None:
        """Makes the requests of a failed batch run alone for a while. One that already ran alone fails."""
        for request in (running.request for running in batch.rows if running in self.running):
            if request.solo_steps:
                self.fail(request, reason)
            request.solo_steps = SOLO_BACKOFF**request.device_errors
            request.device_errors += 1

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

    @property
    def _free_slots(self) -> int:
        return self._cache_config.max_batch - len(self.running)

    def _waits_to_fill_a_chunk(self, batch_size: int) -> bool:
        """Returns whether to keep the free slots until more are free, so that several prompts can share a chunk.

        A chunk costs about as much as a step, so the wait ends once the free slots have missed a whole batch of rows.
        """
        if not self._buckets.chunk_shapes(packed=True) or any(running.is_prefilling for running in self.running):
            return False
        tokens = sum(len(request.tokens) for request in itertools.islice(self.waiting, self._free_slots))
        could_hold_more = len(self.waiting) > self._free_slots and tokens < self._buckets.chunk_tokens
        return could_hold_more and self._idle_rows < batch_size

    def _admit(self) -> RunningRequest | None:
        if not self.waiting:
            return None
        # A chunk's keys are written before anything attends to them, so its pages can be shared once it is scheduled.
        for earlier in self.running:
            self.kv_cache.cache_pages(earlier, earlier.prefilled)
        if running := self.kv_cache.allocate(self.waiting[0], self._pages_needed(self.waiting[0], 1)):
            self.waiting.popleft()
            self.running.append(running)
        return running

    def _schedule_chunk(self) -> SchedulerOutput | None:
        """Fills a chunk with prompts, in order of arrival. Only the last of them may be left unfinished."""
        rows: list[RunningRequest] = []
        spans, admitted, copies, room = [], [], [], self._buckets.chunk_tokens
        running = next((running for running in self.running if running.is_prefilling), None) or self._admit()
        while running:
            span = range(running.prefilled, min(running.prefilled + room, running.prefill_length))
            if early_end := self._early_end(running.request, span):
                span = range(span.start, early_end)
            if span.start == running.reused:
                admitted.append(running)
                copies += [] if running.snapshot is None else [(running.snapshot, running.slot)]
            if (snapshot := self.kv_cache.allocate_snapshot(running, span)) is not None:
                copies.append((running.slot, snapshot))
            running.prefilled = span.stop
            rows.append(running)
            spans.append(span)
            room = 0 if early_end else self._buckets.room_beside([*map(len, spans)])
            running = self._admit() if running.request.may_share_a_chunk and self._next_may_join(room) else None
        if not rows:
            return None
        row_count, width = self._buckets.chunk_shape([*map(len, spans)], packed=bool(early_end))
        shape = self._buckets.shape_of([running.request for running in rows])._replace(rows=row_count)
        return SchedulerOutput(rows, shape, width, spans, admitted, copies)

    def _early_end(self, request: Request, span: range) -> int | None:
        """Returns where to end a chunk so that the next one takes a snapshot just before a scored continuation.

        The device runs whole rows, so only a packed chunk can end early, and only after one of its rows.
        """
        position, shapes = self.kv_cache.snapshot_position(request), self._buckets.chunk_shapes(packed=True)
        if position is None or position not in span or not shapes or not request.may_share_a_chunk:
            return None
        end = position - (position - span.start) % shapes[0][1]
        # The extra chunk must save the other continuations more tokens than it costs.
        saved = (end - span.start) * request.later_continuations
        return end if saved >= min(NARROW_CHUNK, self._buckets.chunk_tokens) and end % PAGE_SIZE == 0 else None

    def _next_may_join(self, room: int) -> bool:
        """Returns whether the first waiting request should start in a chunk that has room for this many more tokens."""
        if not room or not self.waiting or not self.waiting[0].may_share_a_chunk:
            return False
        # A prompt that takes the last free slot must fit, or the rest of it would need a chunk to itself.
        return self._free_slots > 1 or len(self.waiting[0].tokens) <= room

    def _schedule_step(self, rows: list[RunningRequest], compile_seconds: float) -> SchedulerOutput:
        # Requests that must run alone take turns with one another, and with the batch of all the others.
        others = [running for running in rows if not running.request.solo_steps]
        self._was_solo_step = len(others) < len(rows) and not (self._was_solo_step and others)
        rows = [max(rows, key=lambda running: running.request.solo_steps)] if self._was_solo_step else others
        shape = self._buckets.shape_of([running.request for running in rows])
        depth = self._depths.choose(shape, compile_seconds, sum(running.backlog for running in rows))
        catching_up = [running for running in rows if depth and running.backlog]
        for running in rows:
            running.backlog = running.backlog + 1 if self._drafter_rests and not depth else 0
        width = self._depths.program_for(shape, depth) + 1
        return SchedulerOutput(rows, shape, width, catching_up=catching_up, depth=depth)

    def _ready_to_decode(self) -> list[RunningRequest]:
        """Returns the requests for the next step. It leaves out those that the batch in flight is sure to finish."""
        return [
            running
            for running in self.running
            if not running.is_prefilling
            and len(running.request.tokens) + min(running.pending_tokens, 1) < running.request.max_length
        ]

    def _free(self, running: RunningRequest) -> None:
        self.running.remove(running)
        self.kv_cache.free(running)

    def _pages_needed(self, request: Request, pending_tokens: int) -> int:
        return pages_for(min(len(request.tokens) + pending_tokens + self._depths.deepest, request.max_length))

    def _missing_pages(self, running: RunningRequest) -> int:
        return max(self._pages_needed(running.request, running.pending_tokens) - len(running.pages), 0)
