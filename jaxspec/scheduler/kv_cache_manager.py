"""Gives requests their slots and pages, and lets them start from what earlier requests left there."""

import dataclasses
from typing import NamedTuple, Self

import jax

from jaxspec.decoding import step
from jaxspec.layers.kv_cache import NULL_PAGE, PAGE_SIZE, CacheConfig, holds_history_in_slots
from jaxspec.scheduler.page_pool import PagePool
from jaxspec.scheduler.request import Request

# A chat template may end a prompt with a few tokens that the next turn leaves out, so a snapshot keeps clear of them.
SNAPSHOT_MARGIN = 16
SNAPSHOT_SLOTS = 2  # Even a full batch keeps one of a shared beginning, and one of the latest prompt.


class PrefixCacheConfig(NamedTuple):
    """What reusing a prefix takes, for one target and drafter. See `Drafter` for the first two."""

    lookahead: int
    lag: int
    needs_snapshot: bool  # Pages are not enough: sliding windows or recurrent states lie in the slot.

    @classmethod
    def of(cls, models: step.Models, layout: CacheConfig) -> Self | None:
        """None for a drafter whose state may depend on having observed every token."""
        paged = dataclasses.replace(layout, pages=1)  # With none, every layer would look like a sliding one.
        state, drafter = jax.eval_shape(lambda: step.init_state(models, paged)), models.drafter
        if drafter.lookahead is None and jax.tree.leaves(state.draft):
            return None
        parts = jax.tree.leaves(state, is_leaf=holds_history_in_slots)
        return cls(drafter.lookahead or 0, drafter.lag, any(map(holds_history_in_slots, parts)))


@dataclasses.dataclass(eq=False)
class RunningRequest:
    """A running request's place on the device."""

    request: Request
    slot: int
    pages: list[int]
    reused: int  # Leading positions that it need not compute.
    snapshot: int | None  # Another slot, from which it must copy its state at that position.
    matched: int  # Leading positions that it shares with an earlier request, even if no snapshot made them usable.
    next_chunk: int | None  # Where its prompt pass goes on; None once it is decoding.
    remembered_pages: int
    backlog: int = 0  # The latest steps, through which its drafter has rested.


class KVCacheManager:
    def __init__(self, layout: CacheConfig, reuse: PrefixCacheConfig | None):
        self.pages, self.slots = PagePool(range(NULL_PAGE + 1, layout.pages + 1)), PagePool(range(layout.slots))
        self._reuse, self._spare_slots = reuse, layout.spare_slots

    def seat(self, request: Request, page_count: int) -> RunningRequest | None:
        """None if there is no room."""
        if self.slots.free() <= self._spare_slots:
            return None
        shared, snapshot, matched = self._longest_prefix(request)
        if page_count - len(shared) > self.pages.free(apart_from=shared):
            return None
        self.pages.hold(shared)
        if snapshot is not None:  # It becomes the newest, so another slot is taken.
            self.slots.hold([snapshot])
            self.slots.release([snapshot])
        (slot,), reused = self.slots.take(1), len(shared) * PAGE_SIZE
        pages = shared + self.pages.take(page_count - len(shared))
        return RunningRequest(request, slot, pages, reused, snapshot, matched * PAGE_SIZE, reused, len(shared))

    def release(self, seat: RunningRequest) -> None:
        # A step in flight may still write there, but it runs before anything that the next owner dispatches.
        self.pages.release(seat.pages)
        self.slots.release([seat.slot])

    def remember_pages(self, seat: RunningRequest, processed: int) -> None:
        """Offers others the pages that are complete once the target has run the first `processed` tokens."""
        if self._reuse is None:
            return
        settled = min(processed - self._reuse.lag, len(seat.request.tokens) - self._reuse.lookahead)
        while seat.remembered_pages < settled // PAGE_SIZE:
            key = seat.request.page_hash(seat.remembered_pages, self._reuse.lookahead)
            self.pages.remember(key, seat.pages[seat.remembered_pages])
            seat.remembered_pages += 1

    def slot_for_snapshot(self, seat: RunningRequest, start: int, width: int) -> int | None:
        """A free slot to copy the seat's state to, if this chunk holds its prompt's end or a parting of ways."""
        if self._reuse is None or not self._reuse.needs_snapshot or not start or start % PAGE_SIZE:
            return None
        latest = len(seat.request.tokens) - max(SNAPSHOT_MARGIN, self._reuse.lookahead)
        if not any(start <= position < start + width for position in (latest, seat.matched)):
            return None
        key = seat.request.page_hash(start // PAGE_SIZE - 1, self._reuse.lookahead)
        if self.slots.find(key) is not None:
            return None
        (slot,) = self.slots.take(1)
        self.slots.remember(key, slot)
        self.slots.release([slot])
        return slot

    def _longest_prefix(self, request: Request) -> tuple[list[int], int | None, int]:
        """Its pages, the slot with the rest of its state, and the count of matching pages. A token is left to run."""
        if self._reuse is None or request.needs_prompt_logprobs:
            return [], None, 0
        pages: list[int] = []
        usable, snapshot = 0, None
        for index in range((len(request.tokens) - max(self._reuse.lookahead, 1)) // PAGE_SIZE):
            key = request.page_hash(index, self._reuse.lookahead)
            if (page := self.pages.find(key)) is None:
                break
            pages.append(page)
            if (slot := self.slots.find(key)) is not None or not self._reuse.needs_snapshot:
                usable, snapshot = len(pages), slot
        return pages[:usable], snapshot, len(pages)
