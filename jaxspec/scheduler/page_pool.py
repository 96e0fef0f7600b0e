"""Numbered places on the device, pages or slots, whose contents can be found again after their holders have left."""

import collections
from collections.abc import Iterable, Sequence


class PagePool:
    """A place is blank, held, or idle: nobody holds it, but it is remembered by a key until it is needed."""

    def __init__(self, places: Sequence[int]):
        self._blank = list(reversed(places))  # A stack: taking the latest leaves the rest of the memory untouched.
        self._idle: collections.OrderedDict[int, None] = collections.OrderedDict()  # The first is forgotten first.
        self._holders: dict[int, int] = {}
        self._places: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def free(self, apart_from: Iterable[int] = ()) -> int:
        return len(self._blank) + len(self._idle) - sum(place in self._idle for place in apart_from)

    def find(self, key: bytes) -> int | None:
        return self._places.get(key)

    def take(self, count: int) -> list[int]:
        """Places to write to."""
        places = [self._blank.pop() if self._blank else self._forget_oldest() for _ in range(count)]
        self.hold(places)
        return places

    def hold(self, places: Iterable[int]) -> None:
        for place in places:
            self._idle.pop(place, None)
            self._holders[place] = self._holders.get(place, 0) + 1

    def release(self, places: Sequence[int]) -> None:
        for place in reversed(places):  # A sequence's last pages are forgotten first: they are no use without the rest.
            self._holders[place] -= 1
            if self._holders[place]:
                continue
            del self._holders[place]
            if place in self._keys:
                self._idle[place] = None
            else:
                self._blank.append(place)

    def remember(self, key: bytes, place: int) -> None:
        """The place must not change from now on. If another has the same contents, that one stays."""
        if key not in self._places:
            self._places[key], self._keys[place] = place, key

    def _forget_oldest(self) -> int:
        place, _ = self._idle.popitem(last=False)
        del self._places[self._keys.pop(place)]
        return place
