"""Gives requests their slots and pages, and finds the prefixes that earlier requests left in the KV cache.

A slot is a request's row in the device state, and not a token's place in the KV cache as in vLLM. Sliding windows and
recurrent states live in the slot, and cannot be rewound to a page boundary. For such a model, a cached prefix also
needs a snapshot: a copy of the slot as it was at the prefix's end.
"""

import dataclasses
from typing import NamedTuple

from jaxspec.config import NULL_PAGE, PAGE_SIZE, CacheConfig
from jaxspec.scheduler.page_pool import PagePool
from jaxspec.scheduler.request import Request

# A chat template may end a prompt with a few tokens that the next turn leaves out, so a snapshot comes before them.
SNAPSHOT_MARGIN = 16
SNAPSHOT_SLOTS = 2  # Even a full batch keeps a snapshot of a shared prefix, and one of the latest prompt.


class PrefixCacheConfig(NamedTuple):
    """What prefix caching requires for one target and drafter. `Drafter` explains the first two fields."""

    lookahead: int
    lag: int
    needs_snapshot: bool

    @property
    def margin(self) -> int:
        """A request cannot resume within this many tokens of its end. The last token always runs, for its logits."""
        return max(self.lookahead, self.lag, 1)


@dataclasses.dataclass(eq=False)
class RunningRequest:
    """A request that has a slot and pages."""

    request: Request
    slot: int
    pages: list[int]
    reused: int  # The prefix cache supplied this many leading positions.
    snapshot: int | None  # This other slot holds the request's state at position `reused`.
    matched: int  # This many leading positions match cached pages, even if no snapshot made them usable.
    cached_pages: int  # This many of its leading pages are in the prefix cache.
    prefilled: int  # The prompt chunks that have been scheduled end at this position.
    prefill_length: int  # After a preemption, the output so far is prefilled along with the prompt.
    pending_tokens: int = 0  # Batches that are still in flight may add up to this many tokens.
    backlog: int = 0  # The drafter has skipped this many of the latest steps.

    @property
    def is_prefilling(self) -> bool:
        return self.prefilled < self.prefill_length


class KVCacheManager:
    def __init__(self, cache_config: CacheConfig, prefix_cache: PrefixCacheConfig | None):
        self.pages = PagePool(range(NULL_PAGE + 1, cache_config.pages + 1))
        self.slots = PagePool(range(cache_config.slots))
        self._prefix_cache, self._spare_slots = prefix_cache, cache_config.spare_slots

    def allocate(self, request: Request, page_count: int) -> RunningRequest | None:
        """Gives a request a slot and pages, cached ones first. Returns None if there is no room."""
        if self.slots.available() <= self._spare_slots:
            return None
        shared, snapshot, matched = self._longest_prefix(request)
        if page_count - len(shared) > self.pages.available(exclude=shared):
            return None
        self.pages.retain(shared)
        if snapshot is not None:  # Mark the snapshot as recently used, so that the allocation below does not evict it.
            self.slots.retain([snapshot])
            self.slots.free([snapshot])
        (slot,), reused = self.slots.allocate(1), len(shared) * PAGE_SIZE
        pages = shared + self.pages.allocate(page_count - len(shared))
        return RunningRequest(request, slot, pages, reused, snapshot, matched, len(shared), reused, len(request.tokens))

    def free(self, running: RunningRequest) -> None:
        # A batch in flight may still write to these pages, but it runs before any batch of their next owner.
        self.pages.free(running.pages)
        self.slots.free([running.slot])

    def cache_pages(self, running: RunningRequest, computed: int) -> None:
        """Adds to the prefix cache the pages that are complete once the target has run `computed` tokens."""
        if (config := self._prefix_cache) is None:
            return
        complete = min(computed - config.lag, len(running.request.tokens) - config.lookahead)
        while running.cached_pages < complete // PAGE_SIZE:
            page_hash = running.request.page_hash(running.cached_pages, config.lookahead)
            self.pages.cache(page_hash, running.pages[running.cached_pages])
            running.cached_pages += 1

    def snapshot_position(self, request: Request) -> int | None:
        """Returns the last position from which the next turn, sample or continuation could resume this request.

        It returns None if the model needs no snapshots.
        """
        if (config := self._prefix_cache) is None or not config.needs_snapshot:
            return None
        if request.continuation:
            return request.scored_positions.start + 1 - config.margin
        return len(request.tokens) - max(SNAPSHOT_MARGIN, config.lookahead)

    def allocate_snapshot(self, running: RunningRequest, span: range) -> int | None:
        """Returns a slot for a snapshot if the prompt ends in this span, or diverges there from a cached prompt."""
        start, near_end = span.start, self.snapshot_position(running.request)
        if (config := self._prefix_cache) is None or near_end is None or not start or start % PAGE_SIZE:
            return None
        if near_end not in span and running.matched not in span:
            return None
        page_hash = running.request.page_hash(start // PAGE_SIZE - 1, config.lookahead)
        if self.slots.lookup(page_hash) is not None:
            return None
        (slot,) = self.slots.allocate(1)
        self.slots.cache(page_hash, slot)
        self.slots.free([slot])
        return slot

    def _longest_prefix(self, request: Request) -> tuple[list[int], int | None, int]:
        """Returns the cached pages that the request can use, their snapshot, and the count of matching positions.

        Every position whose logits are needed is left to run: the scored ones, and the last, which chooses a token.
        """
        if (config := self._prefix_cache) is None:
            return [], None, 0
        pages: list[int] = []
        usable, snapshot = 0, None
        first_needed = min([*request.scored_positions[:1], len(request.tokens) - max(config.lookahead, 1)])
        for index in range(first_needed // PAGE_SIZE):
            page_hash = request.page_hash(index, config.lookahead)
            if (page := self.pages.lookup(page_hash)) is None:
                break
            pages.append(page)
            if (slot := self.slots.lookup(page_hash)) is not None or not config.needs_snapshot:
                usable, snapshot = len(pages), slot
        return pages[:usable], snapshot, len(pages) * PAGE_SIZE
