"""Follows one request through its grammar, and gives the mask of allowed tokens for each position of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher


class Walk(NamedTuple):
    """The drafts that a step should verify."""

    tokens: list[int]
    masks: list[np.ndarray]  # uint8 [vocab / 8] each, lowest bit first: one before each token, and one after the last
    own: int  # This many leading tokens are the drafter's own. The grammar has supplied the others.


class Constraint:
    """The masks alone decide what the target may choose, and they depend only on the tokens before them."""

    def __init__(self, start: LLMatcher, vocab_size: int, eos_token_ids: tuple[int, ...]):
        self._start, self._mask_bytes, self._eos_token_ids = start, -(-vocab_size // 8), eos_token_ids
        self._state: tuple[LLMatcher, int] | None = None  # This has a matcher, and how many tokens it has consumed.
        self.error: str | None = None
        self.forced: list[bool] = []  # This says which of the latest walk's masks allow only one token.

    def walk(self, output: Sequence[int], drafts: Sequence[int] = (), most: int = 0) -> Walk:
        """Follows the drafts from the end of `output`, for as long as the grammar allows them, up to `most` tokens.

        Where the grammar allows only one token, that is the draft, and if the drafter's differed, its later drafts are
        dropped. If the matcher has failed, the mask allows nothing.
        """
        matcher, consumed = self._state or (self._start.deep_copy(), 0)
        self._state = None  # If Ctrl-C comes now, the next call starts again.
        matcher.consume_tokens([*output[consumed:]])
        self._state, mask = (matcher, len(output)), self._mask(matcher)
        if matcher.is_error():
            self.error = f"The grammar's matcher failed: {matcher.get_error().partition('<state>')[0].strip()}"
            return Walk([], [np.zeros_like(mask)], 0)

        walk, ahead = Walk([], [mask], 0), None
        while (index := len(walk.tokens)) < most:
            draft = drafts[index] if walk.own == index < len(drafts) else None
            token = only if (only := _only_token(mask)) is not None else draft
            # The target's own token can supply EOS, past which there is no mask.
            if token is None or token in self._eos_token_ids or not mask[token // 8] >> token % 8 & 1:
                break
            ahead = ahead or matcher.deep_copy()  # A failure ruins a matcher, and this draft may yet be rejected.
            ahead.consume_token(token)
            mask = self._mask(ahead)
            if ahead.is_error():
                break
            walk = Walk([*walk.tokens, token], [*walk.masks, mask], walk.own + (token == draft))
        self.forced = [_only_token(mask) is not None for mask in walk.masks]
        return walk

    def _mask(self, matcher: LLMatcher) -> np.ndarray:
        return np.frombuffer(matcher.compute_bitmask(), np.uint8, self._mask_bytes)


def _only_token(mask: np.ndarray) -> int | None:
    if np.count_nonzero(mask) != 1 or (bits := int(mask[index := mask.argmax()])).bit_count() != 1:
        return None
    return 8 * int(index) + bits.bit_length() - 1
