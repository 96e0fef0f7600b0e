"""Builds the arrays with which the device applies a batch's grammars. A row without a grammar allows every token."""

from collections.abc import Sequence

import numpy as np

from jaxspec.drafters.base import Proposal
from jaxspec.scheduler.request import Request
from jaxspec.structured.constraint import Walk


def first_masks(requests: Sequence[Request], rows: Sequence[int], size: int, vocab_size: int) -> np.ndarray:
    """Returns the masks [size, 1, vocab / 8] for a prompt chunk, in which each request ends at its entry of `rows`."""
    masks = _allow_all(size, 1, vocab_size)
    for request, row in zip(requests, rows, strict=True):
        masks[row] = _walk(request, [], 0).masks or masks[row]
    return masks


def walk_drafts(
    requests: Sequence[Request], proposal: Proposal | None, size: int, depth: int, vocab_size: int
) -> tuple[Proposal, np.ndarray, np.ndarray]:
    """Cuts the drafts that a grammar forbids, and adds those that it forces, up to `depth`.

    Returns the new proposal, its masks [size, depth + 1, vocab / 8], and how many drafts [size] are the drafter's own.
    """
    masks, (counts, own) = _allow_all(size, depth + 1, vocab_size), np.zeros((2, size), np.int32)
    tokens = np.zeros((size, depth), np.int32)
    for row, request in enumerate(requests):
        drafts = proposal.tokens[row, : proposal.counts[row]].tolist() if proposal else []
        walk = _walk(request, drafts, min(depth, request.max_length - len(request.tokens) - 1))
        tokens[row, : len(walk.tokens)], counts[row], own[row] = walk.tokens, len(walk.tokens), walk.own
        if walk.masks:
            masks[row, : len(walk.masks)] = walk.masks
    return Proposal._make([tokens, counts]), masks, own


def _walk(request: Request, drafts: list[int], most: int) -> Walk:
    if request.constraint is None:
        return Walk(drafts, [], len(drafts))
    return request.constraint.walk(request.tokens[len(request.prompt) :], drafts, most)


def _allow_all(size: int, width: int, vocab_size: int) -> np.ndarray:
    return np.full((size, width, -(-vocab_size // 8)), 255, np.uint8)
