"""Drafts by n-gram lookup: it finds the latest tokens earlier in the sequence, and proposes what followed them."""

import jax
import jax.numpy as jnp

from jaxspec.drafters.base import Context, Drafter, DraftState, Proposal
from jaxspec.sampling.sequences import Sequences


class NGram(Drafter):
    observes_packed_chunks = stops_early = True

    def __init__(self, shortest: int = 2, longest: int = 4):
        self.shortest, self.longest = shortest, longest

    def propose(self, state: DraftState, context: Context, depth: int) -> tuple[Proposal, DraftState]:
        tokens, match_length = longest_match(context.rows, self.longest, depth)
        return Proposal(tokens, jnp.where(match_length >= self.shortest, depth, 0)), state


def longest_match(rows: Sequences, longest: int, depth: int) -> tuple[jax.Array, jax.Array]:
    """Finds the longest earlier match of each row's last tokens. Of equally long matches, the latest wins.

    Returns the tokens [batch, depth] that followed the match, and its length [batch], which is at most `longest`.
    """
    size = rows.tokens.shape[1]
    ends, last = jnp.arange(size), rows.length[:, None] - 1
    padded = jnp.pad(rows.tokens, ((0, 0), (longest, 0)), constant_values=-1)

    matching = ends < last  # [batch, size]: whether the match that ends here is still growing
    match_lengths = jnp.zeros(matching.shape, jnp.int32)
    for back in range(longest):
        earlier = padded[:, longest - back :][:, :size]
        matching &= earlier == rows.read(rows.length - 1 - back, 1)
        match_lengths += matching
    match_length, end = jnp.divmod((match_lengths * size + ends).max(axis=1, keepdims=True), size)

    # If fewer than `depth` tokens follow the match, the text is repeating, so the draft repeats those tokens.
    sources = end + 1 + jnp.arange(depth) % jnp.maximum(last - end, 1)
    return jnp.take_along_axis(rows.tokens, sources, axis=1, mode="clip"), match_length[:, 0]
