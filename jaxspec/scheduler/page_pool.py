"""Allocates the ids of KV cache pages, and keeps cached pages until their space is needed. It serves slots too."""

import collections
from collections.abc import Iterable, Sequence


class PagePool:
    """A page is free, in use, or evictable. An evictable page has no user, but `lookup` still finds it by its hash."""

    def __init__(self, pages: Sequence[int]):
        # This is a stack. Reusing the latest page leaves the rest of the pool untouched, and so uncommitted on a CPU.
        self._free = list(reversed(pages))
        self._evictable: collections.OrderedDict[int, None] = collections.OrderedDict()  # The oldest comes first.
        self._ref_counts: dict[int, int] = {}
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    def available(self, exclude: Iterable[int] = ()) -> int:
        return len(self._free) + len(self._evictable) - sum(page in self._evictable for page in exclude)

    def lookup(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def allocate(self, count: int) -> list[int]:
        pages = [self._free.pop() if self._free else self._evict_oldest() for _ in range(count)]
        self.retain(pages)
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._evictable.pop(page, None)
            self._ref_counts[page] = self._ref_counts.get(page, 0) + 1

    def free(self, pages: Sequence[int]) -> None:
        # A sequence's last pages are evicted first, because they are useless without the pages before them.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def cache(self, page_hash: bytes, page: int) -> None:
        """Lets `lookup` find a page, which must not change from now on. An earlier page with that hash stays."""
        if page_hash not in self._page_by_hash:
            self._page_by_hash[page_hash], self._hash_by_page[page] = page, page_hash

    def _evict_oldest(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_by_hash[self._hash_by_page.pop(page)]
        return page
