"""Decodes output tokens as they arrive, and finds stop strings in the text."""

import bisect
from collections.abc import Iterator, Sequence

from jaxspec.inputs.prompts import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, stops: Sequence[str], prompt: list[int]):
        self.text = ""
        self.stopped = False
        self._ends: list[int] = []  # This is the text's length after each token, before any stop string cut the text.
        self._tokenizer: Tokenizer = tokenizer
        self._stops = stops
        self._overlap = max(map(len, stops), default=1) - 1
        # A token's text can depend on the tokens before it, so new tokens are decoded behind the latest decoded ones.
        self._context = [] if tokenizer is None else self._end_of_prompt(prompt)
        self._pending: list[int] = []

    @property
    def safe_text(self) -> str:
        """The text without its last few characters, which may turn out to start a stop string."""
        return self.text[: max(len(self.text) - self._overlap, 0)]

    def add(self, token: int, may_stop: bool) -> None:
        if self._tokenizer is not None:
            self._pending.append(token)
            self._extend(may_stop, final=False)
        self._ends.append(max([len(self.text), *self._ends[-1:]]))

    def finish(self) -> None:
        """Decodes the pending tokens, even if they end in the middle of a character."""
        if self._pending and not self.stopped:
            self._extend(may_stop=False, final=True)
            self._ends[-1] = len(self.text)

    def parts(self, start: int, end: int) -> Iterator[tuple[int, str]]:
        """Yields the index of each token that has a part in `text[start:end]`, with that part."""
        for index in range(bisect.bisect_right(self._ends, start), len(self._ends)):
            if part := self.text[max(self._ends[index - 1] if index else 0, start) : min(self._ends[index], end)]:
                yield index, part

    def _extend(self, may_stop: bool, final: bool) -> None:
        new = self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
        complete = new.rstrip("\ufffd")  # The rest of a character may come with the next token.
        if may_stop:
            text, start = self.text + complete, max(len(self.text) - self._overlap, 0)
            if found := [at for stop in self._stops if (at := text.find(stop, start)) >= 0]:
                self.text, self.stopped = text[: min(found)], True
                return
        if final or (new and new == complete):
            self.text += new
            self._context, self._pending = self._pending, []
        elif not new and self._context:  # Special tokens have no text, and would otherwise pile up.
            self._pending = []

    def _end_of_prompt(self, prompt: list[int]) -> list[int]:
        """Returns the fewest last tokens that form whole characters. SentencePiece needs them to keep a first space."""
        endings = (prompt[-count:] for count in range(1, 9))
        return next((tokens for tokens in endings if (text := self._decode(tokens)) and "\ufffd" not in text), [])

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
