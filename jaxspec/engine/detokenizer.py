"""Output tokens to text as they come, with stop strings."""

import bisect
from collections.abc import Iterator, Sequence

from jaxspec.inputs.prompts import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], prompt: list[int]):
        self.text = ""
        self.stopped = False
        self.ends: list[int] = []  # The text's length after each token. A stop string may have cut it shorter since.
        self._tokenizer: Tokenizer = tokenizer
        self._stops = stops
        self._overlap = max(map(len, stops), default=1) - 1
        # A token's text can depend on the tokens before it, so new ones are decoded behind the last that were read.
        self._read = [] if tokenizer is None else self._last_whole_characters(prompt)
        self._unread: list[int] = []

    @property
    def settled(self) -> str:
        """The text that no stop string can take back."""
        return self.text[: max(len(self.text) - self._overlap, 0)]

    def add(self, token: int, may_stop: bool) -> None:
        if self._tokenizer is not None:
            self._unread.append(token)
            self._extend(may_stop, final=False)
        self.ends.append(max([len(self.text), *self.ends[-1:]]))

    def finish(self) -> None:
        if self._unread and not self.stopped:
            self._extend(may_stop=False, final=True)
            self.ends[-1] = len(self.text)

    def shares(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """The index of each token that has a part in `text[start:end]`, with that part."""
        for index in range(bisect.bisect_right(self.ends, start), len(self.ends)):
            if part := self.text[max(self.ends[index - 1] if index else 0, start) : min(self.ends[index], end)]:
                yield index, part

    def _extend(self, may_stop: bool, final: bool) -> None:
        new = self._decode(self._read + self._unread)[len(self._decode(self._read)) :]
        whole = new.rstrip("\ufffd")  # The rest of a character may be in the next token.
        if may_stop:
            text, start = self.text + whole, max(len(self.text) - self._overlap, 0)
            if found := [at for stop in self._stops if (at := text.find(stop, start)) >= 0]:
                self.text, self.stopped = text[: min(found)], True
                return
        if final or (new and new == whole):
            self.text += new
            self._read, self._unread = self._unread, []
        elif not new and self._read:  # Special tokens, which must not pile up.
            self._unread = []

    def _last_whole_characters(self, prompt: list[int]) -> list[int]:
        """With these before it, a SentencePiece tokenizer keeps the output's first space."""
        endings = (prompt[-count:] for count in range(1, 9))
        return next((tokens for tokens in endings if (text := self._decode(tokens)) and "\ufffd" not in text), [])

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
