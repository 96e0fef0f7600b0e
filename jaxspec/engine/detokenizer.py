"""Decodes output tokens as they arrive, and finds stop strings in the text."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxspec.inputs.text import Tokenizer

REPLACEMENT = "\ufffd"  # A tokenizer decodes invalid bytes and unfinished characters as this.
MOST_UNFINISHED = 3  # An unfinished character has at most this many bytes, and each may decode as one REPLACEMENT.
MAX_PENDING = 24  # Each new token decodes the pending ones again, so they are limited.


class Match(NamedTuple):
    """A stop string's place in the output."""

    start: int
    end: int


class StopString:
    """Finds one stop string in text that arrives in parts."""

    def __init__(self, text: str):
        self.text = text
        self._tail = ""  # This is the longest ending of the text so far that the stop string may continue.
        self.tail_offsets: list[int] = []  # This has the place in the output of each character of the tail.

    def find(self, new: str, offsets: Sequence[int]) -> Match | None:
        """Reads on. Returns the first match that ends in `new`, if there is one."""
        tail, offsets = self._tail + new, [*self.tail_offsets, *offsets]
        starts = range(max(len(tail) - len(self.text) + 1, 0), len(tail) + 1)
        start = next(at for at in starts if self.text.startswith(tail[at:]))
        self._tail, self.tail_offsets = tail[start:], offsets[start:]
        if (at := tail.find(self.text)) < 0:
            return None
        return Match(offsets[at], offsets[at + len(self.text) - 1] + 1)


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        stops: Sequence[str],
        prompt: list[int],
        *,
        skip_special_tokens: bool = True,
        include_stop: bool = False,
    ):
        self.text = ""
        self.stopped = False
        self.dropped = ""  # This is what a stop string or a stop token took off the end of the tokens' text.
        self._skips_special_tokens, self._includes_stop = skip_special_tokens, include_stop
        self._ends: list[int] = []  # This is the text's length after each token, before any stop string cut the text.
        self._skipped: dict[int, str] = {}  # With stop strings, this has the special tokens at each place in the text.
        self._tokenizer: Tokenizer = tokenizer
        self._stops = [StopString(stop) for stop in stops]
        # A token's text can depend on the tokens before it, so new tokens are decoded behind the latest decoded ones.
        self._context: list[int] = []
        self._pending: list[int] = []  # These tokens follow the context, and end inside a character.
        self._decoded = ""  # This is the text of the context and the pending tokens.
        self._taken = 0  # This many of its characters are in `text` already, or belong to the prompt.
        if tokenizer is not None:
            self._set_context(self._end_of_prompt(prompt))

    @property
    def safe_text(self) -> str:
        """The text without any ending that may turn out to start a stop string, and so be cut off."""
        if self._includes_stop:
            return self.text
        return self.text[: min((stop.tail_offsets[0] for stop in self._stops if stop.tail_offsets), default=None)]

    def add(self, token: int, may_stop: bool, is_stop_token: bool = False) -> None:
        """By default a stop token adds no text. If it is a special token, it may still complete a stop string."""
        if self._tokenizer is not None:
            decoded = self._decode([*self._context, *self._pending, token])
            is_dropped = is_stop_token and not self._includes_stop
            if (is_dropped or decoded == self._decoded) and self._is_special(token):
                self._add_special(token, may_stop)
            elif not is_dropped:
                self._add_ordinary(token, decoded, may_stop)
            if is_dropped and not self.stopped:
                self.dropped = self._tokenizer.decode([token], clean_up_tokenization_spaces=False)
        self._ends.append(max([len(self.text), *self._ends[-1:]]))

    def finish(self, may_stop: bool) -> None:
        """Takes the pending tokens' text, even if it ends in the middle of a character."""
        if self._pending and not self.stopped:
            self._take(len(self._decoded), may_stop)
            self._ends[-1] = max(self._ends[-1], len(self.text))

    def parts(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """Yields the index of each token that has a part in `text[start:end]`, with that part."""
        for index in range(bisect.bisect_right(self._ends, start), len(self._ends)):
            if part := self.text[max(self._ends[index - 1] if index else 0, start) : min(self._ends[index], end)]:
                yield index, part

    def _is_special(self, token: int) -> bool:
        """A lone token may lose its leading space, so two copies tell whether it has any text."""
        return not self._tokenizer.decode([token, token], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _add_ordinary(self, token: int, decoded: str, may_stop: bool) -> None:
        self._pending.append(token)
        self._decoded, complete = decoded, len(decoded.rstrip(REPLACEMENT))
        if complete == len(decoded):
            self._take(complete, may_stop)
            self._set_context(self._pending)
        elif len(self._pending) < MAX_PENDING:
            self._take(complete, may_stop)
        else:
            self._take(max(complete, len(decoded) - MOST_UNFINISHED), may_stop)
            self._drop_oldest_pending()

    def _add_special(self, token: int, may_stop: bool) -> None:
        """Adds a special token that has no text in the output. Only the stop strings that spell it out see it."""
        name = self._tokenizer.decode([token], clean_up_tokenization_spaces=False) if self._stops else ""
        if name:
            self._skipped[len(self.text)] = self._skipped.get(len(self.text), "") + name
        if stops := [stop for stop in self._stops if name and name in stop.text]:
            self._take(len(self._decoded), may_stop)
            self._search(stops, name, [len(self.text)] * len(name), may_stop)

    def _take(self, end: int, may_stop: bool) -> None:
        """Moves the decoded characters before `end` to the text."""
        if new := self._decoded[self._taken : end]:
            offsets = range(len(self.text), len(self.text) + len(new))
            self.text, self._taken = self.text + new, end
            self._search(self._stops, new, offsets, may_stop)

    def _search(self, stops: list[StopString], new: str, offsets: Sequence[int], may_stop: bool) -> None:
        found = [match for stop in stops if (match := stop.find(new, offsets))]
        if found and may_stop:
            cut = min(min(found).end if self._includes_stop else min(found).start, len(self.text))
            places = range(cut, len(self.text) + 1)
            self.dropped = "".join(self._skipped.get(at, "") + self.text[at : at + 1] for at in places)
            self.text, self.stopped = self.text[:cut], True

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._pending, self._decoded = tokens, [], self._decode(tokens)
        self._taken = len(self._decoded)

    def _drop_oldest_pending(self) -> None:
        """The cut may garble the first characters, which are taken already, so this counts from the end."""
        untaken = max(len(self._decoded) - self._taken, 0)
        self._context, self._pending = [], self._pending[MAX_PENDING // 2 :]
        self._decoded = self._decode(self._pending)
        self._taken = max(len(self._decoded) - untaken, 0)

    def _end_of_prompt(self, prompt: list[int]) -> list[int]:
        """Returns the fewest last tokens that form whole characters. SentencePiece needs them to keep a first space."""
        endings = (prompt[-count:] for count in range(1, 9))
        return next((tokens for tokens in endings if (text := self._decode(tokens)) and REPLACEMENT not in text), [])

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(
            tokens, skip_special_tokens=self._skips_special_tokens, clean_up_tokenization_spaces=False
        )
